"""The scores that can rank each axis, and the experts and neurons that a layer keeps by them. The lowest go first.

"reap" is the saliency of REAP (Lasby et al., 2025), and "block-influence" that of ShortGPT (Men et al., 2024).
"""

from collections.abc import Sequence, Set

import torch

from trimtab.errors import InputError
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.mlp import Mlp
from trimtab.prune.observations import Statistics
from trimtab.prune.plan import Plan
from trimtab.prune.removal import KeptLayer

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


def scores_by_axis(
    named: Sequence[str], axes: Sequence[str], saved: Set[str] | None, has_data: bool, repair: bool
) -> dict[str, str]:
    """Return each axis's score: the one named for it, or the default. `saved` names the statistics in a saved file."""

    def obstacle(score: str) -> str | None:
        if score == MEASURED:
            return None if has_data else "needs --data"
        if score == REFIT and not repair:
            return "chooses neurons while repairing, which --no-repair turns off"
        if saved is None:
            return "is only in REAP's observations" if score == ONLY_FROM_REAP else None
        return None if SCORES[AXIS_OF[score]][score] in saved else "is not in the --observations file"

    usable = {axis: [score for score in SCORES[axis] if not obstacle(score)] for axis in axes}
    chosen: dict[str, str] = {}
    for spelling in named:
        score = REAP_SPELLINGS.get(spelling, spelling)
        axis = AXIS_OF.get(score)
        if axis is None:
            raise InputError(f"--score {spelling} is unknown; use one of {', '.join(AXIS_OF)}.")
        if axis not in axes:
            raise InputError(f"--score {spelling} ranks {axis}, and this run cuts none; leave it out, or cut {axis}.")
        if chosen.setdefault(axis, score) != score:
            raise InputError(f"--score {chosen[axis]} and --score {spelling} both rank {axis}; give one of them.")
        why = obstacle(score)
        if why:
            raise InputError(f"--score {spelling} {why}; use {', '.join(usable[axis]) or 'other observations'}.")
    for axis in axes:
        if not usable[axis]:
            raise InputError(
                f"The --observations file cannot rank {axis}; cut only what it can, or leave it out and give --data."
            )
    return {axis: usable[axis][0] for axis in axes} | chosen


def select(index: int, layer: Layer, statistics: Statistics, plan: Plan, groups: int) -> KeptLayer:
    """Return what the layer keeps, with as many experts in each routing group. Repair may choose other neurons."""
    kept = KeptLayer(layer=index)
    if not layer.mlps or (plan.experts and not layer.experts):  # a dense layer among routed ones
        return kept
    if plan.experts and plan.experts.score:
        scores = statistics[str(SCORES["experts"][plan.experts.score])].view(groups, -1)
        each = plan.experts.kept // groups
        size = scores.shape[1]
        kept.experts = [group * size + place for group, row in enumerate(scores) for place in _highest(row, each)]
    if plan.neurons.score:
        name = str(SCORES["neurons"][plan.neurons.score])
        count = plan.neurons.kept
        numbers = kept.experts or range(len(layer.mlps))
        own = count * layer.mlps[0].width // plan.neurons.original  # some of Gemma 4's are twice as wide
        kept.neurons = [_neurons(statistics[name][number], own, layer.mlps[number].step) for number in numbers]
        for shared in layer.shared:
            wider = shared.width // plan.neurons.original
            kept.shared_neurons = _neurons(statistics[f"shared_{name}"][0], count * wider, shared.step)
    return kept


def _highest(scores: torch.Tensor, count: int) -> list[int]:
    # As REAP does, so that ties fall the same way: topk names those that go.
    gone = set(scores.topk(len(scores) - count, largest=False).indices.tolist())
    return [index for index in range(len(scores)) if index not in gone]


def check_balance(kept: KeptLayer, experts: int, groups: int) -> None:
    """Refuse an uneven selection. Groups are equal runs of expert numbers, so experts would change groups."""
    counts = [sum(number * groups // experts == group for number in kept.experts or ()) for group in range(groups)]
    if len(set(counts)) > 1:
        raise InputError(
            f"REAP's selection would leave layer {kept.layer}'s {groups} routing groups with {counts} experts; "
            f"add --balance-groups to keep the best {sum(counts) // groups} of each."
        )


def select_draft(index: int, layer: Layer, plan: Plan, groups: int) -> KeptLayer:
    """Return what a draft head's layer keeps. Calibration never runs it, so its weights' norms stand in for scores."""
    return select(index, layer, _weight_norms(layer, plan), plan, groups)


def _weight_norms(layer: Layer, plan: Plan) -> Statistics:

    def magnitude(mlp: Mlp) -> torch.Tensor:
        row_norms = torch.cat([up.decode(torch.float32).norm(dim=1) for up in mlp.ups])
        parts = row_norms.view(-1, 2).T if mlp.interleaved else row_norms.view(-1, mlp.width)
        return parts.prod(0) * mlp.down.decode(torch.float32).norm(dim=0)

    statistics = {}
    if layer.experts and plan.experts and plan.experts.score:
        statistics[str(SCORES["experts"][plan.experts.score])] = layer.router.decode(torch.float32).norm(dim=1)
    for prefix, mlps in (("", layer.mlps), ("shared_", layer.shared)):
        if mlps and plan.neurons.score:
            statistics[f"{prefix}{SCORES['neurons'][plan.neurons.score]}"] = torch.stack(list(map(magnitude, mlps)))
    return statistics


def _neurons(scores: torch.Tensor, count: int, step: int) -> list[int]:
    """Return the `count` best neurons. Each run of `step`, which shares a quantization scale, stays or goes whole."""
    runs = scores[: len(scores) // step * step].view(-1, step).norm(dim=1)
    return [run * step + place for run in _highest(runs, count // step) for place in range(step)]
