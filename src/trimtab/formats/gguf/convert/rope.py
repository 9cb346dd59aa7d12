"""Maps a config's rotary embedding to llama.cpp's keys and tensors."""

import math
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trimtab.formats.gguf.convert.limits import refusal
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import global_rope
from trimtab.models.architectures import PARTIAL, Architecture

USUAL = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "mscale": None, "truncate": True, PARTIAL: 1}
USUAL_TYPES = ("default", "dynamic", "llama3", "linear", "yarn")  # "dynamic" changes nothing within the stated context
STILL = 1e30  # the divisor of a pair that does not turn


def rope_keys(checkpoint: Checkpoint, architecture: Architecture, head_size: int) -> dict[str, Any]:
    config = checkpoint.config
    rope = global_rope(checkpoint.config)
    if not rope or getattr(config, "position_embedding_type", "rope") != "rope":
        return {"rope.dimension_count": head_size, "rope.scaling.finetuned": False}  # Granite's switch for any rotation
    kind = rope.get("rope_type", "default")
    unusual = [key for key, usual in USUAL.items() if rope.get(key) not in (None, usual)]
    if kind == "yarn" and "attention_factor" in unusual:  # which Olmo 3 spells out
        usual_gain = 1 + 0.1 * math.log(rope["factor"])
        if math.isclose(rope["attention_factor"], usual_gain, rel_tol=1e-6):
            unusual.remove("attention_factor")
    for what in (*unusual, kind):
        if what not in (*USUAL_TYPES, *architecture.rope):
            raise refusal(checkpoint, f"rotary scaling with {what}")
    rotated = head_size if kind == "proportional" else int(head_size * (rope.get(PARTIAL) or 1))
    keys = {"rope.dimension_count": rotated, "rope.freq_base": float(rope["rope_theta"])}
    scaling = {"type": kind, "factor": float(rope["factor"])} if kind in ("linear", "yarn") else {}
    if kind in ("yarn", "longrope"):
        scaling["original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "longrope":
        scaling["attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    if kind == "yarn":
        scaling |= {f"yarn_{key}": float(rope[key]) for key in ("beta_fast", "beta_slow") if key in unusual}
        if "truncate" in unusual:
            scaling["yarn_truncate"] = False
        scaling |= _yarn_gain(checkpoint, architecture, rope) if "mscale" in unusual else {}
    beta = rope.get("llama_4_scaling_beta")
    if beta:
        scaling["original_context_length"] = rope["original_max_position_embeddings"]
        keys["attention.temperature_scale"] = float(beta)
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def rope_tensors(config: Any) -> dict[str, torch.Tensor]:
    """Return the scalings that GGUF stores as tensors: how much slower each pair turns, [rotated / 2]."""
    rope = global_rope(config)
    kind = rope.get("rope_type")
    if kind == "longrope":
        return {f"rope_factors_{key}.weight": torch.tensor(rope[f"{key}_factor"]).float() for key in ("long", "short")}
    if kind == "llama3":
        scaled = ROPE_INIT_FUNCTIONS[kind](config)[0]
    elif kind == "proportional":
        scaled = ROPE_INIT_FUNCTIONS[kind](config.per_layer_config["full_attention"], layer_type="full_attention")[0]
    else:
        return {}
    plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": (plain / scaled).clamp(max=STILL)}


def _yarn_gain(checkpoint: Checkpoint, architecture: Architecture, rope: dict[str, Any]) -> dict[str, float]:
    """Return the key for DeepSeek's variant of YaRN, of whose two numbers llama.cpp stores only the second."""
    overall = rope.get("mscale_all_dim") or 0
    is_deepseek = architecture.name == "deepseek2"
    if overall and not math.isclose(rope["mscale"], overall if is_deepseek else 1):
        raise refusal(checkpoint, f"rotary scaling with mscale = {rope['mscale']}")
    return {"yarn_log_multiplier": overall * (0.1 if is_deepseek else 1.0)} if overall else {}
