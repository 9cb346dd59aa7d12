"""A layer ready to run: transformers' own module, with a stub where its MLP or its routed experts were.

The stub's outputs are computed one expert at a time, so that a layer's experts are never in memory together.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.mlp import Mlp
from trimtab.formats.safetensors.skeleton import compute_buffers, decoder_of
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.packed_attention import with_packed_attention
from trimtab.layerwise.products import linear, linear_each
from trimtab.layerwise.routing import EVERY, Places, Routing

Activation = Callable[[torch.Tensor], torch.Tensor]
MlpFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # inputs, experts and gates to outputs


@dataclass
class DecodedMlp:
    """One MLP, each of whose matrices is decoded when it is first used."""

    mlp: Mlp
    activate: Activation  # from what `project` gives to the neurons' values
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def up(self) -> torch.Tensor:  # [gate and up rows, hidden]
        first, *rest = (up.decode(self.dtype, self.device) for up in self.mlp.ups)
        return torch.cat([first, *rest]) if rest else first

    @cached_property
    def down(self) -> torch.Tensor:  # [hidden, width]
        return self.mlp.down.decode(self.dtype, self.device)

    @cached_property
    def down_bias(self) -> torch.Tensor | None:
        return self.mlp.down_bias.decode(self.dtype, self.device) if self.mlp.down_bias else None

    @cached_property
    def up_bias(self) -> torch.Tensor | None:
        biases = [bias.decode(self.dtype, self.device) for bias in self.mlp.up_biases]
        return torch.cat(biases) if biases else None

    def project(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs.to(self.dtype), self.up, self.up_bias)

    def values(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.activate(self.project(inputs))

    def write(self, values: torch.Tensor) -> torch.Tensor:
        return linear(values, self.down, self.down_bias)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.write(self.values(inputs))


@dataclass
class DecodedExperts:
    """Several MLPs, whose matrices are decoded into stacks. Tokens come in tiles, [experts, tokens, features]."""

    mlps: Sequence[Mlp]
    activation: Activation
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def up(self) -> torch.Tensor:  # [experts, gate and up rows, hidden]
        return self._stack([up for mlp in self.mlps for up in mlp.ups])

    @cached_property
    def down(self) -> torch.Tensor:  # [experts, hidden, width]
        return self._stack([mlp.down for mlp in self.mlps])

    @cached_property
    def up_bias(self) -> torch.Tensor | None:
        biases = [bias for mlp in self.mlps for bias in mlp.up_biases]
        return self._stack(biases) if biases else None

    @cached_property
    def down_bias(self) -> torch.Tensor | None:
        biases = [mlp.down_bias for mlp in self.mlps if mlp.down_bias]
        return self._stack(biases) if biases else None

    def project(self, inputs: torch.Tensor, places: Places = EVERY) -> torch.Tensor:
        bias = None if self.up_bias is None else self.up_bias[places]
        return linear_each(inputs.to(self.dtype), self.up[places], bias)

    def activate(self, projected: torch.Tensor) -> torch.Tensor:
        return self.activation(projected.flatten(0, 1)).unflatten(0, projected.shape[:2])

    def values(self, inputs: torch.Tensor, places: Places) -> torch.Tensor:
        return self.activate(self.project(inputs, places))

    def write(self, values: torch.Tensor, places: Places = EVERY) -> torch.Tensor:
        bias = None if self.down_bias is None else self.down_bias[places]
        return linear_each(values, self.down[places], bias)

    def _stack(self, weights: Sequence[Weight]) -> torch.Tensor:
        joined = torch.cat([weight.read(self.dtype, self.device) for weight in weights])
        return joined.to(self.dtype).unflatten(0, (len(self.mlps), -1))


class MlpStub(nn.Module):
    """Stands in for the MLP or the routed experts, and calls whatever function is put in it."""

    mlp: MlpFunction

    def forward(self, inputs: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        tokens = inputs.flatten(0, -2)
        ones = torch.ones(len(tokens), 1, device=inputs.device)
        experts, gates = routing or (torch.zeros_like(ones, dtype=torch.long), ones)
        return self.mlp(tokens, experts, gates.float()).view_as(inputs)


class InputGated(nn.Module):
    """Stands in for Llama 4's block, which would show every token to every expert, with a gate of 0 for all but one."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router = block.router
        self.experts = block.experts
        self.shared_expert = block.shared_expert

    def forward(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = states.flatten(0, -2)
        scores, logits = self.router(tokens)
        gates, experts = scores.max(1, keepdim=True)
        return self.shared_expert(tokens) + self.experts(tokens * gates, experts, torch.ones_like(gates)), logits


@dataclass(frozen=True)
class LoadedLayer:
    index: int  # the original's layer in whose place it stands
    layer: Layer
    module: nn.Module
    stub: MlpStub
    activate: Activation
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def load(
        cls,
        index: int,
        layer: Layer,
        skeleton: nn.Module,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        packs: bool,
    ) -> Self:
        """Load a layer's weights into a copy of `skeleton`, an empty layer. `model` is its family's empty model."""
        family = layer.family
        stub = MlpStub()
        site = skeleton.get_submodule(family.in_mlp("experts") if layer.experts else family.mlp)
        # The memo keeps the configs from being copied, and puts the stub in the MLP's place.
        memo = {id(part.config): part.config for part in skeleton.modules() if hasattr(part, "config")}
        if packs:
            memo = {key: with_packed_attention(config) for key, config in memo.items()}
        if layer.mlps:
            memo[id(site)] = stub
        module = copy.deepcopy(skeleton, memo)
        if layer.experts and family.gates_inputs:
            module.set_submodule(family.mlp, InputGated(module.get_submodule(family.mlp)))
        compute_buffers(module, decoder_of(model), device)
        # Rounding a selection bias, which is a buffer, would send tokens to other experts.
        exact = {*model._keep_in_fp32_modules_strict, *(name.rpartition(".")[2] for name, _ in module.named_buffers())}
        state = {}
        for name, empty in module.state_dict().items():
            wanted = torch.float32 if exact & set(name.split(".")) else dtype
            as_stored = replace(layer.weights[name], transposed=False)
            state[name] = as_stored.decode(wanted if empty.dtype == torch.bfloat16 else empty.dtype, device)
        module.load_state_dict(state, assign=True)
        return cls(index, layer, module.requires_grad_(False), stub, _activation(site, layer), dtype, device)

    def decoded(self, mlp: Mlp, dtype: torch.dtype | None = None) -> DecodedMlp:
        return DecodedMlp(mlp, self.activate, dtype or self.dtype, self.device)

    def stacked(self, numbers: Sequence[int]) -> DecodedExperts:
        mlps = self.layer.mlps
        return DecodedExperts([mlps[number] for number in numbers], self.activate, self.dtype, self.device)

    def with_mlps(self, mlps: list[Mlp]) -> Self:
        return replace(self, layer=self.layer.with_mlps(mlps))

    def route(self, inputs: ChunkedTensor) -> Routing:
        """Return where transformers' block sends the MLP's inputs. It is not for a router that reads anything else."""
        if not self.layer.experts:
            return Routing.dense(inputs)
        block = self.module.get_submodule(self.layer.family.mlp)
        found = []

        def record(tokens: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
            found.append((experts, gates))
            return tokens

        self.stub.mlp = record
        for chunk in inputs:
            # Transformers' block cannot take no tokens, so each chunk gets one more.
            block(nn.functional.pad(chunk.to(self.dtype), (0, 0, 0, 1))[None])
        experts, gates = (inputs.like(part[:-1] for part in parts) for parts in zip(*found, strict=True))
        return Routing(experts, gates)


def input_groups(linear: nn.Module) -> int:
    """Return the runs of a token's inputs, each of which has its own rows, as in DeepSeek V4's output projection."""
    return getattr(linear, "n_groups", 1)


def _activation(site: Any, layer: Layer) -> Activation:
    """Return the activation of transformers' MLP or experts at `site`."""
    if not layer.mlps:
        return nn.Identity()
    if layer.mlps[0].gated and hasattr(site, "_apply_gate"):
        return site._apply_gate
    name = "act_fn" if layer.experts else layer.family.activation
    function = site.get_submodule(name) if name else nn.functional.silu
    if not layer.mlps[0].gated:
        return function

    def gated(projected: torch.Tensor) -> torch.Tensor:
        gate, up = projected.chunk(2, -1)
        return function(gate) * up

    return gated
