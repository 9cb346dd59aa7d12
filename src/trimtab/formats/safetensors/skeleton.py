"""Transformers' model that a config describes, with no memory behind its tensors, and its names for tensors on disk."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from trimtab.formats.safetensors.transfers import upload

LEFT_OUT = {"quantization_config", "output_router_logits", "output_attentions", "output_hidden_states", "return_dict"}
EMPTY_TOWER = {"depth": 0, "hidden_size": 4, "num_heads": 1, "out_hidden_size": 4, "num_position_embeddings": 1}


def parse_config(config: Mapping[str, Any]) -> Any:
    return AutoConfig.for_model(**_plain(PreTrainedConfig._decode_special_floats(dict(config))))


def build_skeleton(config: Mapping[str, Any]) -> Any:
    """Build the model on the meta device, in bfloat16, so that a tensor that comes out float32 has to stay so."""
    hf_model = parse_config(config)
    with torch.device("meta"):
        model = auto_class(hf_model).from_config(hf_model, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def auto_class(config: Any) -> Any:
    """Return the class that loads a model. Some that also see images have no class for text alone."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


def standing_alone(text_config: dict[str, Any], deepstack_layers: int) -> dict[str, Any]:
    """Return a config that transformers can build. Qwen3-VL's language model needs a tower, so it gets an empty one."""
    model_type = text_config["model_type"]
    if not model_type.startswith("qwen3_vl"):
        return text_config
    return {
        "model_type": model_type.removesuffix("_text"),
        "text_config": text_config,
        "vision_config": EMPTY_TOWER | {"deepstack_visual_indexes": list(range(deepstack_layers))},
        "tie_word_embeddings": text_config.get("tie_word_embeddings", False),
    }


def has_empty_tower(skeleton: Any) -> bool:
    return getattr(getattr(skeleton.config, "vision_config", None), "depth", None) == 0


def deepstack_layers(skeleton: Any) -> int:
    """Return how many of the first layers' outputs the vision tower adds to."""
    return len(getattr(getattr(skeleton.config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def compute_buffers(root: nn.Module, model: Any, device: torch.device) -> None:
    """Give a skeleton the tensors that are computed and never stored, such as rotary frequencies."""
    for module in root.modules():
        names = module._non_persistent_buffers_set
        for name in names:
            empty = torch.empty_like(module.get_buffer(name), device="cpu")
            setattr(module, name, empty.float() if empty.is_floating_point() else empty)
        if names:
            model._init_weights(module)
        for name in names:
            setattr(module, name, upload(module.get_buffer(name), device))


def decoder_of(model: Any) -> Any:
    """Return the module that holds the embedding, the layers and the final norm."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder)  # Llama 4 gives its whole language model


def layers_of(skeleton: Any) -> nn.ModuleList:
    return next(child for child in decoder_of(skeleton).children() if isinstance(child, nn.ModuleList))


def global_rope(config: Any) -> dict[str, Any]:
    """Return RoPE's parameters in the layers that attend to all tokens, as they are or compressed."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention") or rope.get("compress") or rope


def path_of(skeleton: nn.Module, module: nn.Module) -> str:
    return next(path for path, other in skeleton.named_modules() if other is module)


class TransformersNames:
    """Renames tensors by the rules that transformers loads them with."""

    def __init__(self, skeleton: Any) -> None:
        self._rules = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
        self._known = set(skeleton.state_dict())
        self._base = f"{skeleton.base_model_prefix}."
        self._is_inner = skeleton.base_model is skeleton  # Llama 4's is loaded from inside the model that sees images

    def __call__(self, stored: str) -> str:
        if stored in self._known:
            return stored
        name = stored
        for rule in self._rules:
            name = rule.rename_source_key(name)[0]
        if self._is_inner:
            return name.removeprefix(self._base)
        # A model saved without its head, as GPT-2 was, lacks the leading "transformer." or "model.".
        return name if name in self._known or name.startswith(self._base) else self._base + name


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: copy.deepcopy(value) for key, value in config.items() if key not in LEFT_OUT}
    if "attn_temperature_tuning" in plain:  # the first Llama 4 configs have a number, which transformers now refuses
        plain["attn_temperature_tuning"] = bool(plain["attn_temperature_tuning"])
    return plain | {key: _plain(value) for key, value in plain.items() if key == "text_config" and value}
