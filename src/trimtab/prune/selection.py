"""Which experts and neurons a layer keeps, by their scores."""

import torch

from trimtab.checkpoint.layer import Layer
from trimtab.checkpoint.mlp import Mlp
from trimtab.errors import InputError
from trimtab.prune.cut import KeptLayer
from trimtab.prune.observations import Statistics
from trimtab.prune.plan import Plan
from trimtab.prune.scores import SCORES


def select(index: int, layer: Layer, statistics: Statistics, plan: Plan, groups: int) -> KeptLayer:
    """Each of the `groups` keeps as many experts. Where repair will choose the neurons, these are its fallback."""
    kept = KeptLayer(layer=index)
    if not layer.mlps or (plan.experts and not layer.experts):  # a dense layer among routed ones
        return kept
    if plan.experts and plan.experts.score:
        scores = statistics[str(SCORES["experts"][plan.experts.score])].view(groups, -1)
        each, size = plan.experts.kept // groups, scores.shape[1]
        kept.experts = [group * size + place for group, row in enumerate(scores) for place in highest(row, each)]
    if plan.neurons.score:
        name, count = str(SCORES["neurons"][plan.neurons.score]), plan.neurons.kept
        numbers = kept.experts or range(len(layer.mlps))
        kept.neurons = [_neurons(statistics[name][number], count, layer.mlps[number].step) for number in numbers]
        for shared in layer.shared:
            wider = shared.width // plan.neurons.original
            kept.shared_neurons = _neurons(statistics[f"shared_{name}"][0], count * wider, shared.step)
    return kept


def highest(scores: torch.Tensor, count: int) -> list[int]:
    # As REAP does, so that ties fall the same way: topk names those that go.
    gone = set(scores.topk(len(scores) - count, largest=False).indices.tolist())
    return [index for index in range(len(scores)) if index not in gone]


def check_balance(kept: KeptLayer, experts: int, groups: int) -> None:
    """Groups are equal runs of expert numbers, so an uneven selection would move experts from one to another."""
    counts = [sum(number * groups // experts == group for number in kept.experts or ()) for group in range(groups)]
    if len(set(counts)) > 1:
        raise InputError(
            f"REAP's selection would leave layer {kept.layer}'s {groups} routing groups with {counts} experts; "
            f"add --balance-groups to keep the best {sum(counts) // groups} of each."
        )


def statistics_from_weights(layer: Layer, plan: Plan) -> Statistics:
    """For a draft layer, which calibration never runs. Under any score, its parts rank by their weights' norms."""

    def strength(mlp: Mlp) -> torch.Tensor:
        reading = torch.cat([up.decode(torch.float32).norm(dim=1) for up in mlp.ups])
        parts = reading.view(-1, 2).T if mlp.interleaved else reading.view(-1, mlp.width)
        return parts.prod(0) * mlp.down.decode(torch.float32).norm(dim=0)

    statistics = {}
    if layer.experts and plan.experts and plan.experts.score:
        statistics[str(SCORES["experts"][plan.experts.score])] = layer.router.decode(torch.float32).norm(dim=1)
    for prefix, mlps in (("", layer.mlps), ("shared_", layer.shared)):
        if mlps and plan.neurons.score:
            statistics[f"{prefix}{SCORES['neurons'][plan.neurons.score]}"] = torch.stack(list(map(strength, mlps)))
    return statistics


def _neurons(scores: torch.Tensor, count: int, step: int) -> list[int]:
    """Quantized neurons that share a scale stay or go together."""
    runs = scores[: len(scores) // step * step].view(-1, step).norm(dim=1)
    return [run * step + place for run in highest(runs, count // step) for place in range(step)]
