"""Undoes an export: from a GGUF's tensors to transformers' model's parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from trimtab.formats.gguf.convert.tensors import Converter, Piece
from trimtab.formats.gguf.dequantize import dequantize
from trimtab.formats.gguf.header import Gguf, Tensor


def by_parameter(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    """Group a layer's pieces by the name of the parameter that they were taken from."""
    found = defaultdict(list)
    for piece in pieces:
        found[piece.weight.name].append(piece)
    return dict(found)


def is_stacked(piece: Piece) -> bool:
    return ".experts." in f".{piece.weight.name}"


def assembled(pieces: Sequence[Piece], values_of: Callable[[Piece], torch.Tensor]) -> Iterator[torch.Tensor]:
    """Put a parameter together from its pieces' values. Yield it as it is stored, or each expert's part of a stack."""
    by_expert = defaultdict(list)
    for piece in pieces:
        by_expert[piece.expert].append(piece)
    for own in by_expert.values():
        parts = list(map(values_of, own))
        weight = own[0].weight
        values = parts[0].new_empty(weight.shape)
        for piece, part in zip(own, parts, strict=True):
            piece.put(values, part)
        yield values.T if weight.transposed else values


def restored(file: Gguf, converter: Converter, piece: Piece) -> torch.Tensor:
    """Return a piece's values in float32, as transformers' model holds them."""
    return converter.transformers_values(piece, stored_values(file.tensors[piece.name], piece))


def stored_values(tensor: Tensor, piece: Piece) -> torch.Tensor:
    tensor = replace(tensor, shape=piece.shape)
    if is_stacked(piece):
        rows = math.prod(piece.shape[1:-1])
        tensor = tensor.rows(piece.expert * rows, rows)
    return decoded(tensor)


def decoded(tensor: Tensor) -> torch.Tensor:
    stored = np.fromfile(tensor.path, np.uint8, tensor.size, offset=tensor.start).reshape(*tensor.shape[:-1], -1)
    if tensor.type == "I32":  # a table of experts
        return torch.from_numpy(stored.view(np.int32)).float()
    return torch.from_numpy(dequantize(stored, tensor.type))
