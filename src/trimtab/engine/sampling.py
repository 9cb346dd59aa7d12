"""Picks a token from logits. Its randomness depends only on the seed and the position, so any token can be replayed."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import InputError


@dataclass(frozen=True)
class Sampler:
    """Temperature comes first, then top-k, top-p and min-p, as in transformers."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0

    def pick(self, logits: NDArray[np.float32], position: int) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not np.isfinite(logits[best]):
            raise InputError(
                "The model gave logits that are not finite, so it is damaged; download or export it again."
            )
        if not self.temperature:
            return best
        ids, odds = self.candidates(logits)
        bounds = odds.cumsum()
        return int(ids[bounds[:-1].searchsorted(self._draw(position) * bounds[-1], side="right")])

    def candidates(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may be picked, and their odds against the likeliest."""
        best, least = float(logits.max()), -math.inf
        if 0 < self.top_k < len(logits):
            least = np.partition(logits, -self.top_k)[-self.top_k]
        if self.min_p and self.top_p == 1:  # which needs no total, so most tokens' odds are never computed
            least = max(least, best + self.temperature * math.log(self.min_p))
        ids = np.flatnonzero(logits >= np.float64(least))
        with np.errstate(over="ignore"):
            odds = np.exp((logits[ids].astype(float) - best) / self.temperature)
        total = odds.sum()
        # All the tokens under the second bound together hold less than top-p leaves out, so they need no sorting.
        likely = odds >= min(1, max(self.min_p, (1 - self.top_p) * total / len(odds)))
        ids, odds = ids[likely], odds[likely]
        if self.top_p == 1:
            return ids, odds
        order = np.argsort(-odds, kind="stable")
        order = order[: odds[order].cumsum().searchsorted(self.top_p * total) + 1]
        return ids[order], odds[order]

    def _draw(self, position: int) -> float:
        """Uniform in [0, 1)."""
        digest = hashlib.sha256(f"{self.seed} {position}".encode()).digest()
        return (int.from_bytes(digest[:8], "little") >> 11) / (1 << 53)
