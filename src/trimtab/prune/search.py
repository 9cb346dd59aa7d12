"""Chooses a shape by trying cuts and measuring them. It knows shapes and losses, and nothing of tensors."""

import bisect
import itertools
from collections.abc import Callable, Sequence

from trimtab.prune.plan import Shape

Choices = dict[str, Sequence[int]]  # each axis's possible counts, in ascending order
Count = Callable[[Shape], int]
Loss = Callable[[Shape], float]

ROUND_WIDTH = 256  # the block size of llama.cpp's K formats
ROUND_COST = 1.05  # the rise in loss that a round width is worth
ROUND_GROWTH = 1.01  # and the rise in size, where the loss is what is bounded
FINEST_STRIDE = 16  # the search stops at about this fraction of an axis
PROBE_SHARE = 0.2  # of the way to the smallest shape
PATH_STEPS = 16


def largest(choices: Choices) -> Shape:
    return Shape(**{axis: values[-1] for axis, values in choices.items()})


def smallest(choices: Choices) -> Shape:
    return Shape(**{axis: values[0] for axis, values in choices.items()})


def frontier(choices: Choices, count: Count, budget: int) -> list[Shape]:
    """Return the shapes within the budget that cannot grow to the next choice on any axis."""
    (layers, experts, widths), widest = (choices[axis] for axis in Shape._fields), {}
    for i, j in itertools.product(range(len(layers)), range(len(experts))):
        if fitting := bisect.bisect_right([Shape(layers[i], experts[j], width) for width in widths], budget, key=count):
            widest[i, j] = widths[fitting - 1]
    return [
        Shape(layers[i], experts[j], width)
        for (i, j), width in widest.items()
        if width not in (widest.get((i + 1, j)), widest.get((i, j + 1)))
    ]


def best_mix(choices: Choices, count: Count, budget: int, loss: Loss) -> Shape:
    """Return the shape within the budget that loses least, by a pattern search over experts and then layers."""
    shapes = frontier(choices, count, budget)
    depths = sorted({shape.layers for shape in shapes}, reverse=True)
    best = _descend(sorted((shape for shape in shapes if shape.layers == depths[0]), reverse=True), loss)
    by_depth = [
        min((shape for shape in shapes if shape.layers == layers), key=lambda shape: abs(shape.experts - best.experts))
        for layers in depths
    ]
    best = _descend(by_depth, loss)

    rounded = best._replace(neurons=best.neurons // ROUND_WIDTH * ROUND_WIDTH)
    near = best.neurons - rounded.neurons <= (choices["neurons"][-1] - best.neurons) / 4
    if rounded != best and near and rounded.neurons in choices["neurons"] and loss(rounded) <= ROUND_COST * loss(best):
        return rounded
    return best


def smallest_within(choices: Choices, count: Count, proxy_loss: Loss, within: Callable[[Shape], bool]) -> Shape:
    """Return the smallest shape that is `within` the limit, on a path through the best mix for a mild cut."""
    top, bottom = largest(choices), smallest(choices)
    probe = best_mix(choices, count, round(count(top) - PROBE_SHARE * (count(top) - count(bottom))), proxy_loss)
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


def _descend(line: Sequence[Shape], loss: Loss) -> Shape:
    """Move along the line while the loss falls, halving the stride whenever it does not."""
    place, stride = 0, max(2, len(line) // 3)
    while len(line) > 1 and stride >= max(1, len(line) // FINEST_STRIDE):
        steps = [step for step in (place + stride, place - stride) if 0 <= step < len(line)]
        if (better := next((step for step in steps if loss(line[step]) < loss(line[place])), None)) is None:
            stride //= 2
        else:
            place = better
    return line[place]
