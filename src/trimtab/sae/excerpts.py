"""Finds the passages in which a feature fired."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from trimtab.evaluate.features import Excerpt

PASSAGES = 3
BEFORE = 16
AFTER = 6


@dataclass(frozen=True)
class ExcerptFinder:
    ids: torch.Tensor  # of rows, end to end
    lengths: torch.Tensor
    decode: Callable[[Sequence[int]], str]

    @cached_property
    def ends(self) -> torch.Tensor:
        return self.lengths.cumsum(0)

    def strongest(self, tokens: torch.Tensor, values: torch.Tensor) -> list[Excerpt]:
        """Return the text around the firings with the largest values, at most one from each row."""
        order = values.argsort(descending=True, stable=True)
        found = dict[int, Excerpt]()
        rows = torch.searchsorted(self.ends, tokens, right=True)
        for row, token, value in zip(*(part[order].tolist() for part in (rows, tokens, values)), strict=True):
            if row not in found:
                end = int(self.ends[row])
                start = max(end - int(self.lengths[row]), token - BEFORE)
                # Some tokenizers drop the space that opens a text, so each part is decoded with what is before it.
                stops = token, token + 1, min(end, token + 1 + AFTER)
                before, upto, whole = (self.decode(self.ids[start:stop].tolist()).rstrip("\ufffd") for stop in stops)
                found[row] = Excerpt(before=before, token=upto[len(before) :], after=whole[len(upto) :], value=value)
            if len(found) == PASSAGES:
                break
        return list(found.values())
