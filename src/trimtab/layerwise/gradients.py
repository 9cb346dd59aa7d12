"""Starts the backward pass that measures the Fisher information of a model's predictions.

With g the gradient of a sampled token's log-probability with respect to a state, the sum of g g^T is that state's
Fisher information F, and a small error e there costs about e^T F e / 2 of KL.
"""

from collections.abc import Callable

import torch

from trimtab.evaluate.predictor import BLOCK
from trimtab.layerwise.batches import Chunk
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.model import Pass


def head_gradient(
    forward: Pass, states: ChunkedTensor, tap: Callable[[torch.Tensor, torch.Tensor], object] | None = None
) -> ChunkedTensor:
    """Return the gradient at the last states. Noise with the softmax's covariance stands in for a sampled token.

    `tap` is shown each block of scored states, [tokens, hidden], and their probabilities, [tokens, vocabulary].
    """
    layerwise = forward.layerwise
    head = layerwise.load_head(layerwise.dtype)
    generator = torch.Generator(layerwise.device).manual_seed(0)

    def random_signs(*shape: int) -> torch.Tensor:
        return torch.randint(2, shape, generator=generator, device=layerwise.device).float().mul_(2).sub_(1)

    # Flipping whole columns makes these as good as new for each block, at far less cost than drawing them.
    signs = random_signs(BLOCK, layerwise.checkpoint.config.vocab_size)

    def gradient_of(states: torch.Tensor, chunk: Chunk) -> torch.Tensor:
        gradient = torch.zeros_like(states)
        for tokens in filter(len, chunk.predicting.split(BLOCK)):
            block = states[tokens].requires_grad_()
            with torch.enable_grad():
                logits = head(block)
            probabilities = logits.detach().softmax(-1)
            noise = probabilities.sqrt().mul_(signs.mul_(random_signs(signs.shape[1]))[: len(tokens)])
            noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1)
            [found] = torch.autograd.grad(logits, block, noise)
            gradient.index_add_(0, tokens, found)  # several rows may predict from one token of a prefix
            if tap:
                tap(block.detach(), probabilities)
        return gradient

    return states.map(gradient_of, forward.chunks)
