"""Estimates the memory that training takes, and trades time for it."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint as recomputed

from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.skeleton import layers_of
from trimtab.layerwise.devices import free_bytes
from trimtab.training.examples import MICRO_BATCH_TOKENS

TRAINED_BYTES = 24  # for each trained number: itself, its gradient, AdamW's two moments, and two saved copies
LOGIT_BYTES = 14
HIDDEN_COPIES, NEURON_COPIES = 24, 6  # of each token's state and activations, that a layer keeps for the way back


class Memory(NamedTuple):
    least: int  # with one layer's activations at a time
    most: int
    free: int

    def describe(self) -> str:
        return f"an estimated {self.least / 1e9:.1f} GB, and {self.free / 1e9:.1f} GB is free"


def estimate(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, trained: int, longest: int, weight_bytes: int = 0
) -> Memory:
    """`trained` counts the numbers that are trained, and `longest` the tokens of the longest row.

    A weight is held in `weight_bytes`, or else in `dtype`.
    """
    config, tokens, layers = checkpoint.config, max(MICRO_BATCH_TOKENS, longest), range(len(checkpoint.layers))
    neurons = max(checkpoint.meta_layer(index).width for index in layers) * (checkpoint.active_experts or 1)
    states = (HIDDEN_COPIES + 3 * (checkpoint.active_experts or 1)) * config.hidden_size + NEURON_COPIES * neurons
    attention = 8 * config.num_attention_heads * longest * (device.type == "cpu")
    copies = 3 * dtype.itemsize * max(sum(one.numel() for one in layer.parameters()) for layer in checkpoint.layers)
    layer = tokens * (dtype.itemsize * states + attention) + copies
    fixed = checkpoint.parameters * (weight_bytes or dtype.itemsize) + trained * TRAINED_BYTES
    fixed += tokens * (config.vocab_size * LOGIT_BYTES + 4 * config.hidden_size * len(layers))
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1
    return Memory(fixed + layer, fixed + layer * len(layers), free_bytes(device) // sharing)


def recompute_layers(model: Any) -> None:
    """Keep only each layer's input, and run the layer again on the way back: a third more time (Chen et al., 2016)."""
    for layer in layers_of(model):
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    return recomputed(partial(forward, **named), *arguments, use_reentrant=False)
