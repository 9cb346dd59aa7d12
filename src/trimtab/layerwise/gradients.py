"""Starts the backward pass that measures the Fisher information of a model's predictions.

With g the gradient of a sampled token's log-probability with respect to a state, the sum of g g^T is that state's
Fisher information F, and a small error e there costs about e^T F e / 2 of KL.
"""

from collections.abc import Callable, Iterator

import torch

from trimtab.layerwise.batches import Chunk
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.model import Pass
from trimtab.system.progress import progress


def head_gradient(
    forward: Pass, states: ChunkedTensor, tap: Callable[[torch.Tensor, torch.Tensor], object] | None = None
) -> ChunkedTensor:
    """Return the gradient at the last states. Noise with the softmax's covariance stands in for a sampled token.

    `tap` is shown each block of scored states, [tokens, hidden], and their probabilities, [tokens, vocabulary].
    """
    layerwise = forward.layerwise
    head = layerwise.load_head(layerwise.dtype)
    signs = _RandomSigns(layerwise.head_tokens, layerwise.checkpoint.config.vocab_size, layerwise.device)

    def gradient_of(states: torch.Tensor, chunk: Chunk) -> torch.Tensor:
        gradient = torch.zeros_like(states)
        for tokens, own_signs in signs.deal(chunk.predicting):
            block = states[tokens].requires_grad_()
            with torch.enable_grad():
                logits = head(block)
            probabilities = logits.detach().softmax(-1)
            noise = probabilities.sqrt().mul_(own_signs)
            noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1)
            [found] = torch.autograd.grad(logits, block, noise)
            gradient.index_add_(0, tokens, found)  # several rows may predict from one token of a prefix
            if tap:
                tap(block.detach(), probabilities)
        return gradient

    return states.map(gradient_of, progress(forward.chunks, "Backward pass of the head"))


class _RandomSigns:
    """A row of signs for each token in turn, however the tokens are chunked."""

    def __init__(self, block: int, width: int, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self._device = device
        self._rows = self._draw(block, width)
        self._used = 0

    def deal(self, tokens: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the tokens in blocks, each with its signs, [tokens, width], which last until the next."""
        while len(tokens):
            if self._used == len(self._rows):  # flipping whole columns makes the rows as good as new, at far less cost
                self._rows *= self._draw(self._rows.shape[1])
                self._used = 0
            rows = self._rows[self._used : self._used + len(tokens)]
            self._used += len(rows)
            yield tokens[: len(rows)], rows
            tokens = tokens[len(rows) :]

    def _draw(self, *shape: int) -> torch.Tensor:
        return torch.randint(2, shape, generator=self._generator, device=self._device).float().mul_(2).sub_(1)
