"""Takes experts and neurons out of one layer. What stays keeps its order and its bytes."""

from dataclasses import dataclass

import torch
from pydantic import BaseModel

from trimtab.checkpoint.layout import Tensors
from trimtab.checkpoint.reader import Checkpoint
from trimtab.surgery.mlp import Mlp
from trimtab.surgery.plan import Axis, Plan
from trimtab.surgery.scores import SCORES


class KeptLayer(BaseModel):
    """What became of one layer. Indices are the original's, and None means that all were kept."""

    layer: int
    experts: list[int] | None = None
    neurons: list[list[int]] | None = None  # one list for each kept expert, or one for a dense MLP
    # Relative distances from the original's residual stream on the choosing rows, where repair was tried.
    error_before: float | None = None
    error_after: float | None = None


@dataclass(frozen=True)
class CutLayer:
    kept: KeptLayer
    tensors: Tensors


def select(index: int, statistics: Tensors, plan: Plan) -> KeptLayer:
    """The experts and neurons that a layer keeps. Where repair will choose the neurons, these are its fallback."""
    kept = KeptLayer(layer=index)
    if plan.experts and "expert_frequency" not in statistics:  # a dense layer among routed ones
        return kept
    if plan.experts and plan.experts.score:
        kept.experts = _highest(statistics[str(SCORES["experts"][plan.experts.score])], plan.experts)
    if plan.neurons.score:
        scores = statistics[SCORES["neurons"][plan.neurons.score] or "neuron_importance"]
        kept.neurons = [_highest(row, plan.neurons) for row in scores[kept.experts or slice(None)]]
    return kept


def cut(checkpoint: Checkpoint, tensors: Tensors, kept: KeptLayer) -> CutLayer:
    mlp = Mlp.of(checkpoint.layers[kept.layer], tensors, checkpoint.family)
    if kept.experts is not None:
        mlp = mlp.with_experts(kept.experts)
    if kept.neurons is not None:
        mlp = mlp.with_neurons(torch.tensor(kept.neurons))
    return CutLayer(kept, tensors | mlp.tensors(checkpoint.family))


def _highest(scores: torch.Tensor, axis: Axis) -> list[int]:
    # As REAP does, so that ties fall the same way: topk names those that go.
    gone = set(scores.topk(axis.original - axis.kept, largest=False).indices.tolist())
    return [index for index in range(axis.original) if index not in gone]
