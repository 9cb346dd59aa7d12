"""Finds which directions of the residual stream the predictions depend on after each layer, from a few rows."""

from collections.abc import Sequence

import torch

from trimtab.data.rows import Row, first_rows
from trimtab.layerwise.gradients import ForwardStates, head_gradient
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.token_weights import token_weights

SCORED_TOKENS = 1024
FLOOR = 0.05  # of the mean eigenvalue: a direction that these few rows did not show still matters


class FisherMetrics:
    def __init__(self, layerwise: LayerwiseModel, rows: Sequence[Row], journal: Journal) -> None:
        rows, layers = first_rows(rows, SCORED_TOKENS, scored_only=True), range(len(layerwise.checkpoint.layers))
        forward, self._device = layerwise.over(rows), layerwise.device
        passed = ForwardStates(forward, journal)
        states = passed.final
        self._up = up = journal.loop("metrics", layers[::-1], "Measuring sensitivity, backward")
        gradient = up.carried("gradient", states) or head_gradient(forward, states)
        states = up.carried("states", states) or states
        weights = token_weights(forward, rows)
        for index in up:
            metric = _square_root(torch.cat(list(map(_relative, gradient, states, weights))))
            states = passed.entering(index)
            gradient = forward.backward(layerwise.load(index), states, gradient)
            up.finish(metric.contiguous(), gradient=gradient, states=states)

    def metric(self, index: int) -> torch.Tensor:
        """Return M, [hidden, hidden], with M M^T proportional to the Fisher information of the layer's output."""
        return self._up.result(index).to(self._device)


def _relative(gradient: torch.Tensor, states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return gradient.float() * states.float().norm(dim=-1, keepdim=True) * weights.sqrt()


def _square_root(gradients: torch.Tensor) -> torch.Tensor:
    # A state that every later token attends to has a gradient that would drown the rest.
    sizes = gradients.norm(dim=-1, keepdim=True)
    ceiling = sizes[sizes > 0].quantile(0.98) if sizes.any() else 1.0
    gradients = gradients * (ceiling / (sizes + 1e-30)).clamp(max=1)
    values, directions = torch.linalg.eigh(gradients.T @ gradients)
    return directions * (values.clamp(min=0) / (values.mean() + 1e-30) + FLOOR).sqrt()
