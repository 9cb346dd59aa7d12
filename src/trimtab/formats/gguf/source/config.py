"""Maps a GGUF's settings back to transformers' config. Where a key is absent, its default is llama.cpp's."""

import json
from collections.abc import Callable
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trimtab.formats.gguf.convert.limits import MAVERICK_EXPERTS
from trimtab.formats.gguf.convert.metadata import GEMMA_27B_LAYERS, SCALES, SIGMOID, SOFTMAX
from trimtab.formats.gguf.source.rope import DEFAULT_BASE, plain_rope, rope_parameters
from trimtab.formats.gguf.source.settings import Settings
from trimtab.formats.gguf.types import EMBEDDING, HEAD
from trimtab.formats.safetensors.skeleton import parse_config, standing_alone
from trimtab.models.architectures import PARTIAL
from trimtab.models.families import ARCHITECTURES
from trimtab.text.conventions import KEY

Config = dict[str, Any]
KV_HEADS = "attention.head_count_kv"


def config_of(settings: Settings) -> Config:
    """Return config.json as transformers would save it."""
    model_type, *parts = FAMILIES[settings.architecture]
    config = _common(settings) | {"model_type": model_type}
    for part in parts:
        config |= part(settings)
    config = standing_alone(config, settings.get("n_deepstack_layers", 0))
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])
    config["architectures"] = model_class and [model_class]
    return dict(json.loads(parse_config(config).to_json_string()))


def _common(settings: Settings) -> Config:
    file = settings.file
    heads = max(settings.each("attention.head_count"))
    config = {
        "hidden_size": settings["embedding_length"],
        "intermediate_size": settings.width("ffn_down", "ffn_down_exps"),
        "num_hidden_layers": settings.depth,
        "num_attention_heads": heads,
        "num_key_value_heads": max(settings.each(KV_HEADS, heads)),
        "head_dim": settings.head_size,
        "max_position_embeddings": settings["context_length"],
        "rms_norm_eps": _epsilon(settings),
        "rope_parameters": rope_parameters(settings),
        "attention_bias": settings.has("attn_q.bias"),
        "vocab_size": file.tensors[EMBEDDING].shape[0],
        "tie_word_embeddings": HEAD not in file.tensors,
        "bos_token_id": file.metadata.get(f"{KEY}bos_token_id"),
        "eos_token_id": file.metadata.get(f"{KEY}eos_token_id"),
        "pad_token_id": file.metadata.get(f"{KEY}padding_token_id"),
        "dtype": {"F16": "float16", "F32": "float32"}.get(file.tensors[EMBEDDING].type, "bfloat16"),
    }
    if settings.get("nextn_predict_layers"):
        config["num_nextn_predict_layers"] = settings["nextn_predict_layers"]
    architecture = ARCHITECTURES[settings.architecture]
    if architecture.traits.gemma:  # whose states overflow float16
        config["dtype"] = "bfloat16"
    if not architecture.windows and settings.architecture != "lfm2":
        settings.ignore("attention.sliding_window")  # which llama.cpp ignores there
    return config


def _epsilon(settings: Settings) -> float:
    older = settings.get("attention.layer_norm_epsilon")
    return float(settings.get("attention.layer_norm_rms_epsilon") or older)


def _llama(settings: Settings) -> Config:
    if settings.experts:
        return _local_experts(settings) | {"model_type": "mixtral"}
    return {"mlp_bias": settings.has("ffn_down.bias")}


def _mistral3(settings: Settings) -> Config:
    beta = settings.get("attention.temperature_scale")
    if not beta:
        return {"model_type": "mistral", "sliding_window": None}
    scaling = {
        "llama_4_scaling_beta": beta,
        "original_max_position_embeddings": settings["rope.scaling.original_context_length"],
    }
    return {"rope_parameters": rope_parameters(settings) | scaling}


def _phi3(settings: Settings) -> Config:
    original = settings.get("rope.scaling.original_context_length", settings["context_length"])
    return {"original_max_position_embeddings": original}


def _scales(settings: Settings) -> Config:
    return {name: settings[key] for key, name in SCALES.items() if settings.get(key)}


def _granite(settings: Settings) -> Config:
    return {"attention_multiplier": settings.head_size**-0.5} | _scales(settings)


