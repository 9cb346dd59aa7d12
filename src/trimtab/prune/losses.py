"""Estimates the KL of pruning to a shape, from priors that a few trials correct. It knows nothing of tensors."""

import math
from collections.abc import Callable, Collection
from itertools import starmap

import numpy as np

from trimtab.prune.plan import Shape

Priors = dict[str, dict[int, float]]  # each axis's estimated KL with no repair, by the count that it keeps

# Untried kinds of pruning get optimistic estimates, so that they are tried. These multiply their priors.
OPTIMISM = {"layers": 1, "experts": 2, "neurons": 1.5}
EXPLORING = 0.1  # times that, for the one trial that doubts the priors
PESSIMISM = 3  # times that, once no trial is left to measure the axis
NEAR = 1.6  # a trial speaks for the counts whose prior is within this factor of its own


class PruningLosses:
    """Estimates a shape's KL as a sum over its axes. Each axis's prior is scaled to pass through that axis's trials."""

    def __init__(self, full: Shape, priors: Priors, run_trial: Callable[[Shape], float], trials: int) -> None:
        self._full = full
        self._priors = priors
        self._run_trial = run_trial
        self._trials_left = trials
        self._log_ratios: dict[str, dict[int, float]] = {axis: {} for axis in Shape._fields}  # of trial over prior
        self._explored: Collection[str] = ()

    def estimate(self, shape: Shape) -> float:
        return sum(self._along(axis, count) for axis, count in shape._asdict().items())

    def can_vouch_for(self, shape: Shape, whole: Shape) -> bool:
        """Say whether trials speak for all that the shape prunes from `whole`, or are left to do so."""
        pruned = [(axis, count) for axis, count in shape._asdict().items() if count != getattr(whole, axis)]
        return self._trials_left > 0 or all(starmap(self._is_known, pruned))

    def run_trials(self, best: Callable[[], Shape], axes: Collection[str], doubted: Collection[str]) -> None:
        """Measure the estimates along these axes that the `best` shape relies on, until it stays the best.

        Of more than two trials, one is kept for a `doubted` axis that was never tried, in case its prior is too high.
        """
        self._refine(best, axes, reserve=1 if self._trials_left > 2 else 0)
        self._explore_untried_axes(best, doubted)
        self._refine(best, axes, reserve=0)

    def _refine(self, best: Callable[[], Shape], axes: Collection[str], reserve: int) -> None:
        while self._trials_left > reserve:
            axis_and_count = self._least_certain(best(), axes)
            if not axis_and_count:
                return
            self._try(*axis_and_count)

    def _explore_untried_axes(self, best: Callable[[], Shape], axes: Collection[str]) -> None:
        self._explored = axes
        while self._trials_left:
            untried = [axis for axis in axes if not self._log_ratios[axis]]
            axis_and_count = self._least_certain(best(), untried)
            if not axis_and_count:
                break
            self._try(*axis_and_count)
        self._explored = ()

    def _least_certain(self, shape: Shape, axes: Collection[str]) -> tuple[str, int] | None:
        """Return the axis and count to try next: an untried axis first, and then the largest unmeasured loss."""

        def urgency(guess: tuple[str, int]) -> tuple[bool, float]:
            axis, count = guess
            return not self._log_ratios[axis], self._along(axis, count)

        guesses = [(axis, count) for axis, count in shape._asdict().items() if axis in axes]
        return max((guess for guess in guesses if not self._is_known(*guess)), key=urgency, default=None)

    def _is_known(self, axis: str, count: int) -> bool:
        if count == getattr(self._full, axis):
            return True
        priors = self._priors[axis]
        return any(1 / NEAR <= priors[tried] / priors[count] <= NEAR for tried in self._log_ratios[axis])

    def _try(self, axis: str, count: int) -> None:
        measured = self._run_trial(self._full._replace(**{axis: count}))
        measured = np.nan_to_num(measured, nan=1e9).clip(1e-9, 1e9)
        self._log_ratios[axis][count] = math.log(measured / self._priors[axis][count])
        self._trials_left -= 1

    def _along(self, axis: str, count: int) -> float:
        if count == getattr(self._full, axis):
            return 0
        prior = self._priors[axis][count]
        if not self._log_ratios[axis]:
            doubt = EXPLORING if axis in self._explored else 1
            return prior * OPTIMISM[axis] * (doubt if self._trials_left else PESSIMISM)
        counts, log_ratios = zip(*sorted(self._log_ratios[axis].items()), strict=True)
        return prior * math.exp(np.interp(count, counts, log_ratios))
