"""The packed types, against MLX's and compressed-tensors' own decoders."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from trimtab.formats.packed.types import (
    AFFINE_ERRORS,
    SYMMETRIC_ERRORS,
    Affine,
    Nvfp4,
    RowFp8,
    Symmetric,
    pack_bits,
    unpack_bits,
)

AFFINE = [Affine(torch.bfloat16, bits, group) for bits, errors in AFFINE_ERRORS.items() for group in errors]
SYMMETRIC = [Symmetric(torch.bfloat16, bits, group) for bits, errors in SYMMETRIC_ERRORS.items() for group in errors]
TYPES = [*AFFINE, *SYMMETRIC, RowFp8(torch.bfloat16), Nvfp4(torch.bfloat16)]
INPUTS = 256


def gaussian(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def encoded(type, weights, hessian=None):
    """Return the values, and the stored tensors by ending."""
    hessian = torch.eye(INPUTS) if hessian is None else hessian
    values, data = type.encoder(hessian[None], 1, torch.tensor([3000.0]))(weights[None])
    parts = type.parts(INPUTS)
    stored = data[0].split([part.nbytes for part in parts.values()], 1)
    return values[0], {
        ending: own.contiguous().view(parts[ending].dtype) for ending, own in zip(parts, stored, strict=True)
    }


@pytest.mark.parametrize("type", TYPES, ids=lambda type: f"{type.__class__.__name__}-{type.name}")
def test_each_type_loses_what_its_table_says_and_less_with_feedback(type):
    weights = 0.02 * gaussian(128, INPUTS)
    plain, _ = encoded(type, weights)
    assert float((plain - weights).square().mean() / weights.var()) == pytest.approx(type.error, rel=0.08)

    inputs = gaussian(INPUTS, 64)
    hessian = inputs @ inputs.T / 64 + 0.1 * torch.eye(INPUTS)
    before, after = (values - weights for values in (plain, encoded(type, weights, hessian)[0]))
    assert (after @ hessian * after).sum() < 0.8 * (before @ hessian * before).sum()


@pytest.mark.parametrize("type", TYPES, ids=lambda type: f"{type.__class__.__name__}-{type.name}")
def test_rows_of_zeros_and_outliers_stay_finite(type):
    weights = 0.02 * gaussian(4, INPUTS)
    weights[0] = 0
    weights[1, 5] = 0.5
    values, _ = encoded(type, weights)
    assert values.isfinite().all()
    assert not values[0].any()
    assert values[1, 5] == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("type", AFFINE, ids=lambda type: type.name)
def test_mlx_decodes_the_same_values(type):
    values, tensors = encoded(type, gaussian(8, INPUTS))
    scales, biases = (mx.array(tensors[ending].float().numpy()) for ending in (".scales", ".biases"))
    theirs = mx.dequantize(mx.array(tensors[".weight"].numpy()), scales, biases, group_size=type.group, bits=type.bits)
    np.testing.assert_allclose(np.array(theirs), values.numpy(), atol=1e-6)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_bits_are_packed_as_compressed_tensors_reads_them(bits):
    codes = torch.randint(2**bits, (5, 96), generator=torch.Generator().manual_seed(bits), dtype=torch.uint8)
    packed = pack_bits(codes, bits)
    theirs = unpack_from_int32(packed.view(torch.int32), bits, codes.shape).long() + 2 ** (bits - 1)
    assert torch.equal(theirs, codes.long())
    assert torch.equal(unpack_bits(packed, bits), codes.float())
