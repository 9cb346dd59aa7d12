"""Rounding errors pass between rows."""

import gguf
import numpy as np
import pytest
import torch

from trimtab.formats.gguf.write.encoding import calibrated_encoder
from trimtab.quantize import output_side
from trimtab.quantize.output_side import OutputHessian, encode_in_stages, for_scaled_rows

CPU = torch.device("cpu")
INPUTS = 256


def gradients(tokens, rows, seed):
    """Most of their energy is in a few directions, which the seed does not change."""
    directions = torch.randn(6, rows, generator=torch.Generator().manual_seed(rows))
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, 6, generator=generator) @ directions + torch.randn(tokens, rows, generator=generator)


def bands_of(samples):
    hessian = OutputHessian(samples.shape[1], CPU)
    hessian.add(samples, torch.ones(len(samples), 1))
    return hessian.damped()


def encoder(type, matrices):
    return calibrated_encoder(type, torch.eye(INPUTS).expand(matrices, -1, -1), 1)


@pytest.mark.parametrize("type", ["IQ2_S", "Q3_K", "Q4_1"])
@pytest.mark.parametrize(("matrices", "widest"), [(1, 1024), (3, 64)])
def test_stages_lose_less_on_other_tokens_and_write_each_row_in_its_place(type, matrices, widest, monkeypatch):
    monkeypatch.setattr(output_side, "WIDEST_BAND", widest)
    torch.manual_seed(0)
    rows = [128, 64]
    tensors = [torch.randn(matrices, count, INPUTS) for count in rows]
    weights = torch.cat(tensors, 1)
    encode = encoder(type, matrices)
    values, data = encode_in_stages(tensors, [bands_of(gradients(2000, count, 0)) for count in rows], encode)

    assert torch.equal(torch.cat(tensors, 1), weights)
    decoded = gguf.dequantize(data.contiguous().numpy(), gguf.GGMLQuantizationType[type])
    np.testing.assert_allclose(decoded, values, atol=1e-5)
    plain, _ = encode(weights)
    for staged_errors, plain_errors in zip(
        (weights - values).split(rows, 1), (weights - plain).split(rows, 1), strict=True
    ):
        unseen = gradients(2000, plain_errors.shape[1], 1)
        assert (unseen @ staged_errors).square().sum() < 0.7 * (unseen @ plain_errors).square().sum()


def test_uncorrelated_outputs_change_nothing():
    torch.manual_seed(0)
    weights = torch.randn(1, 64, INPUTS)
    encode = encoder("Q4_K", 1)
    _, data = encode_in_stages([weights], [torch.rand(1, 64).add(1).diag_embed()], encode)
    assert torch.equal(data, encode(weights)[1])


def test_scaled_rows_cost_what_they_did():
    torch.manual_seed(0)
    bands = bands_of(gradients(100, 16, 0))
    errors = torch.randn(16)
    scales = torch.rand(16) + 0.5
    scaled = errors / scales
    torch.testing.assert_close(scaled @ for_scaled_rows(bands, scales)[0] @ scaled, errors @ bands[0] @ errors)


def test_padding_counts_for_nothing():
    samples = gradients(100, 16, 0)
    torch.testing.assert_close(bands_of(torch.cat([samples, torch.zeros(50, 16)])), bands_of(samples))
