"""A tensor's bytes, left where they are. Experts are split, dropped and stacked again without reading any of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from trimtab.errors import InputError
from trimtab.formats.safetensors.computed import Computed
from trimtab.formats.safetensors.merging import Merged
from trimtab.formats.safetensors.spill import Spillable, mapped
from trimtab.formats.safetensors.transfers import upload
from trimtab.models.adapter import Adapted
from trimtab.models.shards import Header

DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U32": torch.uint32, "U8": torch.uint8, "BOOL": torch.bool},
}


class Extent(NamedTuple):
    file: Path
    start: int
    size: int


@dataclass(frozen=True)
class Stored:
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: tuple[Extent | Spillable | Merged | Computed, ...]  # end to end. Only a stack, never read, has several

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), (Spillable(tensor),))

    @classmethod
    def at(cls, header: Header) -> Self:
        if isinstance(header, Adapted):
            return cls(DTYPES[header.merged_dtype], header.shape, (Merged(header),))
        if isinstance(header, Computed):
            return cls(DTYPES[header.dtype], header.shape, (header,))
        if header.dtype not in DTYPES:
            raise InputError(f"{header.file} holds {header.dtype} tensors, which are not read; use another release.")
        return cls(DTYPES[header.dtype], header.shape, (Extent(header.file, header.start, header.size),))

    @classmethod
    def stack(cls, members: Sequence["Stored"]) -> Self:
        pieces = tuple(piece for member in members for piece in member.pieces)
        return cls(members[0].dtype, (len(members), *members[0].shape), pieces)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def member(self, index: int) -> "Stored":
        """Return `tensor[index]` of a tensor in a file, without reading it."""
        if self.pieces and isinstance(self.pieces[0], Merged):
            return Stored.at(self.pieces[0].header.member(index))
        if self.pieces and isinstance(self.pieces[0], Computed):
            return Stored.at(self.pieces[0].member(index))
        size = self.nbytes // self.shape[0]
        extents = (
            Extent(piece.file, piece.start + index * size, size) for piece in self.pieces if isinstance(piece, Extent)
        )
        return Stored(self.dtype, self.shape[1:], tuple(extents))

    def on(self, device: torch.device) -> "Stored":
        return Stored.of(upload(self.read(), device))

    def read(self) -> torch.Tensor:
        """Return the tensor on the device that it was made on, which for a file's is the CPU."""
        [piece] = self.pieces
        return mapped(piece.file, piece.start, self.dtype, self.shape) if isinstance(piece, Extent) else piece.get()
