"""Estimates the memory that training takes, and trades time for it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch.utils.checkpoint import checkpoint as recomputed

from trimtab.data.rows import Row
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import layers_of
from trimtab.layerwise import ranks
from trimtab.layerwise.devices import free_bytes
from trimtab.training.examples import MICRO_BATCH_TOKENS
from trimtab.training.loop import LONGEST_EAGER

TRAINED_BYTES = 24  # for each trained number: itself, its gradient, AdamW's two moments, and two saved copies
LOGIT_BYTES = 14
TABLE_COPIES = 4  # of a streamed model's embedding or head: as it is held, as it is scaled, and their gradients
# The copies of each token's state and activations that a layer keeps for the backward pass.
HIDDEN_COPIES = 24
NEURON_COPIES = 6


class Lengths(NamedTuple):
    """The most that any one row has."""

    tokens: int = 0
    scored: int = 0

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Self:
        longest = cls()
        for row in rows:
            longest = cls(max(longest.tokens, len(row.ids)), max(longest.scored, sum(row.scored)))
        return longest


class Memory(NamedTuple):
    least: int  # with one layer's activations at a time
    most: int
    free: int

    @property
    def keeps_activations(self) -> bool:
        """Whether there is room to keep all layers' activations, and so to compute none again."""
        return self.most <= self.free

    def describe(self) -> str:
        return f"an estimated {self.least / 1e9:.1f} GB, and {self.free / 1e9:.1f} GB is free"


def estimate(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    trained: int,
    longest: Lengths,
    streamed_bytes: int | None = None,
) -> Memory:
    """`trained` counts the numbers that are trained. Of weights that are streamed, `streamed_bytes` stay."""
    config = checkpoint.config
    layers = range(len(checkpoint.layers))
    tokens = max(MICRO_BATCH_TOKENS, longest.tokens)
    keys = min(longest.tokens, LONGEST_EAGER) if checkpoint.skeleton._supports_sdpa else longest.tokens
    neurons = max(checkpoint.meta_layer(index).width for index in layers) * (checkpoint.active_experts or 1)
    states = (HIDDEN_COPIES + 3 * (checkpoint.active_experts or 1)) * config.hidden_size + NEURON_COPIES * neurons
    attention = 8 * config.num_attention_heads * keys * (device.type == "cpu")
    copies = (
        3
        * dtype.itemsize
        * max(sum(parameter.numel() for parameter in layer.parameters()) for layer in checkpoint.layers)
    )
    layer = tokens * (dtype.itemsize * states + attention) + copies
    fixed = trained * TRAINED_BYTES
    if streamed_bytes is None:
        fixed += checkpoint.parameters * dtype.itemsize
    else:
        fixed += streamed_bytes + TABLE_COPIES * config.vocab_size * config.hidden_size * dtype.itemsize
    fixed += max(MICRO_BATCH_TOKENS, longest.scored) * config.vocab_size * LOGIT_BYTES
    fixed += tokens * 4 * config.hidden_size * len(layers)
    sharing = ranks.on_this_machine() if device.type == "cpu" else 1
    return Memory(fixed + layer, fixed + layer * len(layers), free_bytes(device) // sharing)


def recompute_layers(model: Any) -> None:
    """Keep only each layer's input, and run the layer again on the way back: a third more time (Chen et al., 2016)."""
    for layer in layers_of(model):
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    return recomputed(partial(forward, **named), *arguments, use_reentrant=False)
