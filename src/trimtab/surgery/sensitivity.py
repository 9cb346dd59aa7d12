"""Which directions of the residual stream the predictions depend on, after each layer.

With g the gradient of a sampled token's log-probability with respect to a state, F = sum of g g^T is the
state's Fisher information, and a small error e costs about e^T F e / 2 of KL. One backward pass over a few
rows estimates F. It goes a layer at a time, and what it keeps for each layer waits on disk.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load, save

from trimtab.corpus.rows import Row, first_rows
from trimtab.parity.predictor import BLOCK
from trimtab.stream.batches import predicting_tokens
from trimtab.stream.model import Stream
from trimtab.surgery.objective import token_weights
from trimtab.terminal import progress

SCORED_TOKENS = 1024
FLOOR = 0.05  # of the mean eigenvalue: a direction that these few rows did not show still matters


class Sensitivity:
    def __init__(self, stream: Stream, rows: Sequence[Row], scratch: Path) -> None:
        self._scratch, self._device = scratch, stream.device
        rows = first_rows(rows, SCORED_TOKENS, scored_only=True)
        depth = len(stream.checkpoint.layers)
        states, forward = stream.embed(rows)
        for index in progress(range(depth), "Measuring sensitivity, forward"):
            self._save(f"states-{index}", states)
            states = forward.run(stream.load_layer(index), index, states)
        gradient = _head_gradient(stream, states, rows)
        weights = token_weights(rows, stream.device).sqrt()[:, None]
        for index in progress(range(depth)[::-1], "Measuring sensitivity, backward"):
            relative = gradient.float() * states.float().norm(dim=-1, keepdim=True) * weights
            self._save(f"metric-{index}", _square_root(relative))
            states = self._load(f"states-{index}")
            gradient = forward.backward(stream.load_layer(index), index, states, gradient)

    def metric(self, index: int) -> torch.Tensor:
        """M, [hidden, hidden], with M M^T proportional to the Fisher information of the layer's output."""
        return self._load(f"metric-{index}")

    def _save(self, name: str, tensor: torch.Tensor) -> None:
        (self._scratch / name).write_bytes(save({name: tensor.contiguous()}))

    def _load(self, name: str) -> torch.Tensor:
        return load((self._scratch / name).read_bytes())[name].to(self._device)


def _head_gradient(stream: Stream, states: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """The gradient at the last states. Noise with the softmax's covariance stands in for a sampled token."""
    head, generator = stream.load_head(), torch.Generator().manual_seed(0)
    gradient = torch.zeros_like(states)
    for tokens in predicting_tokens(rows, states.device).split(BLOCK):
        block = states[tokens].requires_grad_()
        with torch.enable_grad():
            logits = head(block)
        p = logits.detach().softmax(-1)
        noise = p.sqrt() * torch.randn(p.shape, generator=generator).to(p.device)
        gradient[tokens] = torch.autograd.grad(logits, block, noise - p * noise.sum(-1, keepdim=True))[0]
    return gradient


def _square_root(gradients: torch.Tensor) -> torch.Tensor:
    # A state that every later token attends to has a gradient that would drown the rest.
    sizes = gradients.norm(dim=-1, keepdim=True)
    ceiling = sizes[sizes > 0].quantile(0.98) if sizes.any() else 1.0
    gradients = gradients * (ceiling / (sizes + 1e-30)).clamp(max=1)
    values, directions = torch.linalg.eigh(gradients.T @ gradients)
    return directions * (values.clamp(min=0) / (values.mean() + 1e-30) + FLOOR).sqrt()
