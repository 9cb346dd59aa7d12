"""Finds the prefixes that sequences of tokens share, such as a system prompt, so that each counts once."""

import bisect
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from trimtab.text.spans import common_prefix_length

FEWEST_SHARED = 16  # tokens. A shorter prefix, like a template's opening, counts in every sequence

Ids = tuple[int, ...]
Places = NDArray[np.int64]


class Prefixes:
    """The sequences so far, in sorted order, where each one's longest shared prefix is with a neighbour."""

    def __init__(self, sequences: Iterable[Ids] = (), fewest: int = FEWEST_SHARED) -> None:
        self._sorted = sorted(sequences)
        self._fewest = fewest

    def longest(self, ids: Ids) -> tuple[int, Ids]:
        """Return the length of the longest prefix that is shared with one of them, and that one."""
        place = bisect.bisect(self._sorted, ids)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        length, other = max(((common_prefix_length(ids, other), other) for other in neighbours), default=(0, ()))
        return (length, other) if length >= self._fewest else (0, ())

    def add(self, ids: Ids) -> int:
        """Add a sequence, and return how many of its first tokens were there already."""
        shared, _ = self.longest(ids)
        bisect.insort(self._sorted, ids)
        return shared


def lay_out(sequences: Iterable[Ids], fewest: int = FEWEST_SHARED) -> list[Places]:
    """Number the distinct tokens in the order in which they first come, and return each sequence's numbers."""
    prefixes = Prefixes(fewest=fewest)
    known: dict[Ids, Places] = {(): np.empty(0, np.int64)}
    laid_out = []
    size = 0
    for ids in sequences:
        shared, other = prefixes.longest(ids)
        own = np.arange(size, size + len(ids) - shared)
        known[ids] = np.concatenate([known[other][:shared], own])
        laid_out.append(known[ids])
        prefixes.add(ids)
        size += len(own)
    return laid_out
