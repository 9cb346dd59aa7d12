"""The scores that can rank each axis. What scores lowest goes first."""

from collections.abc import Sequence

from trimtab.errors import InputError

REFIT = "refit"  # neurons: the error left after repair, so they are chosen while repairing

# Axis, then score, then the statistic in the observations that it reads, if any. An axis's first score is its default.
SCORES: dict[str, dict[str, str | None]] = {
    "layers": {"measured": None, "block-influence": "influence"},
    "experts": {
        "energy": "expert_energy",
        "reap": "expert_saliency",
        "saliency-sum": "expert_saliency_sum",
        "frequency": "expert_frequency",
        "output-norm": "expert_output_norm",
        "max-activation": "expert_max_activation",
    },
    "neurons": {REFIT: None, "importance": "neuron_importance", "activity": "neuron_activity"},
}
AXIS_OF = {score: axis for axis, scores in SCORES.items() for score in scores}


def scores_by_axis(named: Sequence[str], axes: Sequence[str], repair: bool) -> dict[str, str]:
    """The score of each axis: the one named for it, or the default. Only the `axes` may be cut."""
    chosen: dict[str, str] = {}
    for score in named:
        if (axis := AXIS_OF.get(score)) is None:
            raise InputError(f"--score {score} is unknown; use one of {', '.join(AXIS_OF)}.")
        if axis not in axes:
            raise InputError(f"--score {score} ranks {axis}, and this run cuts none; leave it out, or cut {axis}.")
        if chosen.setdefault(axis, score) != score:
            raise InputError(f"--score {chosen[axis]} and --score {score} both rank {axis}; give one of them.")
        if score == REFIT and not repair:
            raise InputError(f"--score {REFIT} chooses neurons while repairing; leave it or --no-repair out.")
    return {
        axis: next(score for score in scores if repair or score != REFIT) for axis, scores in SCORES.items()
    } | chosen
