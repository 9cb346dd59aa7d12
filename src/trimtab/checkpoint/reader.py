"""A checkpoint, read a layer at a time. Opening one needs only its config; the weights are fetched when first used."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from trimtab.checkpoint.families import family_of
from trimtab.checkpoint.layout import Tensors, from_disk
from trimtab.errors import InputError, reason
from trimtab.hub.source import Source

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
EXTRA_OUTPUTS = {"output_router_logits", "output_attentions", "output_hidden_states", "return_dict"}


def build_skeleton(config: Mapping[str, Any]) -> Any:
    """The stock model that a config describes, with no memory behind its tensors."""
    config = {key: copy.deepcopy(value) for key, value in config.items() if key not in EXTRA_OUTPUTS}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    return model.eval().requires_grad_(False)


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.family = family_of(source)
        try:
            self.skeleton = build_skeleton(source.config)
        except Exception as error:  # transformers refuses a bad config in many ways
            raise InputError(f"transformers refuses {source.name}'s config ({reason(error)}); restore it.") from None
        self.config = self.skeleton.config
        self.layers: nn.ModuleList = self.skeleton.get_submodule(self.family.layers)
        self.parameters: int = self.skeleton.num_parameters()

    @cached_property
    def dtype(self) -> torch.dtype:
        """The weights' type. Whatever uses weights asks for this first, so their shapes are checked here."""
        self._check_shapes()
        stored = self.source.headers[self.layer_names(0)[f"{self.family.attention_in[0]}.weight"]].dtype
        if stored not in DTYPES:
            raise InputError(f"{self.source.name} is stored as {stored}; use a release in {', '.join(DTYPES)}.")
        return DTYPES[stored]

    @cached_property
    def layer_prefix(self) -> str:
        return self.family.layers.removeprefix(self._absent_prefix)

    @cached_property
    def _absent_prefix(self) -> str:
        """A model saved without its head, as GPT-2 was, lacks the leading "transformer." or "model."."""
        base = f"{self.skeleton.base_model_prefix}."
        return "" if any(name.startswith(base) for name in self.source.headers) else base

    def has_experts(self, index: int) -> bool:
        return hasattr(self.layers[index].get_submodule(self.family.mlp), "experts")

    def read(self, name: str) -> torch.Tensor:
        # The copy lets the file's mapping close, so that pages once read do not stay in resident memory.
        with safe_open(self.source.headers[name].file, "pt") as file:
            return file.get_tensor(name).clone()

    def layer_names(self, index: int) -> dict[str, str]:
        """A layer's tensors on disk: each name inside the layer, to the full name."""
        prefix = f"{self.layer_prefix}.{index}."
        return {name.removeprefix(prefix): name for name in self.source.headers if name.startswith(prefix)}

    def read_layer(self, index: int) -> Tensors:
        return from_disk({inner: self.read(name) for inner, name in self.layer_names(index).items()}, self.family)

    def outer_names(self) -> list[str]:
        """The tensors on disk that belong to no layer."""
        return [name for name in self.source.headers if not name.startswith(f"{self.layer_prefix}.")]

    def stored_name(self, parameter: str) -> str:
        """The name on disk of a parameter outside the layers. A tied one may be stored under its twin's name."""
        wanted = self.skeleton.get_parameter(parameter)
        twins = [name for name, other in self.skeleton.named_parameters(remove_duplicate=False) if other is wanted]
        names = [name.removeprefix(self._absent_prefix) for name in (parameter, *twins)]
        return next((name for name in names if name in self.source.headers), names[0])

    def _check_shapes(self) -> None:
        """Refuse a checkpoint whose tensors are not those that its config implies."""
        stored = {name: torch.empty(header.shape, device="meta") for name, header in self.source.headers.items()}
        found: dict[str, torch.Tensor] = {}
        for index in range(len(self.layers)):
            try:
                layer = from_disk({inner: stored[name] for inner, name in self.layer_names(index).items()}, self.family)
            except RuntimeError:
                raise InputError(f"{self.source.name}: layer {index}'s experts differ in shape; restore it.") from None
            found |= {f"{self.family.layers}.{index}.{name}": tensor for name, tensor in layer.items()}
        for name, wanted in self.skeleton.named_parameters():
            tensor = found.get(name) if name.startswith(self.family.layers) else stored.get(self.stored_name(name))
            if tensor is None or tensor.shape != wanted.shape:
                actual = "missing" if tensor is None else list(tensor.shape)
                raise InputError(
                    f"{self.source.name}: {name} is {actual}, but config.json implies {list(wanted.shape)}; "
                    "restore the model or download it again."
                )
        if self.layer_names(len(self.layers)):
            raise InputError(f"{self.source.name} holds more layers than its config.json says; restore the config.")
