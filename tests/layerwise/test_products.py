"""The large matrix products, against float64."""

import pytest
import torch

from trimtab.layerwise import products
from trimtab.layerwise.hessian import Hessian


@pytest.fixture(autouse=True, params=[0, products.FEWEST_PRODUCTS], ids=["onednn", "plain"])
def either_library(request, monkeypatch):
    monkeypatch.setattr(products, "FEWEST_PRODUCTS", request.param)
    monkeypatch.setattr(products, "compute_dtype", lambda *_: torch.float32)
    torch.manual_seed(0)


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (1, 1), (33, 255), (40, 256), (70, 600)])
def test_half_a_product_gives_the_whole_gram_matrix(tokens, width):
    rows = torch.randn(tokens, width)
    torch.testing.assert_close(products.gram(rows), (rows.double().T @ rows.double()).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("inner", [0, 1, 50])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_strided_and_empty_matrices_multiply(stack, inner):
    left = torch.randn(*stack, 60, 40)[..., 5 : 5 + inner, 3:30].mT
    right = torch.randn(*stack, 70, 90)[..., :inner, ::2]
    torch.testing.assert_close(products.matmul(left, right), (left.double() @ right.double()).float())


def test_where_the_device_has_bfloat16_a_hessian_keeps_three_digits(monkeypatch):
    monkeypatch.setattr(products, "compute_dtype", lambda *_: torch.bfloat16)
    inputs = torch.randn(300, 64) * torch.logspace(-2, 2, 64)
    residuals = inputs[:, :8] + torch.randn(300, 8)
    weights = torch.rand(300, 1)
    hessian = Hessian(64, inputs.device, 8)
    hessian.add(inputs, weights, residuals)
    for found, left in ((hessian.gram, inputs), (hessian.cross, residuals)):
        scales = (weights * left**2).sum(0).sqrt().outer((weights * inputs**2).sum(0).sqrt())
        assert ((found - (weights * left).T @ inputs) / scales).abs().max() < 0.005


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [0, 1, 32, 33, 1025])
def test_padding_leaves_no_trace_in_a_product(tokens, dtype):
    inputs = torch.randint(-3, 4, (tokens, 8)).to(dtype)
    weight = torch.randint(-3, 4, (5, 8)).to(dtype)
    bias = torch.ones(5, dtype=dtype)
    assert torch.equal(products.linear(inputs, weight, bias), inputs @ weight.T + bias)


def test_a_strided_bias_is_added():
    inputs = torch.randn(4, 8)
    weight = torch.randn(3, 8)
    bias = torch.randn(6)[::2]
    torch.testing.assert_close(products.linear(inputs, weight, bias), inputs @ weight.T + bias)


def test_a_gradient_flows_through_either_side():
    inputs = torch.randn(4, 8)
    weight = torch.randn(3, 8, requires_grad=True)
    products.linear(inputs, weight).sum().backward()
    torch.testing.assert_close(weight.grad, inputs.sum(0).expand(3, -1))
