"""Finds by one backward pass over a few rows what the predictions depend on: directions, experts, neurons, layers."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from trimtab.data.rows import Row, first_rows
from trimtab.layerwise import ranks
from trimtab.layerwise.gradients import ForwardStates, head_gradient
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.model import LayerwiseModel, mix_with_gradient
from trimtab.layerwise.token_weights import token_weights
from trimtab.prune.search import Priors
from trimtab.prune.search_space import SearchSpace

SCORED_TOKENS = 1024
FLOOR = 0.05  # of the mean eigenvalue: a direction that these few rows did not show still matters


class Fisher:
    def __init__(self, layerwise: LayerwiseModel, rows: Sequence[Row], journal: Journal) -> None:
        rows = first_rows(rows, SCORED_TOKENS, scored_only=True)
        layers = range(len(layerwise.checkpoint.layers))
        forward = layerwise.over(rows)
        self._device = layerwise.device
        self._scored = sum(sum(row.scored) for row in rows)
        passed = ForwardStates(forward, journal, "few-states")
        after = passed.final
        self._up = up = journal.loop("metrics", layers[::-1], "Measuring sensitivity, backward")
        gradient = up.carried("gradient", after) or head_gradient(forward, after)
        after = up.carried("states", after) or after
        weights = token_weights(forward, rows)
        for index in up:
            layer = layerwise.load(index)
            before = passed.entering(index)
            meter = _RemovalMeter(layer)
            found = {"layers": gradient.total(_removal_cost, before, after).cpu()}
            if layer.layer.family.adds_mlp:
                found["metric"] = _square_root(torch.cat(list(map(_relative, gradient, after, weights)))).contiguous()
            gradient = forward.backward(layer, before, gradient, meter.mix)
            after = before
            up.finish(found | meter.costs(), gradient=gradient, states=after)

    def metric(self, index: int) -> torch.Tensor:
        """Return M, [hidden, hidden], with M M^T proportional to the Fisher information of the layer's output."""
        return self._up.result(index)["metric"].to(self._device)

    def priors(self, space: SearchSpace) -> Priors:
        """Return, for each axis and each count that it may keep, the second-order KL of removing the cheapest rest."""
        # An MLP that is twice as wide loses two neurons for each of the others'.
        by_layer = list(map(self._up.result, space.narrowable))
        counts = space.full._asdict()
        costs = {
            axis: sum(one[axis].view(counts[axis], -1).sum(1) for one in by_layer) for axis in ("experts", "neurons")
        }
        costs["layers"] = torch.tensor(sorted(float(self._up.result(index)["layers"]) for index in space.removable))
        priors = {}
        for axis, full in space.full._asdict().items():
            removing = np.cumsum([0, *torch.as_tensor(costs[axis]).nan_to_num().clamp(min=1e-12).tolist()]) / (
                2 * self._scored
            )
            priors[axis] = dict(zip(range(full, 0, -1), removing.tolist(), strict=False))
        return ranks.broadcast(priors)


class _RemovalMeter:
    """Sums (gradient x activation)^2 over tokens, for each of a layer's experts and neurons."""

    def __init__(self, layer: LoadedLayer) -> None:
        self._experts = torch.zeros(len(layer.layer.mlps), device=layer.device)
        self._neurons = torch.zeros(len(layer.layer.mlps), layer.layer.width, device=layer.device)
        self.mix = partial(mix_with_gradient, layer, self._watch)

    def costs(self) -> dict[str, torch.Tensor]:
        """Return each axis's costs in ascending order. A neuron's is summed over its like in every expert."""
        return {"experts": self._experts.sort().values.cpu(), "neurons": self._neurons.sort().values.sum(0).cpu()}

    def _watch(self, number: int, values: torch.Tensor) -> None:
        values.register_hook(partial(self._add, number, values.detach()))

    def _add(self, number: int, values: torch.Tensor, gradient: torch.Tensor) -> None:
        effects = gradient.float() * values
        self._experts[number] += effects.sum(1).square().sum()
        self._neurons[number] += effects.square().sum(0)


def _removal_cost(gradient: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return ((after.float() - before) * gradient).sum(1).square().sum()


def _relative(gradient: torch.Tensor, states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return gradient.float() * states.float().norm(dim=-1, keepdim=True) * weights.sqrt()


def _square_root(gradients: torch.Tensor) -> torch.Tensor:
    # A state that every later token attends to has a gradient that would drown the rest.
    sizes = gradients.norm(dim=-1, keepdim=True)
    ceiling = sizes[sizes > 0].quantile(0.98) if sizes.any() else 1.0
    gradients = gradients * (ceiling / (sizes + 1e-30)).clamp(max=1)
    values, directions = torch.linalg.eigh(gradients.T @ gradients)
    return directions * (values.clamp(min=0) / (values.mean() + 1e-30) + FLOOR).sqrt()
