"""Chooses each matrix's precision, for the smallest bundle that should pass the gate.

A rounding's harm is what it does, to first order, to the margin between each row's two best options. Matrices are
promoted in order of harm undone for each byte, and bisection finds the fewest promotions that are good enough.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from trimtab.decider.head import Head
from trimtab.decider.layout import Row
from trimtab.decider.litert.graph import EMBEDDING
from trimtab.decider.litert.tflite import Stored
from trimtab.decider.litert.weights import BITS, embedding, matrices_of, rounded, values_of
from trimtab.layerwise.batches import similar_lengths
from trimtab.layerwise.devices import linear
from trimtab.quantize.gptq import Inputs
from trimtab.terminal import note, progress

HARM_ROWS = 64
ROOM = 0.5  # of what the largest recipe leaves under the limit, this much is kept for rows that were not tried
RUNGS = 32  # sizes that are told apart, from all int4 to all float16

Forward = Callable[[Sequence[Sequence[int]]], torch.Tensor]  # rows of ids to their padded final states
Choices = dict[str, dict[str, Stored]]  # by matrix, then by type


def smallest_first(
    decoder: Any, forward: Forward, head: Head, rows: Sequence[Row], error: Callable[[], float]
) -> Iterator[dict[str, Stored]]:
    """The best recipe, then ever larger ones. `error` measures the decoder as it stands, as a share of the limit."""
    weights = matrices_of(decoder)
    table = embedding(weights.pop(EMBEDDING))
    moments, tokens = _moments(decoder, forward, rows), sum(len(row.ids) for row in rows)
    choices: Choices = {}
    for name, weight in progress(weights.items(), "Rounding"):
        inputs = Inputs.of(moments.pop(name), tokens)
        choices[name] = {type: rounded(name, weight, type, inputs) for type in BITS}
    ladder = _ladder(choices, _harms(decoder, forward, head, rows[:HARM_ROWS], choices))

    def recipe(types: dict[str, str]) -> dict[str, Stored]:
        return {EMBEDDING: table} | {name: choices[name][type] for name, type in types.items()}

    def error_of(types: dict[str, str]) -> float:
        with _standing_in(decoder, recipe(types)):
            found = error()
        sizes = {name: weights[name].numel() for name in types}
        bits = sum(BITS[types[name]] * size for name, size in sizes.items()) / sum(sizes.values())
        note(f"At {bits:.1f} bits a weight, the error is {found:.0%} of the limit.")
        return found

    allowed = 1 - ROOM * (1 - error_of(ladder[-1]))
    low = bisect_left(ladder, True, hi=len(ladder) - 1, key=lambda types: error_of(types) <= allowed)
    for rung in sorted({min(low + 2**step - 1, len(ladder) - 1) for step in range(RUNGS.bit_length() + 1)}):
        yield recipe(ladder[rung])


@contextmanager
def _hooked(decoder: Any, hook: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name in matrices_of(decoder).keys() - {EMBEDDING}:
            hooks.enter_context(decoder.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


def _batches(rows: Sequence[Row], label: str) -> Iterator[list[Row]]:
    return progress([[rows[n] for n in members] for members in similar_lengths([len(row.ids) for row in rows])], label)


def _moments(decoder: Any, forward: Forward, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
    """Each row's first token is left out: it is the same in all, and its states dwarf the rest."""
    moments: dict[str, torch.Tensor] = {}

    def add(name: str, _: object, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
        columns = torch.cat([own[1 : len(row.ids)] for row, own in zip(batch, given[0], strict=True)]).T.contiguous()
        moments[name] = linear(columns, columns).add_(moments.get(name, 0))

    with _hooked(decoder, add):
        for batch in _batches(rows, "Watching the matrices' inputs"):
            forward([row.ids for row in batch])
    return moments


def _harms(
    decoder: Any, forward: Forward, head: Head, rows: Sequence[Row], choices: Choices
) -> dict[tuple[str, str], float]:
    harms: dict[tuple[str, str], float] = defaultdict(float)
    tensors = {name: torch.tensor(one, device=decoder.device) for name, one in head.tensors.items()}

    def watch(name: str, module: Any, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
        def add(gradient: torch.Tensor) -> None:
            for type in ("int4", "int8"):
                change = linear(given[0].detach(), values_of(choices[name][type]).to(output.device) - module.weight)
                harms[name, type] += float((change * gradient).flatten(1).sum(1).square().sum())

        (output if output.requires_grad else output.requires_grad_()).register_hook(add)

    def margin(row: Row, states: torch.Tensor) -> torch.Tensor:
        query = states[row.decide] @ tensors["q.weight"].T + tensors["q.bias"]
        best = (states[row.opts] @ tensors["k.weight"].T @ query).topk(min(2, len(row.opts))).values
        return best[0] - best[-1]

    with _hooked(decoder, watch), torch.enable_grad():
        for batch in _batches(rows, "Measuring each matrix's harm"):
            torch.stack(list(map(margin, batch, forward([row.ids for row in batch])))).sum().backward()
    return harms


def _ladder(choices: Choices, harms: dict[tuple[str, str], float]) -> list[dict[str, str]]:
    """Each matrix's type at a number of sizes, the smallest first."""
    promotions = []
    for name, stored in choices.items():
        worth = math.inf
        for lower, higher in pairwise(BITS):
            cost = (BITS[higher] - BITS[lower]) * stored[lower].values.size
            worth = min(worth, (harms[name, lower] - harms[name, higher]) / cost)
            promotions.append((worth, cost, name, higher))
    types, step, spent = dict.fromkeys(choices, "int4"), sum(one[1] for one in promotions) / RUNGS, 0
    ladder = [dict(types)]
    for _, cost, name, type in sorted(promotions, key=lambda one: -one[0]):
        types[name], spent = type, spent + cost
        if spent >= step * len(ladder):
            ladder.append(dict(types))
    return ladder if ladder[-1] == types else [*ladder, types]


@contextmanager
def _standing_in(decoder: Any, matrices: dict[str, Stored]) -> Iterator[None]:
    weights = matrices_of(decoder)
    originals = {name: weight.data for name, weight in weights.items()}
    try:
        for name, weight in weights.items():
            weight.data = values_of(matrices[name]).to(weight.device)
        yield
    finally:
        for name, weight in weights.items():
            weight.data = originals[name]
