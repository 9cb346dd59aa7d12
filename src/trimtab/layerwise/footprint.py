"""Estimates from a model's config what running and compressing one of its layers holds in memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise import batches
from trimtab.layerwise.devices import total_bytes

FLOAT_BYTES = 4
HALF_BYTES = 2
MATRIX_COPIES = 5  # of an MLP and of attention, that are alive at once while they are repaired or quantized
HESSIAN_COPIES = 5
BYTES_PER_ACTIVATION = 40  # in a backward pass, with its gradient and what the meters make of both
GPU_CHUNK_SHARE = 1 / 4  # of its memory
MOST_GPU_CHUNK_TOKENS = 32_768


@dataclass(frozen=True)
class Footprint:
    """Each count is that of the layer where it is largest."""

    hidden: int
    width: int  # of a dense MLP or of one expert
    parameters: int
    resident_parameters: int  # those of all but the routed experts, and of one expert
    active_neurons: int  # for each token
    active_parameters: int  # for each token, in all layers together
    cached_numbers: int  # at most, of a token's keys and values in all layers together

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        layers = [checkpoint.meta_layer(index) for index in range(len(checkpoint.layers))]
        active = checkpoint.active_experts

        def parameters(weights: list[Weight]) -> int:
            return sum(math.prod(weight.shape) for weight in weights)

        def with_experts(count: int | None) -> list[int]:
            return [parameters(replace(layer, experts=layer.experts[:count]).all_weights) for layer in layers]

        return cls(
            hidden=checkpoint.config.hidden_size,
            width=max(layer.width for layer in layers),
            parameters=max(with_experts(None)),
            resident_parameters=max(with_experts(1)),
            active_neurons=max(layer.width * (active if layer.experts else 1) for layer in layers),
            active_parameters=sum(with_experts(active)),
            cached_numbers=sum(map(_reader_outputs, layers)),
        )

    @property
    def bytes_per_token(self) -> int:
        return BYTES_PER_ACTIVATION * (self.active_neurons + 2 * self.hidden)

    @property
    def generating_bytes_per_token(self) -> int:
        """Count its keys and values, and its activations while a prompt is read."""
        return HALF_BYTES * (self.cached_numbers + 4 * self.active_neurons + 16 * self.hidden)

    def working_bytes(self, tokens: int = batches.CHUNK_TOKENS) -> int:
        """Estimate the most memory that a layer takes, with chunks of so many tokens, besides what can spill."""
        hessian = max(self.width, self.hidden) ** 2
        compressing = FLOAT_BYTES * (MATRIX_COPIES * self.resident_parameters + HESSIAN_COPIES * hessian)
        return max(compressing, tokens * self.bytes_per_token)


def chunk_tokens(checkpoint: Checkpoint, device: torch.device) -> int:
    """Return the tokens of a chunk. A GPU takes larger ones, since each costs as many launches."""
    if device.type == "cpu":
        return batches.CHUNK_TOKENS
    fitting = int(total_bytes(device) * GPU_CHUNK_SHARE / Footprint.of(checkpoint).bytes_per_token)
    return max(batches.CHUNK_TOKENS, min(fitting, MOST_GPU_CHUNK_TOKENS))


def _reader_outputs(layer: Layer) -> int:
    return sum(layer.weights[f"{path}.weight"].shape[0] for path in layer.readers if not path.endswith(".q_proj"))
