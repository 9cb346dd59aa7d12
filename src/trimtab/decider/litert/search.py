"""Chooses each matrix's precision, for the smallest bundle that should pass the gate.

A matrix's harm is its error's first-order effect on the margin between each row's two best options. Matrices are
promoted in order of harm undone for each byte, and bisection finds the fewest promotions that are good enough.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch.nn.utils.rnn import pad_sequence

from trimtab.decider.backbone import TransformersBackbone
from trimtab.decider.decider import Decider
from trimtab.decider.device.bundle import Bundle
from trimtab.decider.device.fixtures import make_oracle, split_by_length
from trimtab.decider.device.judging import judge_graphs, judge_runs
from trimtab.decider.files import set_aside, state_key
from trimtab.decider.layout import DecisionRow, within
from trimtab.decider.litert.gptq import HessianFactor, collect_grams
from trimtab.decider.litert.graph import EMBEDDING
from trimtab.decider.litert.tflite import Matrix
from trimtab.decider.litert.weights import BITS, embedding, matrices_of, rounded, values_of
from trimtab.decider.parity import MOST_ERROR, MOST_MEAN_ERROR, DecisionGateResult
from trimtab.decider.schema import DecisionRequest
from trimtab.layerwise.batches import similar_lengths
from trimtab.layerwise.products import linear
from trimtab.system.progress import progress
from trimtab.system.terminal import note

CALIBRATION_TOKENS = 16_384
TEST_SHARE = 0.2
VALIDATION_SHARE = 0.5
HARM_ROWS = 64
VALIDATION_ROWS = 96
ROOM = 0.5  # of what the largest recipe leaves under the limit, this much is kept for rows that were not tried
RUNGS = 32  # sizes that are told apart, from all int4 to all float16

Choices = dict[str, dict[str, Matrix]]  # by matrix, then by type


class PrecisionSearch:
    """Rounds on the train split of the requests, chooses on the validation split, and gates on the test split."""

    def __init__(
        self,
        decider: Decider,
        requests: Sequence[DecisionRequest],
        holdout: Sequence[DecisionRequest],
        length: int,
        tokens: int | None,
    ) -> None:
        rest, test = (requests, holdout) if holdout else set_aside(requests, TEST_SHARE, "test")
        test_keys = set(map(state_key, test))
        train, validation = set_aside(
            [question for question in rest if state_key(question) not in test_keys], VALIDATION_SHARE, "validation"
        )
        self._rows = within(split_by_length(decider.layout.all_rows(train), length)[0], tokens or CALIBRATION_TOKENS)
        self._test = make_oracle(decider, test, length)
        self._validation = make_oracle(decider, validation, length)
        self._decider = decider
        self._backbone = cast(TransformersBackbone, decider.backbone)
        decoder = self._backbone.decoder
        self.tokens = sum(len(row.ids) for row in self._rows)
        self._weights = matrices_of(decoder)
        self._linears = {name: decoder.get_submodule(name) for name in self._weights if name != EMBEDDING}

    def recipes(self) -> Iterator[dict[str, Matrix]]:
        """Yield the smallest recipe that should pass the gate, and then ever larger ones."""
        table = embedding(self._weights[EMBEDDING])
        grams = self._grams()
        choices = Choices()
        for name in progress(list(self._linears), "Rounding"):
            hessian = HessianFactor.of(grams.pop(name), self.tokens)
            choices[name] = {type: rounded(name, self._weights[name], type, hessian) for type in BITS}
        ladder = [{EMBEDDING: table} | recipe for recipe in _ladder(choices, self._harms(choices))]
        allowed = 1 - ROOM * (1 - self._error(ladder[-1]))
        low = bisect_left(ladder, True, hi=len(ladder) - 1, key=lambda recipe: self._error(recipe) <= allowed)
        for rung in sorted({min(low + 2**step - 1, len(ladder) - 1) for step in range(RUNGS.bit_length() + 1)}):
            yield ladder[rung]

    def judge(self, bundle: Bundle) -> DecisionGateResult:
        return judge_graphs(self._test, bundle.host, bundle.head)

    def _error(self, recipe: dict[str, Matrix]) -> float:
        """Return a recipe's error as a share of the gate's limit, on the least sure rows, which move most."""
        oracle = self._validation
        originals = {name: weight.data for name, weight in self._weights.items()}
        unsure = sorted(oracle.rows[:-1], key=lambda row: max(oracle.probabilities[row.key]))[:VALIDATION_ROWS]
        try:
            for name, weight in self._weights.items():
                weight.data = values_of(recipe[name]).to(weight.device)
            found = judge_runs(oracle, {"": self._decider.outcomes(unsure, "Trying a size")})
        finally:
            for name, weight in self._weights.items():
                weight.data = originals[name]
        mean = found.mean_error * len(unsure) / (len(oracle.rows) - 1)  # the surer rows add little
        error = max(found.max_error / MOST_ERROR, mean / MOST_MEAN_ERROR)
        sizes = {name: recipe[name].values.size for name in self._linears}
        bits = sum(BITS[recipe[name].type] * size for name, size in sizes.items()) / sum(sizes.values())
        note(f"At {bits:.1f} bits a weight, the error is {error:.0%} of the limit.")
        return error

    def _grams(self) -> dict[str, torch.Tensor]:
        """Return X^T X for each matrix. A row's first token is left out: it is the same in all, and dwarfs the rest."""
        batches = [[row.ids for row in batch] for batch in _batches(self._rows)]
        masks = [pad_sequence([torch.arange(len(ids)) > 0 for ids in batch], batch_first=True) for batch in batches]
        with collect_grams(self._linears, masks) as grams:
            for batch in progress(batches, "Watching the matrices' inputs"):
                self._backbone.forward(batch)
        return grams

    def _harms(self, choices: Choices) -> dict[tuple[str, str], float]:
        """Return, by matrix and type, the sum over rows of the squared first-order change in the margin."""
        harms: dict[tuple[str, str], float] = defaultdict(float)
        device = self._backbone.decoder.device
        head = {name: torch.tensor(tensor, device=device) for name, tensor in self._decider.head.tensors.items()}

        def watch(name: str, module: Any, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
            def add(gradient: torch.Tensor) -> None:
                for type in ("int4", "int8"):
                    change = linear(given[0].detach(), values_of(choices[name][type]).to(device) - module.weight)
                    harms[name, type] += float((change * gradient).flatten(1).sum(1).square().sum())

            (output if output.requires_grad else output.requires_grad_()).register_hook(add)

        def margin(row: DecisionRow, states: torch.Tensor) -> torch.Tensor:
            query = states[row.decide] @ head["q.weight"].T + head["q.bias"]
            best = (states[row.opts] @ head["k.weight"].T @ query).topk(min(2, len(row.opts))).values
            return best[0] - best[-1]

        with ExitStack() as hooks, torch.enable_grad():
            for name, module in self._linears.items():
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
            for batch in progress(_batches(self._rows[:HARM_ROWS]), "Measuring each matrix's harm"):
                states = self._backbone.forward([row.ids for row in batch])
                torch.stack(list(map(margin, batch, states))).sum().backward()
        return harms


def _batches(rows: Sequence[DecisionRow]) -> list[list[DecisionRow]]:
    return [[rows[n] for n in members] for members in similar_lengths([len(row.ids) for row in rows])]


def _ladder(choices: Choices, harms: dict[tuple[str, str], float]) -> list[dict[str, Matrix]]:
    """Return a recipe for each of a number of sizes, the smallest first."""
    promotions = []
    for name, by_type in choices.items():
        worth = math.inf
        for lower, higher in pairwise(BITS):
            cost = (BITS[higher] - BITS[lower]) * by_type[lower].values.size
            worth = min(worth, (harms[name, lower] - harms[name, higher]) / cost)
            promotions.append((worth, cost, name, higher))
    types = dict.fromkeys(choices, "int4")
    step = sum(promotion[1] for promotion in promotions) / RUNGS
    spent = 0
    ladder = [dict(types)]
    for _, cost, name, type in sorted(promotions, key=lambda promotion: -promotion[0]):
        types[name] = type
        spent = spent + cost
        if spent >= step * len(ladder):
            ladder.append(dict(types))
    ladder = ladder if ladder[-1] == types else [*ladder, types]
    return [{name: choices[name][type] for name, type in rung.items()} for rung in ladder]
