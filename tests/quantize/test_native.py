"""The quantizer's C kernels, against the same steps in torch."""

import pytest
import torch

from trimtab.quantize import gptq, native, sub_blocks
from trimtab.quantize.block_types import BLOCK_TYPES


def problem(rows, calibrated):
    torch.manual_seed(rows)
    weights = 0.02 * torch.randn(2, rows, 256)
    inputs = torch.randn(2, 512, 256) * torch.rand(256) + torch.randn(2, 512, 1)
    return weights, inputs.mT @ inputs + 5 * torch.eye(256) if calibrated else None


def loss_of(decoded, weights, hessian):
    errors = decoded - weights
    return float((errors * (errors if hessian is None else errors @ hessian)).sum())


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_kernels_lose_what_the_reference_does(name, calibrated, monkeypatch):
    weights, hessian = problem(37, calibrated)
    found = gptq.quantize(weights, BLOCK_TYPES[name], hessian).decode()
    monkeypatch.setattr(gptq, "backend", lambda *_: sub_blocks)
    expected = gptq.quantize(weights, BLOCK_TYPES[name], hessian).decode()

    assert loss_of(found, weights, hessian) == pytest.approx(loss_of(expected, weights, hessian), rel=0.02)
    same_rows = torch.isclose(found, expected, atol=2e-4).all(2)  # a tie that falls otherwise changes the row's rest
    assert same_rows.float().mean() > 0.7


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_kernel_and_any_threads_give_the_same_bits(name, monkeypatch):
    weights, hessian = problem(21, calibrated=True)
    expected = gptq.quantize(weights, BLOCK_TYPES[name], hessian, reach=2).decode()
    assert "portable" in native.KERNELS

    monkeypatch.setattr(native, "FEWEST_ROWS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    for kernel in list(native.KERNELS):
        monkeypatch.setattr(native, "KERNELS", [kernel])
        assert torch.equal(gptq.quantize(weights, BLOCK_TYPES[name], hessian, reach=2).decode(), expected)
