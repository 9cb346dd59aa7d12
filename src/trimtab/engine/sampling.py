"""Samples a token. The randomness depends only on the seed and the position, so any token can be replayed.

This is the Gumbel-max trick: the candidate with the largest logit + temperature x noise wins, where each token has
noise of its own. That draws from the softmax, and logits that differ a little nearly always give the same token.
"""

import math
import os
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trimtab.errors import InputError

HOTTEST = 1e30  # so that float32 does not overflow


def new_seed() -> int:
    return int.from_bytes(os.urandom(4))


@dataclass(frozen=True)
class SamplingParams:
    """Temperature comes first, then top-k, top-p and min-p, as in transformers."""

    temperature: Annotated[float, Field(ge=0)] = 0
    top_k: Annotated[int, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: int = 0

    def sample(self, logits: NDArray[np.float32], position: int) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not np.isfinite(logits[best]):
            raise InputError(
                "The model gave logits that are not finite, so it is damaged; download or export it again."
            )
        if not self.temperature:
            return best
        words = self._random_words(position, len(logits))
        if not (self.top_k or self.min_p or self.top_p < 1):
            return self._gumbel_max(logits, words)
        ids = self.candidates(logits)
        return int(ids[self._gumbel_max(logits[ids], words[ids])])

    def could_sample(self, logits: NDArray[np.float32], position: int, token: int, slack: float) -> bool:
        """Return whether the token is sampled once it gains `slack`, and each that still beats it loses as much."""
        nudged = logits.copy()
        lowered = set()
        nudged[token] += slack
        while (rival := self.sample(nudged, position)) != token:
            if rival in lowered:
                return False
            nudged[rival] -= slack
            lowered.add(rival)
        return True

    def candidates(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        """Return the ids that top-k, top-p and min-p leave."""
        best = float(logits.max())
        least = -math.inf
        if 0 < self.top_k < len(logits):
            least = float(np.partition(logits, -self.top_k)[-self.top_k])
        if self.top_p < 1:
            least = max(least, self._least_of_nucleus(logits[logits >= least] if self.top_k else logits, best))
        if self.min_p:
            least = max(least, best + min(self.temperature, HOTTEST) * math.log(self.min_p))
        return np.flatnonzero(logits >= np.float32(least))

    def _least_of_nucleus(self, logits: NDArray[np.float32], best: float) -> float:
        with np.errstate(over="ignore"):
            odds = np.exp((logits - best) / min(max(self.temperature, 1 / HOTTEST), HOTTEST))
        total = odds.sum(dtype=float)
        # All the tokens under this bound together hold less than top-p leaves out, so they need no sorting.
        likely = odds >= min(1, (1 - self.top_p) * total / len(odds))
        ranked = np.sort(logits[likely])[::-1]
        mass = np.sort(odds[likely])[::-1].cumsum(dtype=float)
        return float(ranked[mass[:-1].searchsorted(self.top_p * total)])

    def _gumbel_max(self, logits: NDArray[np.float32], words: NDArray[np.uint32]) -> int:
        uniform = ((words >> 9).view(np.int32).astype(np.float32) + 0.5) / (1 << 23)
        return int((logits - min(self.temperature, HOTTEST) * np.log(-np.log(uniform))).argmax())

    def _random_words(self, position: int, count: int) -> NDArray[np.uint32]:
        # NumPy promises that a bit generator's raw stream never changes.
        generator = np.random.Philox(key=position << 64 | self.seed % (1 << 64))
        return generator.random_raw((count + 1) // 2).view(np.uint32)[:count]
