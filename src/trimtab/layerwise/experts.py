"""Runs a layer's MLP or routed experts. The rest of the forward pass is transformers'."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.grouped import run_grouped, takes_grouped_products
from trimtab.layerwise.layer import DecodedExperts, DecodedMlp, LoadedLayer
from trimtab.layerwise.products import matmul
from trimtab.layerwise.routing import EVERY, ExpertTokens, Places, Routing, SortedTokens


class AttentionOutput(NamedTuple):
    """What a layer has computed by the time its MLP is called."""

    rest: ChunkedTensor  # the states after the layer, had its MLP or routed experts given nothing
    inputs: ChunkedTensor  # of the MLP
    routing: Routing


class Activations(NamedTuple):
    """What one expert computed for some tokens. A dense MLP is expert 0."""

    number: int
    expert: DecodedMlp
    inputs: torch.Tensor  # [tokens, hidden]
    projected: torch.Tensor  # [tokens, gate and up rows]
    neurons: torch.Tensor  # [tokens, width]
    outputs: torch.Tensor  # [tokens, hidden], before the router's gate


class TileActivations(NamedTuple):
    """The same for the experts of a tile, each tensor being [experts, tokens, ...]."""

    places: Places  # of the experts, in the layer
    experts: DecodedExperts
    gates: torch.Tensor
    inputs: torch.Tensor
    projected: torch.Tensor
    neurons: torch.Tensor
    outputs: torch.Tensor


ForwardTap = Callable[[Activations, ExpertTokens], None]
GradientTap = Callable[[TileActivations], None]  # it registers hooks on the activations


def run_mlps(layer: LoadedLayer, attention: AttentionOutput, tap: ForwardTap | None = None) -> ChunkedTensor:
    """Return the sum of gate x output over each token's experts."""
    if not tap and takes_grouped_products(layer):
        return run_grouped(layer, attention.inputs, attention.routing)
    total = attention.inputs.map(torch.zeros_like)
    for number, mlp in enumerate(layer.layer.mlps):
        expert = layer.decoded(mlp)
        for routed in attention.routing.tokens_of(number):
            if not len(routed.tokens):
                continue
            inputs = attention.inputs.rows(routed.chunk, routed.tokens)
            projected = expert.project(inputs)
            neurons = expert.activate(projected)
            outputs = expert.write(neurons)
            if tap:
                tap(Activations(number, expert, inputs, projected, neurons, outputs), routed)
            total.add_rows(routed.chunk, routed.tokens, outputs.mul_(routed.gates))
    return total


def run_mlps_on(
    layer: LoadedLayer, taps: Sequence[GradientTap], inputs: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor
) -> torch.Tensor:
    """Do as `run_mlps` for one batch, differentiably."""
    if not layer.layer.experts:
        return _differentiable(layer, [0], EVERY, inputs[None], gates[None], taps)[0].to(inputs.dtype)
    total = torch.zeros_like(inputs)
    for tile in SortedTokens(0, experts, gates).tiles(range(len(layer.layer.experts))):
        tokens = tile.tokens.flatten()
        own_inputs = inputs.index_select(0, tokens).unflatten(0, tile.tokens.shape)
        outputs = _differentiable(layer, tile.numbers, tile.places, own_inputs, tile.gates, taps)
        total.index_add_(0, tokens, (outputs * tile.gates).flatten(0, 1).to(total.dtype))
    return total


def _differentiable(
    layer: LoadedLayer,
    numbers: list[int],
    places: Places,
    inputs: torch.Tensor,
    gates: torch.Tensor,
    taps: Sequence[GradientTap],
) -> torch.Tensor:
    experts = layer.stacked(numbers)
    projected = _FrozenLinear.apply(inputs.to(layer.dtype), experts.project, lambda: layer.stacked(numbers).up)
    neurons = experts.activate(projected)
    outputs = _FrozenLinear.apply(neurons, experts.write, lambda: layer.stacked(numbers).down)
    for tap in taps:
        tap(TileActivations(places, experts, gates, inputs, projected, neurons, outputs))
    return outputs


class _FrozenLinear(torch.autograd.Function):
    """A linear map whose matrix is decoded again for the backward pass, so that the graph holds no expert."""

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        linear: Callable[[torch.Tensor], torch.Tensor],
        decode_matrix: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        context.decode_matrix = decode_matrix
        return linear(inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return matmul(gradient, context.decode_matrix()), None, None
