"""Measures, during a backward pass, what the predictions depend on: directions, experts, neurons and layers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.experts import Activations
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.model import Pass
from trimtab.models.families import Family
from trimtab.prune.losses import Priors
from trimtab.prune.space import SearchSpace

FLOOR = 0.05  # of the mean eigenvalue: a direction that the calibration did not show still matters
CLIPPED_QUANTILE = 0.98

RemovalCosts = dict[str, torch.Tensor]  # one layer's, by axis, in ascending order


@dataclass(frozen=True)
class Fisher:
    priors: Priors
    read_metric: Callable[[int], torch.Tensor]  # of a layer's output. All of them together may not fit in memory


def needs_metric(pruned_axes: Collection[str], family: Family) -> bool:
    """Return whether repair weighs directions. Where only experts go, that measures no better than not doing so."""
    return family.adds_mlp and not set(pruned_axes) <= {"experts"}


class RemovalMeter:
    """Sums (gradient x activation)^2 over tokens, for a layer and for each of its experts and neurons."""

    def __init__(self, forward: Pass, layer: LoadedLayer) -> None:
        self._forward = forward
        self._experts = torch.zeros(len(layer.layer.mlps), device=layer.device)
        self._neurons = torch.zeros(len(layer.layer.mlps), layer.layer.width, device=layer.device)

    def watch_expert(self, activations: Activations) -> None:
        activations.neurons.register_hook(partial(self._add, activations.number, activations.neurons.detach()))

    def costs(self, output_gradient: ChunkedTensor, before: ChunkedTensor, after: ChunkedTensor) -> RemovalCosts:
        """A neuron's cost is summed over the neurons of the same rank in every expert."""
        return {
            "layers": output_gradient.total(_layer_cost, before, after).cpu(),
            "experts": self._forward.all_reduce(self._experts).sort().values.cpu(),
            "neurons": self._forward.all_reduce(self._neurons).sort().values.sum(0).cpu(),
        }

    def _add(self, number: int, neurons: torch.Tensor, gradient: torch.Tensor) -> None:
        effects = gradient.float() * neurons
        self._experts[number] += effects.sum(1).square().sum()
        self._neurons[number] += effects.square().sum(0)


def removal_priors(by_layer: Sequence[RemovalCosts], space: SearchSpace, scored_tokens: int) -> Priors:
    """Return, for each axis and each count that it may keep, the second-order KL of removing the cheapest rest."""
    priors = {}
    for axis, full in space.full._asdict().items():
        if axis == "layers":
            costs = torch.tensor(sorted(float(by_layer[index][axis]) for index in space.removable))
        else:
            # An MLP that is twice as wide loses two neurons for each of the others'.
            costs = torch.stack([by_layer[index][axis].view(full, -1).sum(1) for index in space.narrowable]).sum(0)
        losses = costs.double().nan_to_num().clamp(min=1e-12).cumsum(0) / (2 * scored_tokens)
        priors[axis] = {full - removed: loss for removed, loss in enumerate([0.0, *losses.tolist()])}
    return ranks.broadcast(priors)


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
        return clipped.T @ clipped

    eigenvalues, directions = torch.linalg.eigh(relative.total(information))
    importance = eigenvalues.clamp(min=0) / (eigenvalues.mean() + 1e-30) + FLOOR
    return (directions * importance.sqrt()).contiguous()


def _layer_cost(gradient: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return ((after.float() - before) * gradient).sum(1).square().sum()


def _relative_gradient(gradient: torch.Tensor, states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return gradient.float() * states.float().norm(dim=-1, keepdim=True) * weights.sqrt()
