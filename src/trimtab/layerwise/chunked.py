"""A [tokens, ...] tensor that is never whole: it lies in chunks, which spill to disk and are shared among ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from trimtab.formats.safetensors.spill import Spillable
from trimtab.layerwise import ranks

Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class ChunkedTensor:
    chunks: Sequence[Spillable]
    train_chunks: int  # the chunks before this one hold the train rows, and the rest the validation rows
    shared: bool  # whether other ranks hold the other rows

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (chunk.get() for chunk in self.chunks)

    @property
    def train(self) -> "ChunkedTensor":
        return replace(self, chunks=self.chunks[: self.train_chunks])

    @property
    def validation(self) -> "ChunkedTensor":
        return replace(self, chunks=self.chunks[self.train_chunks :], train_chunks=0)

    @property
    def width(self) -> int:
        return self.chunks[0].shape[-1]

    def like(self, chunks: Iterable[torch.Tensor]) -> "ChunkedTensor":
        return replace(self, chunks=[Spillable(chunk) for chunk in chunks])

    def map(self, function: Function, *others: Iterable[Any]) -> "ChunkedTensor":
        """Apply a function to each chunk and the others' chunks. It must not change them in place."""
        return self.like(map(function, self, *others))

    def total(self, function: Function, *others: Iterable[Any]) -> torch.Tensor:
        """Sum a function over all chunks on all ranks. `others` may have more chunks than this tensor."""
        terms = map(function, self, *others)
        result = next(terms)
        for term in terms:
            result += term
        return ranks.all_reduce(result) if self.shared else result

    def rows(self, chunk: int, tokens: torch.Tensor) -> torch.Tensor:
        """Return a row for each of the `tokens`, which may have any shape."""
        stored = self.chunks[chunk].in_place()
        return stored.index_select(0, tokens.flatten().to(stored.device)).to(tokens.device).unflatten(0, tokens.shape)

    def add_rows(self, chunk: int, tokens: torch.Tensor, values: torch.Tensor, alpha: float = 1) -> None:
        stored = self.chunks[chunk].in_place()
        rows = values.flatten(0, tokens.ndim - 1).to(stored)
        stored.index_add_(0, tokens.flatten().to(stored.device), rows, alpha=alpha)
