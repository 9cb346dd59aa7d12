"""Maps a checkpoint's vision config and its image processor's settings to an mmproj's keys."""

import math
from collections.abc import Callable
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.safetensors.skeleton import parse_config
from trimtab.models.source import Source

UNUSED_IMAGE_SIZE = 224  # Gemma 4 takes any size, and llama.cpp wants the key all the same
Keys = dict[str, Any]  # without the leading "clip."


def projector_keys(source: Source) -> Keys:
    config = parse_config(source.config)
    own_keys = OWN_KEYS.get(config.model_type)
    if not own_keys:
        raise InputError(f"No mmproj is written for the type {config.model_type!r}; use llama.cpp's converter for it.")
    settings = _processor_settings(source)
    try:
        keys = {
            "has_vision_encoder": True,
            "vision.projection_dim": config.text_config.hidden_size,
            "vision.patch_size": config.vision_config.patch_size,
            "vision.image_mean": list(map(float, settings["image_mean"])),
            "vision.image_std": list(map(float, settings["image_std"])),
        }
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{source.name} has no preprocessor_config.json with image_mean and image_std.") from None
    return {f"clip.{key}": value for key, value in (keys | own_keys(config, settings)).items()}


def _processor_settings(source: Source) -> dict[str, Any]:
    processor = source.read_json("processor_config.json")
    return source.read_json("preprocessor_config.json") | processor | processor.get("image_processor", {})


def _tower(size: int, width: int, neurons: int, layers: int, heads: int, epsilon: float) -> Keys:
    return {
        "vision.image_size": size,
        "vision.embedding_length": width,
        "vision.feed_forward_length": neurons,
        "vision.block_count": layers,
        "vision.attention.head_count": heads,
        "vision.attention.layer_norm_epsilon": float(epsilon),
    }


def _usual_tower(vision: Any, size: int, epsilon: float) -> Keys:
    layers = vision.num_hidden_layers
    return _tower(size, vision.hidden_size, vision.intermediate_size, layers, vision.num_attention_heads, epsilon)


def _qwen3_vl(config: Any, settings: dict[str, Any]) -> Keys:
    vision = config.vision_config
    size = vision.patch_size * math.isqrt(vision.num_position_embeddings)
    epsilon = config.text_config.rms_norm_eps
    deepstack = getattr(vision, "deepstack_visual_indexes", None) or ()
    return _tower(size, vision.hidden_size, vision.intermediate_size, vision.depth, vision.num_heads, epsilon) | {
        "projector_type": "qwen3vl_merger",
        "use_gelu": True,
        "vision.spatial_merge_size": vision.spatial_merge_size,
        "vision.is_deepstack_layers": [index in deepstack for index in range(vision.depth)],
    }


def _gemma3(config: Any, settings: dict[str, Any]) -> Keys:
    vision = config.vision_config
    patches_per_side = vision.image_size // vision.patch_size
    return _usual_tower(vision, vision.image_size, vision.layer_norm_eps) | {
        "projector_type": "gemma3",
        "use_gelu": True,
        "vision.projector.scale_factor": patches_per_side // math.isqrt(config.mm_tokens_per_image),
    }


def _gemma4(config: Any, settings: dict[str, Any]) -> Keys:
    vision = config.vision_config
    tower = _usual_tower(vision, UNUSED_IMAGE_SIZE, vision.rms_norm_eps)
    return tower | {"vision.projector_type": "gemma4v", "use_gelu": True}


def _gemma4_unified(config: Any, settings: dict[str, Any]) -> Keys:
    vision = config.vision_config
    tower = _tower(UNUSED_IMAGE_SIZE, vision.mm_embed_dim, neurons=0, layers=0, heads=0, epsilon=vision.rms_norm_eps)
    return tower | {"vision.projector_type": "gemma4uv", "use_gelu": True}


def _pixtral(config: Any, settings: dict[str, Any]) -> Keys:
    vision = config.vision_config
    return _usual_tower(vision, vision.image_size, epsilon=1e-5) | {
        "projector_type": "pixtral",
        "use_silu" if vision.hidden_act == "silu" else "use_gelu": True,
        "vision.spatial_merge_size": config.spatial_merge_size,
    }


def _idefics3(config: Any, settings: dict[str, Any]) -> Keys:
    vision = config.vision_config
    return _usual_tower(vision, vision.image_size, vision.layer_norm_eps) | {
        "projector_type": "idefics3",
        "use_gelu": True,
        "vision.projector.scale_factor": config.scale_factor,
        "vision.preproc_image_size": settings.get("size", {}).get("longest_edge", vision.image_size),
    }


OWN_KEYS: dict[str, Callable[[Any, dict[str, Any]], Keys]] = {  # by `model_type`
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3_vl),
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "mistral3": _pixtral,
}
