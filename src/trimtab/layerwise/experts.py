"""Runs a layer's MLP or routed experts, one expert at a time. The rest of the forward pass is transformers'."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.grouped import run_grouped, takes_grouped_products
from trimtab.layerwise.layer import DecodedMlp, ExpertTokens, LoadedLayer, Routing, SortedTokens
from trimtab.layerwise.products import matmul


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


ForwardTap = Callable[[Activations, ExpertTokens], None]
GradientTap = Callable[[Activations], None]  # it registers hooks on the activations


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
        return _differentiable(layer, 0, inputs, taps).to(inputs.dtype)
    total = torch.zeros_like(inputs)
    by_expert = SortedTokens(experts, gates)
    for number in dict.fromkeys(by_expert.experts):
        tokens, _, own_gates = by_expert.of(number)
        outputs = _differentiable(layer, number, inputs.index_select(0, tokens), taps)
        total.index_add_(0, tokens, (outputs * own_gates).to(total.dtype))
    return total


def _differentiable(layer: LoadedLayer, number: int, inputs: torch.Tensor, taps: Sequence[GradientTap]) -> torch.Tensor:
    mlp = layer.layer.mlps[number]
    expert = layer.decoded(mlp)
    projected = _FrozenLinear.apply(inputs.to(layer.dtype), expert.project, lambda: layer.decoded(mlp).up)
    neurons = expert.activate(projected)
    outputs = _FrozenLinear.apply(neurons, expert.write, lambda: layer.decoded(mlp).down)
    for tap in taps:
        tap(Activations(number, expert, inputs, projected, neurons, outputs))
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
