"""The scores that can rank each axis. What scores lowest goes first."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from trimtab.errors import InputError

MEASURED = "measured"  # layers: the loss without each, so it needs data
REFIT = "refit"  # neurons: the error left after repair, so they are chosen while repairing

# Axis, then score, then the statistic that it reads, if any. The default is the first that a run can have.
SCORES: dict[str, dict[str, str | None]] = {
    "layers": {MEASURED: None, "block-influence": "influence"},
    "experts": {
        "energy": "expert_energy",
        "saliency-sum": "expert_saliency_sum",
        "reap": "expert_saliency",
        "frequency": "expert_frequency",
        "output-norm": "expert_output_norm",
        "output-norm-sum": "expert_output_norm_sum",
        "gate-sum": "expert_gate_sum",
        "max-activation": "expert_max_activation",
        "mean-output": "expert_mean_output_norm",
    },
    "neurons": {REFIT: "neuron_importance", "importance": "neuron_importance", "activity": "neuron_activity"},
}
AXIS_OF = {score: axis for axis, scores in SCORES.items() for score in scores}
REAP_SPELLINGS = {
    **{"expert_frequency": "frequency", "weighted_ean_sum": "saliency-sum", "max_activations": "max-activation"},
    **{"ean_mean": "output-norm", "ean_sum": "output-norm-sum", "ean_ca": "mean-output"},
    **{"weighted_expert_frequency_sum": "gate-sum", "weighted_frequency_sum": "gate-sum"},
}
ONLY_FROM_REAP = "mean-output"


@dataclass(frozen=True)
class Means:
    """What a run has to score with."""

    statistics: Set[str] | None  # those of the saved observations, or None if it observes for itself
    data: bool
    repair: bool

    def lacks(self, score: str) -> str | None:
        if score == MEASURED:
            return None if self.data else "needs --data"
        if score == REFIT and not self.repair:
            return "chooses neurons while repairing, which --no-repair turns off"
        if self.statistics is None:
            return "is only in REAP's observations" if score == ONLY_FROM_REAP else None
        return None if SCORES[AXIS_OF[score]][score] in self.statistics else "is not in the --observations file"

    def scores(self, axis: str) -> list[str]:
        return [score for score in SCORES[axis] if not self.lacks(score)]


def scores_by_axis(named: Sequence[str], axes: Sequence[str], means: Means) -> dict[str, str]:
    """The score of each of the `axes` that may be cut: the one named for it, or the default."""
    chosen: dict[str, str] = {}
    for spelling in named:
        score = REAP_SPELLINGS.get(spelling, spelling)
        if (axis := AXIS_OF.get(score)) is None:
            raise InputError(f"--score {spelling} is unknown; use one of {', '.join(AXIS_OF)}.")
        if axis not in axes:
            raise InputError(f"--score {spelling} ranks {axis}, and this run cuts none; leave it out, or cut {axis}.")
        if chosen.setdefault(axis, score) != score:
            raise InputError(f"--score {chosen[axis]} and --score {spelling} both rank {axis}; give one of them.")
        if lack := means.lacks(score):
            raise InputError(f"--score {spelling} {lack}; use {', '.join(means.scores(axis)) or 'other observations'}.")
    for axis in axes:
        if not means.scores(axis):
            raise InputError(
                f"The --observations file cannot rank {axis}; cut only what it can, or leave it out and give --data."
            )
    return {axis: means.scores(axis)[0] for axis in axes} | chosen
