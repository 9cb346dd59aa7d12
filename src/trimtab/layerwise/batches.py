"""Splits rows into chunks, and says how a layer runs a chunk.

Between layers, a chunk's states are one [tokens, hidden] tensor with no padding, in which a prefix that its rows share
stands once. Where tokens mix only by attention, a layer takes that tensor as one packed batch. Otherwise it takes
batches of whole rows, padded on the right, which repeat the prefix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from trimtab.data.prefixes import FEWEST_SHARED, Prefixes, lay_out
from trimtab.data.rows import Row
from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise.packed_attention import Packing, pack

CHUNK_TOKENS = 4096  # besides a shared prefix
BATCH_TOKENS = 2048
MOST_PADDING = 0.1  # of a batch's longest row
UNSHARED = 1 << 62  # a prefix so long that no rows share one


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor  # [rows, length], on the host, as the embedding is
    places: torch.Tensor  # [rows, length], where each position's token stands in the chunk. Padding names the first
    own: torch.Tensor  # [rows, length], false at padding, and at a prefix that an earlier row has
    tokens: torch.Tensor  # [own tokens], their places
    packing: Packing | None = None

    def pad(self, values: torch.Tensor) -> torch.Tensor:
        """Gather the chunk's [tokens, ...] into the batch's [rows, length, ...]."""
        return values[None] if self.packing else values[self.places]

    def unpad(self, values: torch.Tensor) -> torch.Tensor:
        """Turn [rows, length, ...] or [rows x length, ...] into [own tokens, features]."""
        flat = values.reshape(self.own.numel(), -1)
        return flat if self.packing else flat[self.own.flatten()]


class Chunk:
    def __init__(self, rows: Sequence[Row], device: torch.device, packs: bool, fewest_shared: int) -> None:
        self.rows = rows
        self.places = [torch.from_numpy(places) for places in lay_out((row.ids for row in rows), fewest_shared)]
        every_place = torch.cat([torch.empty(0, dtype=torch.long), *self.places])
        self.repeats = upload(every_place.bincount(), device)  # [tokens], how many rows have each
        self.size = len(self.repeats)
        self.ids = torch.zeros(self.size, dtype=torch.long)
        self.ids[every_place] = torch.from_numpy(np.fromiter((token for row in rows for token in row.ids), np.int64))
        predicting = torch.tensor([flag for row in rows for flag in row.predicting], dtype=torch.bool)
        self.predicting = upload(every_place[predicting], device)  # row by row, the tokens that are scored

        self.batches: list[Batch] = []
        if packs and self.size:
            tokens = torch.arange(self.size, device=device)
            own = torch.ones(1, self.size, dtype=torch.bool, device=device)
            self.batches.append(Batch(self.ids[None], tokens[None], own, tokens, pack(self.places, device)))
        elif self.size:
            self.batches += self._padded_batches(device)

    def _padded_batches(self, device: torch.device) -> Iterator[Batch]:
        rows = []  # the places of each row that has tokens of its own, and a mask of those
        size = 0
        for places in self.places:
            if places[-1] >= size:
                rows.append((places, places >= size))
                size = int(places[-1]) + 1
        for members in similar_lengths([len(places) for places, _ in rows]):
            places = pad_sequence([rows[member][0] for member in members], batch_first=True)
            own = pad_sequence([rows[member][1] for member in members], batch_first=True)
            yield Batch(self.ids[places], upload(places, device), upload(own, device), upload(places[own], device))


def chunk_rows(
    rows: Sequence[Row], device: torch.device, packs: bool, tokens: int = 0, shares_prefixes: bool = True
) -> list[Chunk]:
    """Group consecutive rows. There is always a chunk, if an empty one, so that every rank has a term for each sum.

    Each chunk computes a shared prefix anew, so it takes at least as many other tokens as that has.
    """
    fewest_shared = FEWEST_SHARED if shares_prefixes else UNSHARED
    groups: list[list[Row]] = [[]]
    prefixes = Prefixes(fewest=fewest_shared)
    size = 0
    prefix = 0  # the longest that the group shares
    for row in rows:
        shared = prefixes.add(row.ids)
        prefix = max(prefix, shared)
        size += len(row.ids) - shared
        if groups[-1] and size - prefix > max(tokens or CHUNK_TOKENS, prefix):
            groups.append([])
            prefixes = Prefixes([row.ids], fewest_shared)
            size = len(row.ids)
            prefix = 0
        groups[-1].append(row)
    return [Chunk(group, device, packs, fewest_shared) for group in groups]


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
