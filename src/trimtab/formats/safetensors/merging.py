"""Merges a LoRA adapter into its base, one tensor at a time, when that tensor is read."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from trimtab.errors import InputError
from trimtab.formats.safetensors.spill import mapped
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
    header = piece.header
    dtype = FLOATS[header.merged_dtype]
    if header.lora and len(header.shape) == 3:
        members = [_with_lora(header.member(index), dtype) for index in range(header.shape[0])]
        return torch.stack(members)
    return _with_lora(header, dtype)


def _with_lora(header: Adapted, dtype: torch.dtype) -> torch.Tensor:
    """Return W + scale * B @ A, computed in float32 and rounded once, to the base's type."""
    stored = _read(header)
    if header.rows:
        stored = stored.index_copy(0, torch.tensor(header.rows.tokens), _read(header.rows.values).to(stored.dtype))
    lora = header.lora
    if not lora:
        return stored.to(dtype)
    a = _read(lora.a).chunk(lora.experts)[lora.expert].float()
    b = _read(lora.b)[lora.first_output :, lora.expert :: lora.experts].float()
    merged = torch.empty_like(stored, dtype=dtype)
    source, target = (stored.T, merged.T) if lora.transposed else (stored, merged)  # [outputs, inputs]
    step = max(1, SLAB_NUMBERS // source.shape[1])
    for first in range(0, len(source), step):
        rows = slice(first, min(first + step, len(source)))
        slab = source[rows].float() + lora.scale * (b[rows] @ a)
        if lora.magnitude:
            slab *= (_read(lora.magnitude)[rows].float() / slab.norm(dim=1))[:, None]
        target[rows] = slab
        if not target[rows].isfinite().all():
            raise InputError(f"{lora.a.file} gives weights that are not finite; train or download it again.")
    return merged


def _read(header: Header) -> torch.Tensor:
    return mapped(header.file, header.start, FLOATS[header.dtype], header.shape)
