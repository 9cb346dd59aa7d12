"""Rounds a decoder's matrices for LiteRT, whose integers have one scale for each row."""

from typing import Any

import torch
from torch import nn

from trimtab.decider.litert.gptq import HessianFactor, find_codes, lossless_int8
from trimtab.decider.litert.graph import EMBEDDING
from trimtab.decider.litert.tflite import Matrix
from trimtab.quantize.block_types import check_half_range

BITS = {"int4": 4, "int8": 8, "float16": 16}


def matrices_of(decoder: Any) -> dict[str, torch.Tensor]:
    return {
        name: module.weight for name, module in decoder.named_modules() if isinstance(module, nn.Embedding | nn.Linear)
    }


def round_to_nearest(decoder: Any, type: str) -> dict[str, Matrix]:
    weights = matrices_of(decoder).items()
    return {name: embedding(weight) if name == EMBEDDING else rounded(name, weight, type) for name, weight in weights}


def embedding(weight: torch.Tensor) -> Matrix:
    """Round the embedding, less its mean row, to int8: the GPU delegate takes no float16 table."""
    codes, scales = lossless_int8(weight)
    if torch.equal(codes * scales, weight):
        return Matrix("int8", codes.to(torch.int8).cpu().numpy(), scales[:, 0].cpu().numpy())
    mean = weight.mean(0)
    return rounded(EMBEDDING, weight - mean, "int8")._replace(mean=mean.cpu().numpy())


def rounded(name: str, weight: torch.Tensor, type: str, hessian: HessianFactor | None = None) -> Matrix:
    """Round a matrix, [out, in]. Its columns are brought to one size first, or a few would set every row's step.

    With a `hessian`, a column that matters more is made larger, and each column's error is passed on to the others.
    """
    check_half_range(name, weight)
    if type == "float16":
        return Matrix(type, weight.half().cpu().numpy())
    columns = weight.square().mean(0).sqrt().clamp(min=1e-6)
    if hessian:
        columns = (columns / hessian.importance.sqrt()).sqrt()
    columns /= columns.log().mean().exp()
    even = weight / columns
    lowest = -(2 ** (BITS[type] - 1))
    rows = (even.abs().amax(1, keepdim=True) / (-lowest - 1)).clamp(min=1e-12)
    codes = find_codes(even, rows[:, 0], lowest, hessian.scaled(columns) if hessian else None).clamp(min=-127)
    return Matrix(type, *(tensor.contiguous().cpu().numpy() for tensor in (codes, rows[:, 0], columns)))


def values_of(stored: Matrix) -> torch.Tensor:
    values = torch.from_numpy(stored.values).float()
    if stored.row_scales is not None:
        values *= torch.from_numpy(stored.row_scales)[:, None]
    if stored.column_scales is not None:
        values *= torch.from_numpy(stored.column_scales)
    return values if stored.mean is None else values + torch.from_numpy(stored.mean)
