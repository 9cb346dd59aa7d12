"""Merges a LoRA adapter into its base, one tensor at a time, when that tensor is read."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from trimtab.checkpoint.spill import mapped
from trimtab.errors import InputError
from trimtab.models.adapter import Adapted
from trimtab.models.shards import Header

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
SLAB_NUMBERS = 1 << 24  # held in float32 at a time


@dataclass(frozen=True, eq=False)
class Merged:
    header: Adapted

    def get(self) -> torch.Tensor:
        return _merge(self)


@lru_cache(maxsize=1)  # an embedding is read once for each slab of its rows
def _merge(piece: Merged) -> torch.Tensor:
    """Return W + scale * B @ A, computed in float32 and rounded once, to the base's type."""
    header, lora = piece.header, piece.header.lora
    stored, dtype = _read(header), FLOATS[header.merged_dtype]
    if not lora:
        return stored.to(dtype)
    merged, a, b = torch.empty_like(stored, dtype=dtype), _read(lora.a).float(), _read(lora.b).float()
    source, target = (stored.T, merged.T) if lora.transposed else (stored, merged)  # [outputs, inputs]
    step = max(1, SLAB_NUMBERS // source.shape[1])
    for rows in (slice(first, first + step) for first in range(0, len(source), step)):
        slab = source[rows].float() + lora.scale * (b[rows] @ a)
        if lora.magnitude:
            slab *= (_read(lora.magnitude)[rows].float() / slab.norm(dim=1))[:, None]
        target[rows] = slab
        if not target[rows].isfinite().all():
            raise InputError(f"{lora.a.file} gives weights that are not finite; train or download it again.")
    return merged


def _read(header: Header) -> torch.Tensor:
    return mapped(header.file, header.start, FLOATS[header.dtype], header.shape)
