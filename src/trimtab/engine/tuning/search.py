"""Climbs each technique alone until it is over the budget, and then tries the mixes that promise most.

A mix is chosen as if losses and saved times added up. That only steers: every figure that is kept was measured.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np

from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import PROJECTIONS, SHORTLIST, LossyConfig, Strategy, Trial
from trimtab.engine.packing import is_quantized
from trimtab.engine.shortcuts import can_be_sparse

SPARSITIES = (0.35, 0.5, 0.65, 0.8)
GATES = (0.4, 0.55, 0.7, 0.85, 1)  # of an even share
BETWEEN = 3  # steps from one measured level to the next, in a mix
LEAST_SAVING = 0.01  # of a token's time. Less than this is the timing's noise
AIM = 0.9  # of the budget, since held-out text may lose more
MIXES = 3

Measure = Callable[[Sequence[tuple[str, LossyConfig]]], list[Trial]]


class Ladder(NamedTuple):
    name: str
    levels: Sequence[float]
    setting: Callable[[float], LossyConfig]
    group: str  # a mix takes at most one ladder of each

    @property
    def is_continuous(self) -> bool:
        return self.group != "layers"


class Promise(NamedTuple):
    kl: float
    saving: float
    setting: LossyConfig


def ladders(plan: GgufModel, most_skipped: int) -> Iterator[Ladder]:
    def sparse(name: str) -> Callable[[float], LossyConfig]:
        return lambda level: LossyConfig.model_validate({f"{name}_sparsity": level})

    def skipping(strategy: Strategy) -> Callable[[float], LossyConfig]:
        return lambda count: LossyConfig(skip_layers=strategy, most_skipped=int(count))

    def shortlist(level: float) -> LossyConfig:
        return LossyConfig(shortlist=SHORTLIST, head_sparsity=level)

    for name in PROJECTIONS if can_be_sparse(plan) else ():
        yield Ladder(f"{name} sparsity", SPARSITIES, sparse(name), name)
    if is_quantized(plan.head):
        yield Ladder("shortlist", SPARSITIES[1:], shortlist, "head")
    if (active := plan.hparams.active) > 1:
        yield Ladder(
            "experts", [gate / active for gate in GATES], lambda gate: LossyConfig(skip_experts=gate), "experts"
        )
    counts = sorted({min(2**power, most_skipped) for power in range(most_skipped.bit_length() + 1)})
    for strategy in get_args(Strategy) if most_skipped else ():
        yield Ladder(f"{strategy} layers", counts, skipping(strategy), "layers")


def search(all_ladders: Sequence[Ladder], measure: Measure, max_kl: float) -> list[Trial]:
    trials: list[Trial] = []
    climbing = list(all_ladders)
    for rung in itertools.count():
        if not (climbing := [ladder for ladder in climbing if rung < len(ladder.levels)]):
            break
        trials += (found := measure([(ladder.name, ladder.setting(ladder.levels[rung])) for ladder in climbing]))
        climbing = [ladder for ladder, trial in zip(climbing, found, strict=True) if trial.kl <= max_kl]

    promises, allowed = _best_mixes(all_ladders, trials), AIM * max_kl
    for _ in range(MIXES):
        best = max((promise for promise in promises if promise.kl <= allowed), key=lambda promise: promise.saving)
        if not best.kl or any(trial.setting == best.setting for trial in trials):
            break
        trials += measure([("mix", best.setting)])
        allowed = best.kl * AIM * max_kl / trials[-1].kl if trials[-1].kl > 0 else 0
    return trials


def _best_mixes(all_ladders: Sequence[Ladder], trials: Sequence[Trial]) -> list[Promise]:
    """Those that no other beats in both loss and saving."""
    front = [Promise(0, 0, LossyConfig())]
    for _, group in itertools.groupby(all_ladders, lambda ladder: ladder.group):
        choices = [promise for ladder in group for promise in _promises(ladder, trials)]
        mixes = front + [
            Promise(one.kl + other.kl, one.saving + other.saving, one.setting | other.setting)
            for one, other in itertools.product(front, choices)
        ]
        front = []
        for mix in sorted(mixes, key=lambda mix: (mix.kl, -mix.saving)):
            if not front or mix.saving > front[-1].saving:
                front.append(mix)
    return front


def _promises(ladder: Ladder, trials: Sequence[Trial]) -> Iterator[Promise]:
    """Between two levels, the loss is taken to grow geometrically and the saving evenly."""
    own = [trial for trial in trials if trial.technique == ladder.name and np.isfinite(trial.kl)]
    rungs, steps = range(len(own)), BETWEEN if ladder.is_continuous else 1
    levels, savings = ladder.levels[: len(own)], [1 - 1 / trial.speedup for trial in own]
    if len(own) > 2:  # a line through them evens out the timing's noise
        savings = list(np.polyval(np.polyfit(levels, savings, 1), levels))
    for place in np.arange(steps * (len(own) - 1) + 1) / steps:
        saving = np.interp(place, rungs, savings)
        kl = np.exp(np.interp(place, rungs, [np.log(trial.kl + 1e-9) for trial in own]))
        if saving >= LEAST_SAVING:
            yield Promise(kl, saving, ladder.setting(round(np.interp(place, rungs, levels), 4)))