def _granite_hybrid(settings: Settings) -> Config:
    return {
        "layer_types": _layer_types(settings, "ssm_in.weight", "linear_attention"),
        "position_embedding_type": "rope" if settings.get("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": settings.width("ffn_down_shexp", "ffn_down"),
        "mamba_d_conv": settings["ssm.conv_kernel"],
        "mamba_d_state": settings["ssm.state_size"],
        "mamba_n_groups": settings["ssm.group_count"],
        "mamba_n_heads": settings["ssm.time_step_rank"],
    }


def _nemotron(settings: Settings) -> Config:
    settings.ignore("rope.scaling.finetuned")  # it never rotates
    marks = {"ssm_in": "M", "attn_k": "*", "ffn_down": "-", "ffn_down_exps": "E"}
    pattern = [""] * settings.depth
    for role, mark in marks.items():
        for index, is_there in enumerate(settings.layers_with(f"{role}.weight")):
            if is_there:
                pattern[index] = mark
    return {
        "hybrid_override_pattern": "".join(pattern),
        "layer_norm_epsilon": _epsilon(settings),
        "rope_parameters": None,
        "conv_kernel": settings["ssm.conv_kernel"],
        "ssm_state_size": settings["ssm.state_size"],
        "n_groups": settings["ssm.group_count"],
        "mamba_num_heads": settings["ssm.time_step_rank"],
        "mamba_head_dim": settings["ssm.inner_size"] // settings["ssm.time_step_rank"],
    }


def _nemotron_experts(settings: Settings) -> Config:
    return {"moe_shared_expert_intermediate_size": settings.width("ffn_down_shexp"), "n_shared_experts": 1}


def _local_experts(settings: Settings) -> Config:
    return {"num_local_experts": settings.experts, "num_experts_per_tok": settings.get("expert_used_count", 0)}


def _olmoe(settings: Settings) -> Config:
    return {"num_experts": settings.experts, "num_experts_per_tok": settings["expert_used_count"]}


def _experts(settings: Settings) -> Config:
    config = {
        "num_experts": settings.experts,
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": settings.width("ffn_down_exps"),
        "norm_topk_prob": ARCHITECTURES[settings.architecture].traits.renormalizes,
    }
    if settings.has("ffn_down_shexp.weight"):
        config["shared_expert_intermediate_size"] = settings.width("ffn_down_shexp")
    return config


def _biased_router(settings: Settings) -> Config:
    """transformers has a sigmoid router just where there is a selection bias."""
    expected = SIGMOID if settings.has("exp_probs_b.bias") else SOFTMAX
    if (settings.get("expert_gating_func") or expected) != expected:
        raise ValueError("its router is of another kind")
    return {}


def _deepseek_experts(settings: Settings) -> Config:
    width = settings.width("ffn_down_exps")
    config = {
        "n_routed_experts": settings.experts,
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": width,
        "n_shared_experts": settings.width("ffn_down_shexp") // width,
        "first_k_dense_replace": sum(settings.layers_with("ffn_down.weight")),
        "routed_scaling_factor": settings.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": settings.get("expert_weights_norm", False),
    }
    if settings.has("exp_probs_b.bias"):
        config["n_group"] = settings.get("expert_group_count") or 1
        config["topk_group"] = settings.get("expert_group_used_count") or 1
    return config | _biased_router(settings)


def _latent_attention(settings: Settings) -> Config:
    rotated = settings["rope.dimension_count"]
    return {
        "model_type": "deepseek_v3" if settings.has("exp_probs_b.bias") else "deepseek_v2",
        "num_key_value_heads": settings["attention.head_count"],
        "head_dim": rotated,
        "q_lora_rank": settings.width("attn_q_b") or None,
        "kv_lora_rank": settings["attention.kv_lora_rank"],
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": settings["attention.key_length_mla"] - rotated,
        "v_head_dim": settings["attention.value_length_mla"],
        "rope_parameters": {key: value for key, value in rope_parameters(settings).items() if key != PARTIAL},
    }


def _glm4(settings: Settings) -> Config:
    rope = {PARTIAL: 1.0} | rope_parameters(settings)
    return {"use_qk_norm": settings.has("attn_q_norm.weight"), PARTIAL: rope[PARTIAL], "rope_parameters": rope}


def _delta_net(settings: Settings) -> Config:
    return {
        "layer_types": _layer_types(settings, "ssm_out.weight", "linear_attention"),
        "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
        "linear_key_head_dim": settings["ssm.state_size"],
        "linear_value_head_dim": settings["ssm.state_size"],
        "linear_num_key_heads": settings["ssm.group_count"],
        "linear_num_value_heads": settings["ssm.time_step_rank"],
        "rope_parameters": {PARTIAL: 1.0} | rope_parameters(settings),
    }


def _convolutions(settings: Settings) -> Config:
    return {
        "layer_types": _layer_types(settings, "shortconv.conv.weight", "conv"),
        "conv_L_cache": settings["shortconv.l_cache"],
        "norm_eps": _epsilon(settings),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_experts(settings: Settings) -> Config:
    settings.ignore("expert_weights_norm")  # llama.cpp always does
    return {"num_dense_layers": sum(settings.layers_with("ffn_down.weight"))}


def _layer_types(settings: Settings, name: str, kind: str) -> list[str]:
    return [kind if is_there else "full_attention" for is_there in settings.layers_with(name)]


def _windows(settings: Settings) -> Config:
    window = settings.get("attention.sliding_window")
    pattern = settings.get(
        "attention.sliding_window_pattern", ARCHITECTURES[settings.architecture].traits.window_period
    )
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(settings.depth)]
    return {
        "layer_types": ["sliding_attention" if window and is_local else "full_attention" for is_local in pattern],
        "sliding_window": window or settings["context_length"],
    }


def _local_rope(settings: Settings) -> Config:
    rope = rope_parameters(settings)
    usual = DEFAULT_BASE if ARCHITECTURES[settings.architecture].traits.gemma else rope["rope_theta"]
    local = plain_rope(settings.get("rope.freq_base_swa", usual))
    return {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}


def _gemma3(settings: Settings) -> Config:
    is_27b = settings.depth == GEMMA_27B_LAYERS
    size = settings["embedding_length"] // settings["attention.head_count"] if is_27b else settings.head_size
    return {"query_pre_attn_scalar": size}


def _gemma4(settings: Settings) -> Config:
    first_global = _windows(settings)["layer_types"].index("full_attention")
    kv_heads = settings.each(KV_HEADS)
    config = {
        "head_dim": settings["attention.key_length_swa"],
        "global_head_dim": settings.head_size,
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_global],
        "attention_k_eq_v": not settings.layers_with("attn_v.weight")[first_global],
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(settings.shapes("ffn_down"))) > 1,
        "intermediate_size": min(shape[-1] for shape in settings.shapes("ffn_down")),
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": next((shape[0] for shape in settings.shapes("per_layer_token_embd")), 0),
    }
    if settings.experts:
        config["enable_moe_block"] = True
        config["num_experts"] = settings.experts
        config["top_k_experts"] = settings["expert_used_count"]
        config["moe_intermediate_size"] = settings.width("ffn_down_exps")
    return config


