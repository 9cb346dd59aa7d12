"""Measures, during a backward pass, what the predictions depend on: directions, experts, neurons and layers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.experts import TileActivations
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.model import Pass
from trimtab.layerwise.products import gram
from trimtab.layerwise.routing import Places
from trimtab.models.families import Family
from trimtab.prune.losses import Priors
from trimtab.prune.plan import Shape
from trimtab.prune.space import SearchSpace

FLOOR = 0.05  # of the mean eigenvalue: a direction that the calibration did not show still matters
CLIPPED_QUANTILE = 0.98

RemovalCosts = dict[str, torch.Tensor]  # one layer's, by axis, in ascending order


@dataclass(frozen=True)
class Fisher:
    costs: Mapping[str, Mapping[int, torch.Tensor]]  # as `removal_costs` gives them
    read_metric: Callable[[int], torch.Tensor]  # of a layer's output. All of them together may not fit in memory

    def priors(self, full: Shape) -> Priors:
        """Return, for each axis and each count that it may keep, the KL of removing the cheapest rest."""
        priors = {}
        for axis, count in full._asdict().items():
            by_layer = torch.stack(list(self.costs[axis].values())) if self.costs[axis] else torch.empty(0, 1)
            ascending = by_layer.flatten().sort().values if axis == "layers" else by_layer.sum(0)
            losses = [0.0, *ascending.cumsum(0).tolist()]
            priors[axis] = {count - removed: loss for removed, loss in enumerate(losses)}
        return priors

    def losses_by_layer(self, axis: str, kept: int) -> dict[int, float]:
        """Return the KL that each layer adds by keeping only so many experts or neurons."""
        return {index: float(costs[:-kept].sum()) for index, costs in self.costs[axis].items()}


def needs_metric(pruned_axes: Collection[str], family: Family) -> bool:
    """Return whether repair weighs directions. Where only experts go, that measures no better than not doing so."""
    return family.adds_mlp and not set(pruned_axes) <= {"experts"}


class RemovalMeter:
    """Sums (gradient x activation)^2 over tokens, for a layer and for each of its experts and neurons."""

    def __init__(self, forward: Pass, layer: LoadedLayer) -> None:
        self._forward = forward
        self._experts = torch.zeros(len(layer.layer.mlps), device=layer.device)
        self._neurons = torch.zeros(len(layer.layer.mlps), layer.layer.width, device=layer.device)

    def watch_experts(self, activations: TileActivations) -> None:
        activations.neurons.register_hook(partial(self._add, activations.places, activations.neurons.detach()))

    def costs(self, output_gradient: ChunkedTensor, before: ChunkedTensor, after: ChunkedTensor) -> RemovalCosts:
        """A neuron's cost is summed over the neurons of the same rank in every expert."""
        return {
            "layers": output_gradient.total(_layer_cost, before, after).cpu(),
            "experts": self._forward.all_reduce(self._experts).sort().values.cpu(),
            "neurons": self._forward.all_reduce(self._neurons).sort().values.sum(0).cpu(),
        }

    def _add(self, places: Places, neurons: torch.Tensor, gradient: torch.Tensor) -> None:
        effects = gradient.float() * neurons
        self._experts[places] += effects.sum(2).square().sum(1)
        self._neurons[places] += effects.square().sum(1)


def removal_costs(
    by_layer: Sequence[RemovalCosts], space: SearchSpace, scored_tokens: int
) -> dict[str, dict[int, torch.Tensor]]:
    """Return by axis and layer the second-order KL of removing each expert or neuron, cheapest first, or the layer."""

    def kl(index: int, axis: str, count: int) -> torch.Tensor:
        # An MLP that is twice as wide loses two neurons for each of the others'.
        costs = by_layer[index][axis].view(count, -1).sum(1)
        return costs.double().nan_to_num().clamp(min=1e-12) / (2 * scored_tokens)

    costs = {"layers": {index: kl(index, "layers", 1) for index in space.removable}}
    for axis in ("experts", "neurons"):
        costs[axis] = {index: kl(index, axis, getattr(space.full, axis)) for index in space.narrowable}
    return ranks.broadcast(costs)


def fisher_metric(
    forward: Pass, gradient: ChunkedTensor, states: ChunkedTensor, weights: ChunkedTensor
) -> torch.Tensor:
    """Return M, [hidden, hidden], with M M^T proportional to the states' Fisher information on the train rows."""
    relative = gradient.train.map(_relative_gradient, states, weights)

    # A state that every later token attends to has a gradient that would drown the rest.
    sizes = forward.all_gather(torch.cat([chunk.norm(dim=-1) for chunk in relative]))
    ceiling = sizes[sizes > 0].quantile(CLIPPED_QUANTILE) if sizes.any() else 1.0

    def information(chunk: torch.Tensor) -> torch.Tensor:
        clipped = chunk * (ceiling / (chunk.norm(dim=-1, keepdim=True) + 1e-30)).clamp(max=1)
        return gram(clipped)

    eigenvalues, directions = torch.linalg.eigh(relative.total(information))
    importance = eigenvalues.clamp(min=0) / (eigenvalues.mean() + 1e-30) + FLOOR
    return (directions * importance.sqrt()).contiguous()


def _layer_cost(gradient: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return ((after.float() - before) * gradient).sum(1).square().sum()


def _relative_gradient(gradient: torch.Tensor, states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return gradient.float() * states.float().norm(dim=-1, keepdim=True) * weights.sqrt()
