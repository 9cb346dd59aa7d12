"""Chooses a shape by estimates that trials correct. It knows shapes and losses, and nothing of tensors."""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np

from trimtab.prune.plan import Shape

Choices = dict[str, Sequence[int]]  # each axis's possible counts, in ascending order
Priors = dict[str, dict[int, float]]  # each axis's estimated KL with no repair, by the count that it keeps
Count = Callable[[Shape], int]
Loss = Callable[[Shape], float]

HOPED = {"layers": 1, "experts": 2, "neurons": 1.5}  # times a prior. They are low, so that what could win is tried
DARED = 0.1  # times that, for the one trial that doubts the priors
FEARED = 3  # times that, for an axis that no trial is left to measure
NEAR = 1.6  # a trial speaks for the counts whose prior is within this factor of its own
ROUND_WIDTH = 256  # the block size of llama.cpp's K formats
ROUND_COST = 1.05  # the rise in loss that a round width is worth
ROUND_GROWTH = 1.01  # and the rise in size, where the loss is what is bounded
PROBE_SHARE = 0.2  # of the way to the smallest shape
PATH_STEPS = 16
PATH_TRIALS = math.ceil(math.log2(2 * PATH_STEPS + 1))


class CutLosses:
    """Estimates a shape's KL as a sum over its axes. Each axis's prior is scaled to pass through that axis's trials."""

    def __init__(self, full: Shape, find_priors: Callable[[], Priors], measure: Loss, trials: int) -> None:
        self._full = full
        self._find_priors = find_priors
        self._measure = measure
        self._trials_left = trials
        self._log_ratios: dict[str, dict[int, float]] = {axis: {} for axis in Shape._fields}
        self._hope = 1.0

    @cached_property
    def _priors(self) -> Priors:
        return self._find_priors()

    def __call__(self, shape: Shape) -> float:
        return sum(self._along(axis, count) for axis, count in zip(Shape._fields, shape, strict=True))

    def settle(self, best: Callable[[], Shape], axes: Collection[str]) -> Shape:
        """Try the cuts along these axes that the `best` shape relies on, one at a time, until it stays the best.

        Of more than two trials, one is kept for an axis that was never tried, in case its prior is far too high.
        """
        for hope, kept in (1, self._trials_left > 2), (DARED, 0), (1, 0):
            self._hope = hope
            while self._trials_left > kept and (guesses := self._guesses(best(), axes)):
                axis, count = max(guesses, key=lambda pair: (not self._log_ratios[pair[0]], self._along(*pair)))
                if hope == DARED and self._log_ratios[axis]:
                    break
                self._try(axis, count)
        return best()

    def _guesses(self, shape: Shape, axes: Collection[str]) -> list[tuple[str, int]]:
        return [pair for pair in shape._asdict().items() if pair[0] in axes and self._is_guess(*pair)]

    def _try(self, axis: str, count: int) -> None:
        measured = np.nan_to_num(self._measure(self._full._replace(**{axis: count})), nan=1e9).clip(1e-9, 1e9)
        self._log_ratios[axis][count] = math.log(measured / self._priors[axis][count])
        self._trials_left -= 1

    def _along(self, axis: str, count: int) -> float:
        if count == getattr(self._full, axis):
            return 0
        ratios = self._log_ratios[axis]
        tried = sorted(ratios)
        if tried:
            return self._priors[axis][count] * math.exp(np.interp(count, tried, [ratios[one] for one in tried]))
        return self._priors[axis][count] * HOPED[axis] * (self._hope if self._trials_left else FEARED)

    def _is_guess(self, axis: str, count: int) -> bool:
        prior = self._priors[axis][count]
        tried = (self._priors[axis][one] for one in self._log_ratios[axis])
        return prior > 0 and not any(prior / NEAR <= other <= prior * NEAR for other in tried)


def largest(choices: Choices) -> Shape:
    return Shape(**{axis: values[-1] for axis, values in choices.items()})


def smallest(choices: Choices) -> Shape:
    return Shape(**{axis: values[0] for axis, values in choices.items()})


def frontier(choices: Choices, count: Count, budget: int) -> list[Shape]:
    """Return the shapes within the budget that cannot grow to the next choice on any axis."""
    layers, experts, widths = (choices[axis] for axis in Shape._fields)
    widest = {}
    for i, j in itertools.product(range(len(layers)), range(len(experts))):
        fitting = bisect.bisect_right([Shape(layers[i], experts[j], width) for width in widths], budget, key=count)
        if fitting:
            widest[i, j] = widths[fitting - 1]
    return [
        Shape(layers[i], experts[j], width)
        for (i, j), width in widest.items()
        if width not in (widest.get((i + 1, j)), widest.get((i, j + 1)))
    ]


def best_mix(choices: Choices, count: Count, budget: int, loss: CutLosses) -> Shape:
    """Return the shape within the budget that loses least."""
    shapes = frontier(choices, count, budget)
    free = [axis for axis in Shape._fields if len(choices[axis]) > 1]
    best = loss.settle(lambda: min(shapes, key=loss), free) if len(shapes) > 1 else shapes[0]
    rounded = best._replace(neurons=best.neurons // ROUND_WIDTH * ROUND_WIDTH)
    near = best.neurons - rounded.neurons <= (choices["neurons"][-1] - best.neurons) / 4
    if rounded != best and near and rounded.neurons in choices["neurons"] and loss(rounded) <= ROUND_COST * loss(best):
        return rounded
    return best


def smallest_within(choices: Choices, count: Count, loss: CutLosses, within: Callable[[Shape], bool]) -> Shape:
    """Return the smallest shape that is `within` the limit, on a path through the best mix for a mild cut."""
    top = largest(choices)
    bottom = smallest(choices)
    probe = best_mix(choices, count, round(count(top) - PROBE_SHARE * (count(top) - count(bottom))), loss)
    path = [
        _between(start, end, (step / PATH_STEPS) ** 1.5, choices)
        for start, end in ((top, probe), (probe, bottom))
        for step in range(PATH_STEPS + 1)
    ]
    path = list(dict.fromkeys(path))
    best = path[bisect.bisect_left(path, True, lo=1, key=lambda shape: not within(shape)) - 1]
    rounded = best._replace(neurons=best.neurons + -best.neurons % ROUND_WIDTH)
    return rounded if rounded.neurons in choices["neurons"] and count(rounded) <= ROUND_GROWTH * count(best) else best


def _between(start: Shape, end: Shape, share: float, choices: Choices) -> Shape:
    """Return the possible shape nearest to the point `share` of the way from `start` to `end`."""
    ideal = (first + share * (last - first) for first, last in zip(start, end, strict=True))
    return Shape(*(_nearest(choices[axis], value) for axis, value in zip(Shape._fields, ideal, strict=True)))


def _nearest(values: Sequence[int], ideal: float) -> int:
    return min(values, key=lambda value: abs(value - ideal))
