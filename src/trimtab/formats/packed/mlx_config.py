"""The config that mlx-lm reads. It has defaults of its own and knows older keys, so everything is spelled out."""

import json
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.limits import head_size
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import global_rope
from trimtab.models.mlx_families import MlxFamily

OLDER_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "rope_scaling", "rope_local_base_freq")
GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}  # Gemma 4's
OF_TRANSFORMERS = ("_name_or_path", "auto_map", "architectures")


def check_settings(checkpoint: Checkpoint, family: MlxFamily) -> None:
    """Refuse a model that mlx-lm would run as another."""
    config = checkpoint.config
    ignored = [key for key, assumed in family.assumes if (getattr(config, key, assumed) or None) != (assumed or None)]
    if not family.windows and (getattr(config, "sliding_window", None) or checkpoint.context) < checkpoint.context:
        ignored.append("sliding_window")
    if not family.scales_rope and global_rope(config).get("rope_type", "default") != "default":
        ignored.append("rope_scaling")
    if family.full_width and head_size(config) * config.num_attention_heads != config.hidden_size:
        ignored.append("head_dim")
    if ignored:
        raise InputError(
            f"{checkpoint.source.name} has a setting of {ignored[0]} that mlx-lm would ignore in such a model; "
            "use --to checkpoint, or --to gguf."
        )


def mlx_config(checkpoint: Checkpoint, family: MlxFamily, tied: bool) -> dict[str, Any]:
    config = checkpoint.config
    whole = checkpoint.source.config
    text = (whole.get("text_config") or whole) | json.loads(config.to_json_string(use_diff=False))
    text = {key: value for key, value in text.items() if key not in OF_TRANSFORMERS}
    text |= {alias: text[key] for alias, key in config.attribute_map.items() if key in text}
    text |= _layer_keys(text, family)
    if family.older_rope_keys:
        text |= _rope_keys(config)
    text |= {key: value for key, value in family.defaults if text.get(key) is None}
    text["tie_word_embeddings"] = tied
    outer = {"model_type": family.model_type or config.model_type}
    outer["eos_token_id"] = whole.get("eos_token_id") or text.get("eos_token_id")
    return outer | {"text_config": text} if family.wrapper else text | outer


def transformers_config(config: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Undo `mlx_config`."""
    left_out = (*OLDER_ROPE_KEYS, "quantization", "quantization_config")
    text = {key: value for key, value in config.get("text_config", config).items() if key not in left_out}
    return text | {"model_type": model_type}


def _rope_keys(config: Any) -> dict[str, Any]:
    rope = dict(global_rope(config))
    keys: dict[str, Any] = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    is_scaled = rope.get("rope_type", "default") != "default"
    keys["rope_scaling"] = rope | {"type": rope["rope_type"]} if is_scaled else None
    local = (getattr(config, "rope_parameters", None) or {}).get("sliding_attention")
    if local:
        keys["rope_local_base_freq"] = local["rope_theta"]
    return keys


def _layer_keys(text: dict[str, Any], family: MlxFamily) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    kinds = text.get("layer_types")
    if kinds:
        keys["layer_types"] = [dict(family.kinds).get(kind, kind) for kind in kinds]
    if kinds and family.period_key:
        keys[family.period_key] = [*kinds, "full_attention"].index("full_attention") + 1
    for own in (text.get("per_layer_config") or {}).values():
        keys |= {older: own.get(key, text[key]) for key, older in GLOBAL_KEYS.items()}
    if text.get("shared_intermediate_size") and not text.get("num_local_experts"):  # a dense Granite 4's width
        keys["intermediate_size"] = text["shared_intermediate_size"]
    if "block_multiple_of" in text:  # LFM2's
        keys["block_dim"] = text["hidden_size"]
    return keys
