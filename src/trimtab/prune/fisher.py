"""Which directions of the residual stream the predictions depend on, after each layer.

With g the gradient of a sampled token's log-probability with respect to a state, F = sum of g g^T is the
state's Fisher information, and a small error e costs about e^T F e / 2 of KL. One backward pass over a few
rows estimates F. It goes a layer at a time, and what it keeps for each layer waits on disk.
"""

from collections.abc import Sequence

import torch

from trimtab.data.rows import Row, first_rows
from trimtab.evaluate.predictor import BLOCK
from trimtab.layerwise.batches import Chunk
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.model import LayerwiseModel, Pass
from trimtab.prune.objective import token_weights

SCORED_TOKENS = 1024
FLOOR = 0.05  # of the mean eigenvalue: a direction that these few rows did not show still matters


class FisherMetrics:
    def __init__(self, layerwise: LayerwiseModel, rows: Sequence[Row], journal: Journal) -> None:
        rows, layers = first_rows(rows, SCORED_TOKENS, scored_only=True), range(len(layerwise.checkpoint.layers))
        forward, self._device = layerwise.over(rows), layerwise.device
        down, states = journal.loop("states", layers, "Measuring sensitivity, forward"), forward.embed()
        states = down.carried("states", states) or states
        for index in down:
            entering, states = states, forward.run(layerwise.load(index), states)
            down.finish(list(entering), states=states)

        self._up = up = journal.loop("metrics", layers[::-1], "Measuring sensitivity, backward")
        gradient = up.carried("gradient", states) or _head_gradient(forward, states)
        states = up.carried("states", states) or states
        weights = token_weights(forward, rows)
        for index in up:
            metric = _square_root(torch.cat(list(map(_relative, gradient, states, weights))))
            states = states.like(chunk.to(layerwise.device) for chunk in down.result(index))
            gradient = forward.backward(layerwise.load(index), states, gradient)
            up.finish(metric.contiguous(), gradient=gradient, states=states)

    def metric(self, index: int) -> torch.Tensor:
        """Return M, [hidden, hidden], with M M^T proportional to the Fisher information of the layer's output."""
        return self._up.result(index).to(self._device)


def _head_gradient(forward: Pass, states: ChunkedTensor) -> ChunkedTensor:
    """Return the gradient at the last states. Noise with the softmax's covariance stands in for a sampled token."""
    head, generator = forward.layerwise.load_head(), torch.Generator().manual_seed(0)

    def gradient_of(states: torch.Tensor, chunk: Chunk) -> torch.Tensor:
        gradient = torch.zeros_like(states)
        for tokens in filter(len, chunk.predicting.split(BLOCK)):
            block = states[tokens].requires_grad_()
            with torch.enable_grad():
                logits = head(block)
            p = logits.detach().softmax(-1)
            noise = p.sqrt() * torch.randn(p.shape, generator=generator).to(p.device)
            gradient[tokens] = torch.autograd.grad(logits, block, noise - p * noise.sum(-1, keepdim=True))[0]
        return gradient

    return states.map(gradient_of, forward.chunks)


def _relative(gradient: torch.Tensor, states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return gradient.float() * states.float().norm(dim=-1, keepdim=True) * weights.sqrt()


def _square_root(gradients: torch.Tensor) -> torch.Tensor:
    # A state that every later token attends to has a gradient that would drown the rest.
    sizes = gradients.norm(dim=-1, keepdim=True)
    ceiling = sizes[sizes > 0].quantile(0.98) if sizes.any() else 1.0
    gradients = gradients * (ceiling / (sizes + 1e-30)).clamp(max=1)
    values, directions = torch.linalg.eigh(gradients.T @ gradients)
    return directions * (values.clamp(min=0) / (values.mean() + 1e-30) + FLOOR).sqrt()
