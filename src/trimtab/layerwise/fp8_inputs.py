"""Rounds the inputs of a layer's FP8 matrices to FP8, with a scale for each token, as vLLM does when it runs them."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trimtab.layerwise.layer import LoadedLayer

FP8 = torch.float8_e4m3fn


def with_fp8_inputs(layer: LoadedLayer) -> LoadedLayer:
    for path, module in layer.module.named_modules():
        weight = layer.layer.weights.get(f"{path}.weight")
        if weight and weight.codes.dtype == FP8:
            module.register_forward_pre_hook(_round_first_argument)
    for mlp in layer.layer.mlps[:1]:
        if mlp.ups[0].codes.dtype == FP8:
            layer.stub.register_forward_pre_hook(_round_first_argument)
        if mlp.down.codes.dtype == FP8:
            return replace(layer, activate=lambda projected: _rounded(layer.activate(projected)))
    return layer


def _round_first_argument(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return _rounded(arguments[0]), *arguments[1:]


def _rounded(inputs: torch.Tensor) -> torch.Tensor:
    scales = inputs.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / torch.finfo(FP8).max
    return ((inputs / scales).to(FP8).float() * scales).to(inputs.dtype)
