"""Maps a checkpoint's config to llama.cpp's keys, and refuses what llama.cpp would run as another model."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trimtab.checkpoint.reader import Checkpoint
from trimtab.errors import InputError
from trimtab.models.families import FAMILIES, HEADS, KV_HEADS, Architecture
from trimtab.models.provenance import RECORD

USE_TRANSFORMERS = "run it with transformers, since `trimtab run` needs a GGUF too"
GEMMA_27B_LAYERS = 62
YARN_DEFAULTS = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "mscale": None, "truncate": True}
ROPE_DEFAULTS = YARN_DEFAULTS | {"partial_rotary_factor": 1}
# llama.cpp's key, and transformers' name, for what a config may have.
COUNTS = {
    **{"block_count": "num_hidden_layers", "embedding_length": "hidden_size", "vocab_size": "vocab_size"},
    **{"feed_forward_length": "intermediate_size", "expert_feed_forward_length": "moe_intermediate_size"},
    **{"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS},
    **{"expert_used_count": "num_experts_per_tok", "context_length": "max_position_embeddings"},
}
SCALES = {
    **{"attention.layer_norm_rms_epsilon": "rms_norm_eps", "final_logit_softcapping": "final_logit_softcapping"},
    **{"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"},
    **{"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"},
}


def refusal(checkpoint: Checkpoint, what: str, cure: str = USE_TRANSFORMERS) -> InputError:
    return InputError(f"{checkpoint.source.name} has {what}, which GGUF cannot express; {cure}.")


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    config, model_type = checkpoint.config, checkpoint.source.config["model_type"]
    if not (architecture := checkpoint.family.gguf):
        exported = (name for name, family in FAMILIES.items() if family.gguf)
        raise InputError(
            f"{checkpoint.source.name} is of type {model_type!r}, which is not exported; use {', '.join(exported)}, "
            "or llama.cpp's own converter."
        )
    activation = ("hidden_activation", "gelu_pytorch_tanh") if architecture.gemma else ("hidden_act", "silu")
    for key, assumed in (activation, *architecture.assumes):
        if (getattr(config, key, None) or None) != (assumed or None):
            raise refusal(checkpoint, f"{key} = {getattr(config, key, None)}")
    for key in architecture.full_width:
        if head_size(config) * getattr(config, key) != config.hidden_size:
            raise refusal(checkpoint, f"{key} x head_dim other than hidden_size")
    if len(set(map(checkpoint.has_experts, range(len(checkpoint.layers))))) > 1:
        raise refusal(checkpoint, "dense layers among its routed ones")
    return architecture


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def embedding_scale(checkpoint: Checkpoint) -> float:
    """Return what the model multiplies a token's embedding by."""
    config, architecture = checkpoint.config, checkpoint.family.gguf
    return (
        config.hidden_size**0.5 if architecture and architecture.gemma else getattr(config, "embedding_multiplier", 1)
    )


def model_keys(checkpoint: Checkpoint, architecture: Architecture) -> dict[str, Any]:
    config = checkpoint.config
    keys: dict[str, Any] = {key: int(value) for key, name in COUNTS.items() if (value := getattr(config, name, None))}
    keys |= {key: float(value) for key, name in SCALES.items() if (value := getattr(config, name, None))}
    keys |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_size(config))
    if experts := len(checkpoint.meta_layer(0).experts):
        keys["expert_count"] = experts
    keys |= _rope_keys(checkpoint)
    if architecture.gemma:
        keys |= _gemma_keys(checkpoint)
    elif window := unexpressed_window(config):
        keys["context_length"] = window
    return {f"{architecture.name}.{key}": value for key, value in keys.items()}


def unexpressed_window(config: Any) -> int | None:
    """Return the sliding window that limits the file's context, if any: llama.cpp ignores it in all but Gemma."""
    window = getattr(config, "sliding_window", None)
    used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return window if window and used and window < config.max_position_embeddings else None


def query_gain(config: Any) -> float:
    """Return the factor on Gemma's Q norm that corrects llama.cpp's attention scale, which it derives from depth."""
    assumed = config.hidden_size // config.num_attention_heads if config.num_hidden_layers == GEMMA_27B_LAYERS else None
    return float(((assumed or head_size(config)) / config.query_pre_attn_scalar) ** 0.5)


def rope_divisors(config: Any) -> torch.Tensor | None:
    """Return Llama 3's RoPE scaling as GGUF stores it: how much slower each pair turns, [head size / 2]."""
    if config.rope_parameters.get("rope_type") != "llama3":
        return None
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled


def _rope_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    rope = checkpoint.config.rope_parameters
    rope = rope.get("full_attention", rope)
    kind, keys = rope.get("rope_type", "default"), {"rope.freq_base": float(rope["rope_theta"])}
    unusual = [key for key, usual in ROPE_DEFAULTS.items() if rope.get(key) not in (None, usual)]
    # "dynamic" changes nothing within the context that the config states.
    if unusual or kind not in ("default", "dynamic", "llama3", "linear", "yarn"):
        raise refusal(checkpoint, f"rotary scaling with {unusual[0] if unusual else kind}")
    scaling = {"type": kind, "factor": float(rope["factor"])} if kind in ("linear", "yarn") else {}
    if kind == "yarn":
        scaling["original_context_length"] = rope["original_max_position_embeddings"]
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _gemma_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    if not any(local := [kind == "sliding_attention" for kind in config.layer_types]):
        return {}
    rope, period = config.rope_parameters["sliding_attention"], [*local, False].index(False) + 1
    if rope.get("rope_type", "default") != "default":
        raise refusal(checkpoint, "rotary scaling in its local layers")
    # llama.cpp b9222 passes over a list of kinds without a word, and aborts if no layer is global.
    if all(local) or local != [index % period < period - 1 for index in range(len(local))]:
        what = "no global layer" if all(local) else "local and global layers in no fixed period"
        layers = checkpoint.source.read_json(RECORD).get("plan", {}).get("layers", {})
        was_cut = layers.get("kept") != layers.get("original")
        raise refusal(checkpoint, what, "shrink the original again with --layers 100%" if was_cut else USE_TRANSFORMERS)
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": float(rope["rope_theta"]),
    }
