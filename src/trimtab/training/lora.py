"""Adds LoRA (Hu et al., 2021, arXiv:2106.09685) to transformers' model, through peft."""

from collections.abc import Sequence
from typing import Any

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trimtab.formats.safetensors.layer import FUSED
from trimtab.formats.safetensors.skeleton import layers_of, path_of

ROUTERS = {"gate", "router"}


def add_lora(model: Any, rank: int, expert_rank: int = 0, trainable_tokens: Sequence[int] = ()) -> Any:
    """Adapt the layers' linear maps but the routers, in place, and return peft's model, which saves or merges.

    Each routed expert gets `expert_rank`, if any. The rows of `trainable_tokens`, in the embedding and any head, are
    trained at full rank.
    """
    linear, experts = _targets(model, bool(expert_rank))
    tables = [path_of(model, table) for table in _own_tables(model)]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(linear),
        target_parameters=list(experts) or None,
        rank_pattern=dict.fromkeys(experts, expert_rank),
        alpha_pattern=dict.fromkeys(experts, 2 * expert_rank),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        trainable_token_indices={table: list(trainable_tokens) for table in tables} if trainable_tokens else None,
    )
    adapted = peft.get_peft_model(model, config)
    for name in linear:  # peft would copy each input to float32, and autocast copy it back
        model.get_submodule(name).cast_input_dtype_enabled = False
    return adapted


def count_lora(skeleton: Any, rank: int, expert_rank: int) -> int:
    """Return how many numbers `add_lora` would train."""
    linear, experts = _targets(skeleton, bool(expert_rank))
    routed = sum(len(stack) * sum(stack.shape[1:]) for stack in experts.values())
    return rank * sum(sum(module.weight.shape) for module in linear.values()) + expert_rank * routed


def merged_parameters(model: Any) -> dict[str, torch.Tensor]:
    """Return the parameters that a LoRA changed, of the model that it has been merged into."""
    linear, experts = _targets(model, with_experts=True)
    return {f"{name}.weight": module.weight.data for name, module in linear.items()} | {
        n: e.data for n, e in experts.items()
    }


def merged_rows(model: Any, tokens: Sequence[int]) -> dict[str, torch.Tensor]:
    """Return some tokens' rows in the embedding and the head of a merged model, by the parameters' names."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return {f"{path_of(model, table)}.weight": table.weight.data[list(tokens)] for table in tables}


def _own_tables(model: Any) -> list[nn.Module]:
    """Return the embedding, and the head if there is one that is not tied to it."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    return [embedding] if head is None or head.weight is embedding.weight else [embedding, head]


def _targets(model: Any, with_experts: bool) -> tuple[dict[str, Any], dict[str, nn.Parameter]]:
    """Return the linear layers and the stacks of experts' matrices, by path."""
    layers = layers_of(model)
    prefix = path_of(model, layers)
    linear = {
        name: module
        for name, module in layers.named_modules(prefix=prefix)
        if type(module) in (nn.Linear, Conv1D) and ROUTERS.isdisjoint(name.split("."))
        if not name.endswith("mixer.out_proj")  # Mamba fuses it
    }
    stacks = layers.named_parameters(prefix) if with_experts else ()
    return linear, {name: module for name, module in stacks if FUSED.search(name) and module.ndim == 3}
