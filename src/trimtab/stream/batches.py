"""Rows grouped by length.

Between layers, states are one [tokens, hidden] tensor with the rows end to end and no padding. A batch is
padded on the right only while a layer runs, where causal attention keeps real tokens from seeing the padding.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from trimtab.corpus.rows import Row

BATCH_TOKENS = 2048
MOST_PADDING = 0.1  # of a batch's longest row


@dataclass(frozen=True)
class Batch:
    real: torch.Tensor  # [rows, length], false at padding
    tokens: torch.Tensor  # [real tokens], where each stands in the states

    def pad(self, values: torch.Tensor) -> torch.Tensor:
        """[real tokens, ...] to [rows, length, ...]."""
        padded = values.new_zeros(*self.real.shape, *values.shape[1:])
        padded[self.real] = values
        return padded


def batch_rows(rows: Sequence[Row], device: torch.device) -> list[Batch]:
    lengths = [len(row.ids) for row in rows]
    starts = torch.tensor(list(itertools.accumulate(lengths, initial=0)))
    batches = []
    for members in _similar_lengths(lengths):
        positions = torch.arange(lengths[members[0]])
        real = positions < torch.tensor([lengths[member] for member in members])[:, None]
        batches.append(Batch(real.to(device), (starts[members, None] + positions)[real].to(device)))
    return batches


def predicting_tokens(rows: Sequence[Row], device: torch.device) -> torch.Tensor:
    """Where in the states the tokens stand whose predictions are scored."""
    return torch.tensor([flag for row in rows for flag in row.predicting], device=device).nonzero()[:, 0]


def _similar_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Groups of row numbers, each with its longest row first."""
    group: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[group[0]] if group else 0
        if longest * (len(group) + 1) > BATCH_TOKENS or lengths[row] < longest * (1 - MOST_PADDING):
            yield group
            group = []
        group.append(row)
    yield group
