"""Splits rows into chunks, and a chunk's rows into batches of similar length.

Between layers, a chunk's states are one [tokens, hidden] tensor with the rows end to end and no padding. A batch is
padded on the right only while a layer runs, where causal attention keeps real tokens from seeing the padding.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from trimtab.data.rows import Row

CHUNK_TOKENS = 4096
BATCH_TOKENS = 2048
MOST_PADDING = 0.1  # of a batch's longest row


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor  # [rows, length]
    real: torch.Tensor  # [rows, length], false at padding
    tokens: torch.Tensor  # [real tokens], where each stands in the chunk

    def pad(self, values: torch.Tensor) -> torch.Tensor:
        """Gather the chunk's [tokens, ...] into the batch's [rows, length, ...]."""
        padded = values.new_zeros(*self.real.shape, *values.shape[1:])
        padded[self.real] = values[self.tokens]
        return padded

    def unpad(self, values: torch.Tensor) -> torch.Tensor:
        """Turn [rows, length, ...] or [rows x length, ...] into [real tokens, features]."""
        return values.reshape(self.real.numel(), -1)[self.real.flatten()]


class Chunk:
    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        lengths = [len(row.ids) for row in rows]
        ids = torch.tensor([token for row in rows for token in row.ids])
        starts = torch.tensor(list(itertools.accumulate(lengths, initial=0)))
        self.rows, self.size, self.batches = rows, len(ids), []
        for members in similar_lengths(lengths):
            positions = torch.arange(lengths[members[0]])
            real = positions < torch.tensor([lengths[member] for member in members])[:, None]
            places = (starts[members, None] + positions) * real
            self.batches.append(Batch(ids[places].to(device), real.to(device), places[real].to(device)))
        # Where the tokens stand whose predictions are scored.
        self.predicting = torch.tensor([flag for row in rows for flag in row.predicting], device=device).nonzero()[:, 0]


def chunk_rows(rows: Sequence[Row], device: torch.device, tokens: int = 0) -> list[Chunk]:
    """Group consecutive rows. There is always a chunk, if an empty one, so that every rank has a term for each sum."""
    groups: list[list[Row]] = [[]]
    size = 0
    for row in rows:
        if size and size + len(row.ids) > (tokens or CHUNK_TOKENS):
            groups, size = [*groups, []], 0
        groups[-1].append(row)
        size += len(row.ids)
    return [Chunk(group, device) for group in groups]


def similar_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield groups of row numbers, each with its longest row first."""
    group: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[group[0]] if group else 0
        if longest * (len(group) + 1) > BATCH_TOKENS or lengths[row] < longest * (1 - MOST_PADDING):
            yield group
            group = []
        group.append(row)
    if group:
        yield group
