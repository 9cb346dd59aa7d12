"""Rounds a decoder's matrices for LiteRT, whose integers have one scale for each row."""

from typing import Any

import torch
from torch import nn

from trimtab.decider.litert.graph import EMBEDDING
from trimtab.decider.litert.tflite import Stored
from trimtab.errors import InputError
from trimtab.quantize.gptq import Inputs, find_codes, lossless_int8

BITS = {"int4": 4, "int8": 8, "float16": 16}
LARGEST_HALF = 65504


def matrices_of(decoder: Any) -> dict[str, nn.Parameter]:
    linear = {name: module.weight for name, module in decoder.named_modules() if isinstance(module, nn.Linear)}
    return {EMBEDDING: decoder.get_input_embeddings().weight, **linear}


def plain(decoder: Any, type: str) -> dict[str, Stored]:
    return {
        name: embedding(one) if name == EMBEDDING else rounded(name, one, type)
        for name, one in matrices_of(decoder).items()
    }


def embedding(weight: torch.Tensor) -> Stored:
    """Always int8, since the GPU delegate takes no float16 table. Its rows have much in common, which is kept apart."""
    codes, scales = lossless_int8(weight)
    if torch.equal(codes * scales, weight):
        return Stored("int8", codes.to(torch.int8).cpu().numpy(), scales[:, 0].cpu().numpy())
    mean = weight.mean(0)
    return rounded(EMBEDDING, weight - mean, "int8")._replace(mean=mean.cpu().numpy())


def rounded(name: str, weight: torch.Tensor, type: str, inputs: Inputs | None = None) -> Stored:
    """Columns are first brought to one size, or a few large ones would set every row's step.

    With `inputs`, a column that matters more is made larger, and each column's error is passed on to the others.
    """
    if not weight.abs().max() <= LARGEST_HALF:
        raise InputError(f"{name} has values that are not finite in half precision; restore the model.")
    if type == "float16":
        return Stored(type, weight.half().cpu().numpy())
    columns = weight.square().mean(0).sqrt().clamp(min=1e-6)
    if inputs:
        columns = (columns / inputs.importance.sqrt()).sqrt()
    columns /= columns.log().mean().exp()
    even, lowest = weight / columns, -(2 ** (BITS[type] - 1))
    rows = (even.abs().amax(1, keepdim=True) / (-lowest - 1)).clamp(min=1e-12)
    codes = find_codes(even, rows, lowest, inputs.scaled(columns) if inputs else None).clamp(min=-127)
    return Stored(type, *(one.contiguous().cpu().numpy() for one in (codes, rows[:, 0], columns)))


def values_of(stored: Stored) -> torch.Tensor:
    values = torch.from_numpy(stored.values).float()
    if stored.row_scales is not None:
        values *= torch.from_numpy(stored.row_scales)[:, None]
    if stored.column_scales is not None:
        values *= torch.from_numpy(stored.column_scales)
    return values if stored.mean is None else values + torch.from_numpy(stored.mean)