def _gpt_oss(settings: Settings) -> Config:
    is_mxfp4 = any(tensor.type == "MXFP4" for tensor in settings.file.tensors.values())
    return {"expert_dtype": "fp4"} if is_mxfp4 else {}


def _unrotated_layers(settings: Settings) -> Config:
    rotating = settings.get("attention.rope_pattern")
    return {"no_rope_layers": list(map(int, rotating))} if rotating else {}


def _llama4(settings: Settings) -> Config:
    return {
        "intermediate_size": settings.width("ffn_down_exps"),
        "intermediate_size_mlp": settings.width("ffn_down", "ffn_down_exps"),
        "interleave_moe_layer_step": settings["interleave_moe_layer_step"],
        "use_qk_norm": settings.experts != MAVERICK_EXPERTS,
    }


# By architecture: transformers' model type, and what its config has besides the common part.
FAMILIES: dict[str, tuple[str, *tuple[Callable[[Settings], Config], ...]]] = {
    "deepseek2": ("deepseek_v3", _deepseek_experts, _latent_attention),
    "gemma3": ("gemma3_text", _windows, _local_rope, _scales, _gemma3),
    "gemma4": ("gemma4_text", _windows, _local_rope, _scales, _gemma4),
    "glm4moe": ("glm4_moe", _deepseek_experts, _glm4),
    "gpt-oss": ("gpt_oss", _local_experts, _windows, _gpt_oss),
    "granite": ("granite", _granite),
    "granitehybrid": ("granitemoehybrid", _granite, _local_experts, _granite_hybrid),
    "granitemoe": ("granitemoe", _granite, _local_experts),
    "lfm2": ("lfm2", _convolutions),
    "lfm2moe": ("lfm2_moe", _convolutions, _experts, _biased_router, _lfm2_experts),
    "llama": ("llama", _llama),
    "llama4": ("llama4_text", _local_experts, _unrotated_layers, _llama4),
    "minimax-m2": ("minimax_m2", _local_experts, _biased_router),
    "mistral3": ("ministral3", _mistral3),
    "nemotron_h": ("nemotron_h", _nemotron),
    "nemotron_h_moe": ("nemotron_h", _nemotron, _deepseek_experts, _nemotron_experts),
    "olmo2": ("olmo3", _windows, _local_rope),
    "olmoe": ("olmoe", _olmoe),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2",),
    "qwen2moe": ("qwen2_moe", _experts),
    "qwen3": ("qwen3",),
    "qwen35": ("qwen3_5_text", _delta_net),
    "qwen35moe": ("qwen3_5_moe_text", _delta_net, _experts),
    "qwen3moe": ("qwen3_moe", _experts),
    "qwen3next": ("qwen3_next", _delta_net, _experts),
    "qwen3vl": ("qwen3_vl_text",),
    "qwen3vlmoe": ("qwen3_vl_moe_text", _experts),
    "smollm3": ("smollm3", _unrotated_layers),
}
