"""Chooses each matrix's type, for the least estimated KL within a size.

A matrix adds its sensitivity times its type's relative error to the KL, and these add up (HIGGS; Malinovskii et al.,
2024). Choosing one type for each matrix is then a multiple-choice knapsack, which dynamic programming solves. It
is solved again with a price on decoding time, so that of two types that lose about as much the faster is taken.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

from trimtab.formats.gguf.header import ALIGNMENT
from trimtab.formats.gguf.names import float_type, is_matrix, is_routed
from trimtab.formats.gguf.presets import Shapes, fits
from trimtab.formats.gguf.types import stored_bytes
from trimtab.quantize.block_types import BLOCK_TYPES

ERRORS = {type: format.error for type, format in BLOCK_TYPES.items()}
ERRORS |= dict.fromkeys(("BF16", "F16", "F32", "MXFP4"), 0.0)  # MXFP4 is only for weights that come in it
# Billions of weights that one thread decodes in a second, by `benchmarks/matmul.py` on a Zen 3. They are constants, so
# that a file is the same wherever it is made.
SPEEDS = {"IQ2_XXS": 17, "IQ2_XS": 14, "IQ2_S": 13, "IQ3_XXS": 11, "IQ3_S": 10, "IQ4_XS": 29, "IQ4_NL": 33}
SPEEDS |= {"Q2_K": 27, "Q3_K": 28, "Q4_K": 27, "Q5_K": 24, "Q6_K": 21, "F16": 10, "BF16": 10, "F32": 4}
SPEEDS |= {"Q4_0": 32, "Q4_1": 27, "Q5_0": 25, "Q5_1": 24, "Q8_0": 18, "MXFP4": 33}
TIME_WORTH = 0.1  # so a tenth less time is worth a hundredth more KL
STEPS = 1 << 16  # into which the spare bytes are divided. Sizes round up to a step, so the budget always holds


def padded_bytes(type: str, shape: tuple[int, ...]) -> int:
    size = stored_bytes(type, math.prod(shape))
    return size + -size % ALIGNMENT


@cache
def choices_for(name: str, shape: tuple[int, ...], mxfp4: bool = False) -> list[str]:
    """Return the types that a tensor can take and that no other beats on size, error and speed, the smallest first.

    With `mxfp4`, here and below, the routed experts come in that type, and lose nothing in it.
    """
    if not is_matrix(name, shape):
        return [float_type(name)]
    usable = [type for type in (*BLOCK_TYPES, "MXFP4" if mxfp4 and is_routed(name) else "F16") if fits(type, shape)]
    kept: list[str] = []
    for type in sorted(usable, key=lambda type: (padded_bytes(type, shape), ERRORS[type])):
        if all(ERRORS[type] < ERRORS[other] or SPEEDS[type] > SPEEDS[other] for other in kept):
            kept.append(type)
    return kept


def smallest_bytes(shapes: Shapes, mxfp4: bool = False) -> int:
    return sum(padded_bytes(choices_for(name, shape, mxfp4)[0], shape) for name, shape in shapes.items())


def estimated_kl(types: Mapping[str, str], sensitivities: Mapping[str, float]) -> float:
    return sum(sensitivity * ERRORS[types[name]] for name, sensitivity in sensitivities.items())


def loss_curve(
    tensors: Iterable[tuple[str, tuple[int, ...], float]], mxfp4: bool = False
) -> tuple[NDArray[np.float64], ...]:
    """Return ascending bytes, and the least estimated KL at each, for tensors' names, shapes and sensitivities.

    It takes the steps between types by their gain for each byte, which is far quicker than `allocate` and near it.
    """
    ladders = [_ladder(name, shape, mxfp4) * (1, sensitivity) for name, shape, sensitivity in tensors]
    steps = np.concatenate([ladder[1:] for ladder in ladders])
    ordered = steps[np.argsort(steps[:, 1] / steps[:, 0].clip(min=1), kind="stable")]
    sizes, losses = np.cumsum(np.vstack([sum(ladder[0] for ladder in ladders), ordered]), axis=0).T
    return sizes, losses.clip(min=0)


@cache
def _ladder(name: str, shape: tuple[int, ...], mxfp4: bool) -> NDArray[np.float64]:
    """Return the bytes and the error of a tensor's smallest type, and then the steps along their lower convex hull."""
    points = np.array([(padded_bytes(type, shape), ERRORS[type]) for type in choices_for(name, shape, mxfp4)])
    ladder = [points[0]]
    while len(steps := points[1:] - points[0]):
        best = (steps[:, 1] / steps[:, 0].clip(min=1)).argmin()
        ladder.append(steps[best])
        points = points[best + 1 :]
    return np.array(ladder)


def allocate(
    shapes: Shapes,
    sensitivities: Mapping[str, float],
    budget: int,
    weights_read: Mapping[str, float],
    mxfp4: bool = False,
) -> dict[str, str]:
    """Return each tensor's type, so that together they take at most `budget` bytes, which `smallest_bytes` must fit.

    `weights_read` says how many of each tensor's weights are multiplied to decode a token.
    """

    def loss(name: str, type: str) -> float:
        return sensitivities.get(name, 0) * ERRORS[type]

    def time(name: str, type: str) -> float:
        return weights_read[name] / SPEEDS[type]

    finest = _knapsack(shapes, loss, budget, mxfp4)
    price = TIME_WORTH * sum(starmap(loss, finest.items())) / sum(starmap(time, finest.items()))
    return _knapsack(shapes, lambda name, type: loss(name, type) + price * time(name, type), budget, mxfp4)


def _knapsack(shapes: Shapes, cost: Callable[[str, str], float], budget: int, mxfp4: bool) -> dict[str, str]:
    choices = {name: choices_for(name, shape, mxfp4) for name, shape in shapes.items()}
    spare = budget - smallest_bytes(shapes, mxfp4)
    step = ALIGNMENT * max(1, math.ceil(spare / ALIGNMENT / STEPS))
    least = np.zeros(spare // step + 1)  # the least cost of the tensors so far, by the steps that they may take
    picks = {}
    extras = {}
    for name, types in choices.items():
        sizes = [padded_bytes(type, shapes[name]) for type in types]
        extras[name] = [math.ceil((size - sizes[0]) / step) for size in sizes]
        totals = np.full((len(types), len(least)), np.inf)
        for total, type, extra in zip(totals, types, extras[name], strict=True):
            total[extra:] = least[: max(0, len(least) - extra)] + cost(name, type)
        picks[name] = totals.argmin(0).astype(np.uint8)
        least = totals.min(0)
    chosen = {}
    left = len(least) - 1
    for name in reversed(choices):
        pick = picks[name][left]
        chosen[name] = choices[name][pick]
        left -= extras[name][pick]
    return {name: chosen[name] for name in shapes}
