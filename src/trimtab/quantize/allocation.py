"""Chooses each matrix's type, for the least estimated KL within a size.

A matrix adds its sensitivity times its type's relative error to the KL, and these add up (HIGGS; Malinovskii et al.,
2024). Choosing one type for each matrix is then a multiple-choice knapsack, which dynamic programming solves. It
is solved again with a price on decoding time, so that of two types that lose about as much the faster is taken,
and with one on a gate and an up of unlike types, which llama.cpp cannot fuse on CUDA.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.formats.gguf.header import ALIGNMENT, padded_bytes
from trimtab.formats.gguf.names import float_type, is_matrix, is_routed
from trimtab.formats.gguf.presets import fits
from trimtab.quantize.block_types import BLOCK_TYPES

ERRORS = {name: block_type.error for name, block_type in BLOCK_TYPES.items()}
ERRORS |= dict.fromkeys(("BF16", "F16", "F32", "I32", "MXFP4"), 0.0)  # MXFP4 is only for weights that come in it
# Billions of weights that one thread decodes in a second, by `benchmarks/matmul.py` on a Zen 3. They are constants, so
# that a file is the same wherever it is made.
SPEEDS = {"IQ2_XXS": 17, "IQ2_XS": 14, "IQ2_S": 13, "IQ3_XXS": 11, "IQ3_S": 10, "IQ4_XS": 29, "IQ4_NL": 33}
SPEEDS |= {"Q2_K": 27, "Q3_K": 28, "Q4_K": 27, "Q5_K": 24, "Q6_K": 21, "F16": 10, "BF16": 10, "F32": 4, "I32": 4}
SPEEDS |= {"Q4_0": 32, "Q4_1": 27, "Q5_0": 25, "Q5_1": 24, "Q8_0": 18, "MXFP4": 33}
SPEEDS["Q2_0"] = SPEEDS["Q8_0"]  # which the engine widens it to
TIME_WORTH = 0.1  # so a tenth less time is worth a hundredth more KL
FUSING_WORTH = 0.02  # of the KL, for one type in every gate and its up, which saves 4 to 9% of decoding on CUDA
STEPS = 1 << 16  # into which the spare bytes are divided. Sizes round up to a step, so the budget always holds


class TypeOption(NamedTuple):
    """One way to store a tensor."""

    type: str
    size: int  # bytes
    error: float  # squared, over the weights' variance


Options = tuple[TypeOption, ...]  # the smallest first
Types = dict[str, str]  # by the tensor's name
Group = dict[str, Options]  # tensors whose types are chosen together
TypeTable = Callable[[str, tuple[int, ...]], Options]  # a format's options for a tensor's name and shape


@cache
def gguf_types(name: str, shape: tuple[int, ...], mxfp4: bool = False, q2_0: bool = False) -> Options:
    """Return the types that a tensor can take and that no other beats on size, error and speed.

    With `mxfp4`, the routed experts come in that type, and lose nothing in it. With `q2_0`, rows that take no
    blocks of 256 may have that type. Where they do take them, IQ2_XXS is both smaller and better.
    """
    if is_matrix(name, shape):
        lossless = "MXFP4" if mxfp4 and is_routed(name) else "F16"
        usable = [type for type in (*BLOCK_TYPES, lossless) if fits(type, shape)]
        if not q2_0 or "IQ2_XXS" in usable:
            usable = [type for type in usable if type != "Q2_0"]
    else:
        usable = [float_type(name)]
    options = [TypeOption(type, padded_bytes(type, shape), ERRORS[type]) for type in usable]
    kept: list[TypeOption] = []
    for option in sorted(options, key=attrgetter("size", "error")):
        if all(option.error < smaller.error or SPEEDS[option.type] > SPEEDS[smaller.type] for smaller in kept):
            kept.append(option)
    return tuple(kept)


def smallest_bytes(tensors: Mapping[str, Options]) -> int:
    return sum(options[0].size for options in tensors.values())


def estimated_kl(types: Mapping[str, str], sensitivities: Mapping[str, float]) -> float:
    return sum(sensitivity * ERRORS[types[name]] for name, sensitivity in sensitivities.items())


class LossCurve(NamedTuple):
    sizes: NDArray[np.float64]  # ascending
    losses: NDArray[np.float64]  # the least estimated KL at each

    def at(self, sizes: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.interp(sizes, self.sizes, self.losses, left=np.inf)


def loss_curve(tensors: Mapping[str, Options], sensitivities: Mapping[str, float]) -> LossCurve:
    """Take the steps between types by their gain for each byte, which is far quicker than `allocate` and near it."""
    ladders = [_ladder(options) * (1, sensitivities.get(name, 0)) for name, options in tensors.items()]
    smallest = sum(ladder[0] for ladder in ladders)
    steps = np.concatenate([ladder[1:] for ladder in ladders])
    steepest_first = np.argsort(_slopes(steps), kind="stable")
    sizes, losses = np.vstack([smallest, steps[steepest_first]]).cumsum(axis=0).T
    return LossCurve(sizes, losses.clip(min=0))


@cache
def _ladder(options: Options) -> NDArray[np.float64]:
    """Return the bytes and the error of the smallest type, and then the steps along their lower convex hull."""
    points = np.array([(option.size, option.error) for option in options])
    ladder = [points[0]]
    while len(points) > 1:
        steps = points[1:] - points[0]
        steepest = _slopes(steps).argmin()
        ladder.append(steps[steepest])
        points = points[steepest + 1 :]
    return np.array(ladder)


def _slopes(steps: NDArray[np.float64]) -> NDArray[np.float64]:
    return steps[:, 1] / steps[:, 0].clip(min=1)


def allocate(
    tensors: Mapping[str, Options], sensitivities: Mapping[str, float], budget: int, weights_read: Mapping[str, float]
) -> Types:
    """Return each tensor's type, so that together they take at most `budget` bytes, which `smallest_bytes` must fit.

    `weights_read` says how many of each tensor's weights are multiplied to decode a token.
    """

    def loss(types: Types) -> float:
        return sum(sensitivities.get(name, 0) * ERRORS[type] for name, type in types.items())

    def time(types: Types) -> float:
        return sum(weights_read[name] / SPEEDS[type] for name, type in types.items())

    groups = _gates_with_ups(tensors)
    finest = _knapsack(groups, loss, budget)
    time_price = TIME_WORTH * loss(finest) / time(finest)
    unfused_price = FUSING_WORTH * loss(finest) / max(1, sum(len(group) > 1 for group in groups))

    def cost(types: Types) -> float:
        is_unfused = len(set(types.values())) > 1
        return loss(types) + time_price * time(types) + unfused_price * is_unfused

    chosen = _knapsack(groups, cost, budget)
    return {name: chosen[name] for name in tensors}


def allocate_alike(
    tensors: Mapping[str, Options], sensitivities: Mapping[str, float], budget: int, group_of: Callable[[str], str]
) -> Types:
    """Do as `allocate` with no price on time, where the tensors of a group have the same options and take one type."""
    members = defaultdict(list)
    for name in tensors:
        members[group_of(name)].append(name)
    groups = []
    losses: dict[tuple[str, str], float] = {}
    for group, names in members.items():
        by_type = zip(*(tensors[name] for name in names), strict=True)
        options = tuple(alike[0]._replace(size=sum(option.size for option in alike)) for alike in by_type)
        sensitivity = sum(sensitivities.get(name, 0) for name in names)
        groups.append({group: options})
        losses |= {(group, option.type): sensitivity * option.error for option in options}
    chosen = _knapsack(groups, lambda types: sum(losses[pair] for pair in types.items()), budget)
    return {name: chosen[group_of(name)] for name in tensors}


def _gates_with_ups(tensors: Mapping[str, Options]) -> list[Group]:
    """Put each gate with its up, and every other tensor by itself."""
    groups: dict[str, Group] = {}
    for name, options in tensors.items():
        groups.setdefault(name.replace("ffn_gate", "ffn_up"), {})[name] = options
    return list(groups.values())


class _Choice(NamedTuple):
    """A type for each tensor of a group."""

    steps: int  # that it takes over the group's smallest
    cost: float
    types: Types


def _choices(group: Group, cost: Callable[[Types], float], step: int) -> list[_Choice]:
    """Return those that no other beats on both size and cost."""
    every = []
    for options in product(*group.values()):
        types = {name: option.type for name, option in zip(group, options, strict=True)}
        extra_bytes = sum(option.size for option in options) - smallest_bytes(group)
        every.append(_Choice(math.ceil(extra_bytes / step), cost(types), types))
    kept: list[_Choice] = []
    for choice in sorted(every, key=attrgetter("steps", "cost")):
        if not kept or choice.cost < kept[-1].cost:
            kept.append(choice)
    return kept


def _knapsack(groups: Sequence[Group], cost: Callable[[Types], float], budget: int) -> Types:
    spare = budget - sum(map(smallest_bytes, groups))
    step = ALIGNMENT * max(1, math.ceil(spare / ALIGNMENT / STEPS))
    menus = [_choices(group, cost, step) for group in groups]
    least = np.zeros(spare // step + 1)  # the least cost of the groups so far, by the steps that they may take
    picks = []
    for menu in menus:
        totals = np.full((len(menu), len(least)), np.inf)
        for total, choice in zip(totals, menu, strict=True):
            total[choice.steps :] = least[: max(0, len(least) - choice.steps)] + choice.cost
        picks.append(totals.argmin(0).astype(np.uint8))
        least = totals.min(0)

    chosen: Types = {}
    steps_left = len(least) - 1
    for menu, pick in zip(reversed(menus), reversed(picks), strict=True):
        choice = menu[pick[steps_left]]
        chosen |= choice.types
        steps_left -= choice.steps
    return chosen
