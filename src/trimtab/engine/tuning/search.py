"""Raises each technique alone until it is over the budget, and then tries the mixes that promise most.

A mix is chosen as if losses and saved times added up. That only guides the search: every trial is measured.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np

from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy import can_be_sparse, skippable_share, skipping_projections
from trimtab.engine.lossy_config import SHORTLIST, LossyConfig, Strategy, TuningTrial
from trimtab.engine.packing import can_skip

SPARSITIES = (0.2, 0.35, 0.5, 0.65, 0.8)
LEAST_SKIPPABLE = 0.25  # of the layers' bytes. A usual budget skips a third of those, and must gain over the noise
GATES = (0.4, 0.55, 0.7, 0.85, 1)  # of an even share
BETWEEN = 3  # steps from one measured level to the next, in a mix
LEAST_SAVING = 0.01  # of a token's time. Less than this is the timing's noise
AIM = 0.9  # of the budget, since held-out text may lose more
MIX = "mix"
MIXES = 3
LEAST_GAIN = 1.02  # less than this is the timing's noise
CONFIRMATIONS = 3  # configs that the held-out text may turn down

Measure = Callable[[Sequence[tuple[str, LossyConfig]]], list[TuningTrial]]


class Sweep(NamedTuple):
    """A technique, as one field of `LossyConfig` and the levels at which to try it."""

    name: str
    field: str  # a mix takes at most one sweep of each
    levels: Sequence[float]
    base: LossyConfig = LossyConfig()

    def config(self, level: float) -> LossyConfig:
        return self.base | LossyConfig.model_validate({self.field: level})


class TuningEstimate(NamedTuple):
    kl: float
    saving: float
    config: LossyConfig


def sparsity_may_pay(model: GgufModel) -> bool:
    return can_be_sparse(model) and skippable_share(model) >= LEAST_SKIPPABLE


def sweeps(model: GgufModel, most_skipped: int) -> Iterator[Sweep]:
    for name in skipping_projections(model) if sparsity_may_pay(model) else ():
        yield Sweep(f"{name} sparsity", f"{name}_sparsity", SPARSITIES)
    if can_skip(model.head):
        yield Sweep("shortlist", "head_sparsity", SPARSITIES[2:], LossyConfig(shortlist=SHORTLIST))
    active = model.hparams.active
    if active > 1:
        yield Sweep("experts", "skip_experts", [gate / active for gate in GATES])
    counts = sorted({min(2**power, most_skipped) for power in range(most_skipped.bit_length() + 1)})
    for strategy in get_args(Strategy) if most_skipped else ():
        yield Sweep(f"{strategy} layers", "most_skipped", counts, LossyConfig(skip_layers=strategy))


def search(all_sweeps: Sequence[Sweep], measure: Measure, max_kl: float) -> list[TuningTrial]:
    trials: list[TuningTrial] = []
    left = list(all_sweeps)
    for index in itertools.count():
        left = [sweep for sweep in left if index < len(sweep.levels)]
        if not left:
            break
        found = measure([(sweep.name, sweep.config(sweep.levels[index])) for sweep in left])
        trials += found
        left = [sweep for sweep, trial in zip(left, found, strict=True) if trial.kl <= max_kl]

    estimates = _best_mixes(all_sweeps, trials)
    allowed = AIM * max_kl
    for _ in range(MIXES):
        best = max((estimate for estimate in estimates if estimate.kl <= allowed), key=lambda estimate: estimate.saving)
        if not best.kl or any(trial.setting == best.config for trial in trials):
            break
        trials += measure([(MIX, best.config)])
        allowed = best.kl * AIM * max_kl / trials[-1].kl if trials[-1].kl > 0 else 0
    return trials


def is_worth_it(trial: TuningTrial, max_kl: float) -> bool:
    return trial.kl <= max_kl and trial.speedup >= LEAST_GAIN


def confirm_fastest(
    trials: Sequence[TuningTrial], confirm: Callable[[LossyConfig], TuningTrial], max_kl: float
) -> TuningTrial | None:
    """Return the held-out trial of the fastest config that holds up there. One that loses more tightens the budget."""
    left = list(trials)
    allowed = max_kl
    for _ in range(CONFIRMATIONS):
        left = [trial for trial in left if is_worth_it(trial, allowed)]
        if not left:
            break
        best = max(left, key=lambda trial: trial.speedup)
        left.remove(best)
        held_out = confirm(best.setting)
        if is_worth_it(held_out, max_kl):
            return held_out
        if held_out.kl > max_kl:
            allowed = best.kl * max_kl / held_out.kl
    return None


def _best_mixes(all_sweeps: Sequence[Sweep], trials: Sequence[TuningTrial]) -> list[TuningEstimate]:
    """Return the Pareto front: the mixes that no other beats in both loss and saving."""
    front = [TuningEstimate(0, 0, LossyConfig())]
    for _, group in itertools.groupby(all_sweeps, lambda sweep: sweep.field):
        choices = [estimate for sweep in group for estimate in _estimates(sweep, trials)]
        mixes = front + [
            TuningEstimate(mix.kl + other.kl, mix.saving + other.saving, mix.config | other.config)
            for mix, other in itertools.product(front, choices)
        ]
        front = []
        for mix in sorted(mixes, key=lambda mix: (mix.kl, -mix.saving)):
            if not front or mix.saving > front[-1].saving:
                front.append(mix)
    return front


def _estimates(sweep: Sweep, trials: Sequence[TuningTrial]) -> Iterator[TuningEstimate]:
    """Interpolate a sweep. Between two levels, the loss is taken to grow geometrically and the saving linearly."""
    own = [trial for trial in trials if trial.technique == sweep.name and np.isfinite(trial.kl)]
    indices = range(len(own))
    steps = 1 if sweep.field == "most_skipped" else BETWEEN
    levels = sweep.levels[: len(own)]
    savings = [1 - 1 / trial.speedup for trial in own]
    if len(own) > 2:  # a line through them evens out the timing's noise
        savings = list(np.polyval(np.polyfit(levels, savings, 1), levels))
    for place in np.arange(steps * (len(own) - 1) + 1) / steps:
        saving = np.interp(place, indices, savings)
        kl = np.exp(np.interp(place, indices, [np.log(trial.kl + 1e-9) for trial in own]))
        if saving >= LEAST_SAVING:
            yield TuningEstimate(kl, saving, sweep.config(round(np.interp(place, indices, levels), 4)))
