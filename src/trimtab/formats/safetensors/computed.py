"""A tensor that is in no safetensors file, and is computed when it is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from trimtab.models.shards import Header


@dataclass(frozen=True)
class Computed(Header):
    members: tuple[Callable[[], torch.Tensor], ...]  # one for the whole, or one for each expert of a stack

    def member(self, index: int) -> "Computed":
        size = self.size // self.shape[0]
        return replace(self, shape=self.shape[1:], size=size, members=(self.members[index],))

    def get(self) -> torch.Tensor:
        return _compute(self)


@lru_cache(maxsize=1)  # an embedding is read once for each slab of its rows
def _compute(header: Computed) -> torch.Tensor:
    members = [compute() for compute in header.members]
    return (torch.stack(members) if members[1:] else members[0]).view(header.shape)
