"""Maps a checkpoint's config to llama.cpp's keys: those that every model has, and those of its own operations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf

from trimtab.formats.gguf.convert.limits import full_layers, head_size, period_of, refusal
from trimtab.formats.gguf.convert.rope import rope_keys
from trimtab.formats.gguf.names import is_routed, split_name
from trimtab.formats.gguf.presets import Shapes
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import deepstack_layers
from trimtab.models.architectures import HEADS, KV_HEADS, PARTIAL, Architecture

GEMMA_27B_LAYERS = 62
# llama.cpp's numbers for a router's function.
SOFTMAX = 1
SIGMOID = 2
SQRT_SOFTPLUS = 4
# llama.cpp's key, and transformers' name, for what a config may have.
SCALES = {
    **{"final_logit_softcapping": "final_logit_softcapping", "attention.scale": "attention_multiplier"},
    **{"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"},
    "logit_scale": "logits_scaling",
}
Keys = dict[str, Any]


class _Model(NamedTuple):
    checkpoint: Checkpoint
    config: Any
    layers: list[dict[str, tuple[int, ...]]]  # the shapes of each one's weights, by role

    def shape(self, role: str) -> tuple[int, ...]:
        return next(layer[role] for layer in self.layers if role in layer)

    def first(self, *names: str) -> Any:
        """Return the first of these that the config has."""
        return next(filter(None, (getattr(self.config, name, None) for name in names)), None)


def model_keys(checkpoint: Checkpoint, architecture: Architecture, shapes: Shapes) -> Keys:
    """`shapes` may have a draft head, as one more layer."""
    blocks = 1 + max(split_name(name).layer or 0 for name in shapes)
    model = _Model(checkpoint, checkpoint.config, [{} for _ in range(blocks)])
    for name, shape in shapes.items():
        parts = split_name(name)
        if parts.layer is not None:
            model.layers[parts.layer].setdefault(parts.role, shape)
    keys = _common_keys(model)
    keys |= rope_keys(checkpoint, architecture, keys["attention.key_length"])
    if architecture.windows:
        keys |= _window_keys(model)
    keys["context_length"] = unexpressed_window(checkpoint) or checkpoint.context
    if any("ffn_down_shexp" in layer for layer in model.layers):
        keys |= _shared_expert_keys(model)
    for keys_of in OWN_KEYS.get(architecture.name, ()):
        keys |= keys_of(model)
    return {f"{architecture.name}.{key}": value for key, value in keys.items() if value is not None}


def size_label(shapes: Shapes) -> str:
    """Return a label such as 8B, or for a mixture its experts times the size with one of them, such as 32x102M."""
    routed = {name: shape for name, shape in shapes.items() if is_routed(name)}
    total = sum(map(math.prod, shapes.values()))
    shared = total - sum(map(math.prod, routed.values()))
    of_one_expert = sum(math.prod(shape[1:]) for shape in routed.values())
    experts = max((shape[0] for shape in routed.values()), default=0)
    return gguf.size_label(total, shared, of_one_expert, experts)


def mamba_groups(config: Any) -> int:
    return getattr(config, "mamba_n_groups", None) or config.n_groups


def embedding_scale(checkpoint: Checkpoint) -> float:
    """Return what the model multiplies a token's embedding by."""
    usual = getattr(checkpoint.config, "embedding_multiplier", 1)
    return getattr(checkpoint.skeleton.get_input_embeddings(), "scalar_embed_scale", usual)


def unexpressed_window(checkpoint: Checkpoint) -> int | None:
    """Return the sliding window that limits the file's context, in an architecture where llama.cpp ignores it."""
    architecture = checkpoint.family.gguf
    if architecture and (architecture.windows or architecture.compresses):
        return None
    config = checkpoint.config
    window = getattr(config, "sliding_window", None)
    used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return window if window and used and window < checkpoint.context else None


def query_gain(config: Any) -> float:
    """Return the factor on Gemma 3's Q norm that corrects llama.cpp's attention scale, which it derives from depth."""
    if not hasattr(config, "query_pre_attn_scalar"):
        return 1.0
    assumed = config.hidden_size // config.num_attention_heads if config.num_hidden_layers == GEMMA_27B_LAYERS else None
    return float(((assumed or head_size(config)) / config.query_pre_attn_scalar) ** 0.5)


def _common_keys(model: _Model) -> Keys:
    config = model.config
    layers = model.layers
    depth = len(model.checkpoint.layers)
    by_layer = [config.per_layer_config[min(index, depth - 1)] for index in range(len(layers))]
    experts = next((layer["ffn_down_exps"] for layer in layers if "ffn_down_exps" in layer), None)
    widths = [layer["ffn_down"][1] for layer in layers if "ffn_down" in layer]
    # No KV heads mark a convolution or a Mamba layer.
    recurrent = [bool(layer.keys() & {"ssm_in", "shortconv.conv"}) for layer in layers]
    kv_heads = [0 if flag else getattr(value, KV_HEADS) for value, flag in zip(by_layer, recurrent, strict=True)]
    keys: Keys = {
        **{"block_count": len(layers), "embedding_length": config.hidden_size, "vocab_size": config.vocab_size},
        "feed_forward_length": _one_or_each(widths) if widths else model.first("intermediate_size") or 0,
        "expert_feed_forward_length": model.first("moe_intermediate_size") if experts else None,
        **{"attention.head_count": getattr(config, HEADS), "attention.head_count_kv": _one_or_each(kv_heads)},
        "expert_used_count": model.checkpoint.active_experts if experts else None,
        "nextn_predict_layers": len(layers) - depth or None,
        "attention.layer_norm_rms_epsilon": float(model.first("rms_norm_eps", "norm_eps", "layer_norm_epsilon")),
    }
    keys |= {key: float(model.first(name)) for key, name in SCALES.items() if model.first(name)}
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return keys | dict.fromkeys(sizes, head_size(by_layer[-1])) | {"expert_count": experts and experts[0]}


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _window_keys(model: _Model) -> Keys:
    config = model.config
    full = full_layers(model.config)
    if all(full):
        return {}
    rope = config.rope_parameters.get("sliding_attention", {})
    if rope.get("rope_type", "default") != "default":
        raise refusal(model.checkpoint, "rotary scaling in its local layers")
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": period_of(full) or [not flag for flag in full],
        "rope.freq_base_swa": float(rope["rope_theta"]) if rope else None,
    }


def _expert_width_keys(model: _Model) -> Keys:
    return {"expert_feed_forward_length": model.shape("ffn_down_exps")[-1]}


def _shared_expert_keys(model: _Model) -> Keys:
    keys = {"expert_shared_feed_forward_length": model.shape("ffn_down_shexp")[-1]}
    return keys | _expert_width_keys(model) | {"expert_shared_count": model.first("n_shared_experts")}


def _routing_keys(model: _Model) -> Keys:
    """Return the keys of DeepSeek's router, which GLM, LFM2 and Nemotron have too."""
    config = model.config
    is_biased = any("exp_probs_b" in layer for layer in model.layers)
    groups = 1 if model.first("topk_method") == "greedy" else model.first("n_group") or 1
    keys = {
        "leading_dense_block_count": sum("ffn_down" in layer for layer in model.layers),
        "expert_gating_func": SIGMOID if is_biased else SOFTMAX,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(is_biased and config.norm_topk_prob),
    }
    limits = groups > 1 and config.topk_group < groups
    return keys | ({"expert_group_count": groups, "expert_group_used_count": config.topk_group} if limits else {})


def _latent_attention_keys(model: _Model) -> Keys:
    config = model.config
    if not getattr(config, "rope_interleave", True):
        raise refusal(model.checkpoint, "rope_interleave = False")
    latent = config.kv_lora_rank
    rotated = config.qk_rope_head_dim
    return {
        **{"attention.q_lora_rank": config.q_lora_rank or 0, "attention.kv_lora_rank": latent},
        **{"attention.head_count_kv": 1, "attention.key_length": latent + rotated, "attention.value_length": latent},
        "attention.key_length_mla": config.qk_nope_head_dim + rotated,
        **{"attention.value_length_mla": config.v_head_dim, "rope.dimension_count": rotated},
    }


def _delta_net_keys(model: _Model) -> Keys:
    config = model.config
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise refusal(model.checkpoint, "linear attention whose keys and values differ in size")
    return {
        **{"ssm.conv_kernel": config.linear_conv_kernel_dim, "ssm.state_size": config.linear_key_head_dim},
        **{"ssm.group_count": config.linear_num_key_heads, "ssm.time_step_rank": config.linear_num_value_heads},
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": period_of(full_layers(config)),
    }


def _image_rope_keys(model: _Model) -> Keys:
    """An image's time, height and width take the pairs in turn. Text gives all three the same position."""
    rope = model.config.rope_parameters
    pairs = int(head_size(model.config) * rope.get(PARTIAL, 1)) // 2
    sections = rope.get("mrope_section") or [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3]
    return {"rope.dimension_sections": [*sections, 0][:4]}


def _deepstack_keys(model: _Model) -> Keys:
    return {"n_deepstack_layers": deepstack_layers(model.checkpoint.skeleton)}


def _sigmoid_router_keys(model: _Model) -> Keys:
    return {"expert_gating_func": SIGMOID}


def _deepseek4_keys(model: _Model) -> Keys:
    config = model.config
    limits = [float(config.swiglu_limit)] * len(model.layers)
    return {
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.sliding_window": config.sliding_window,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        "attention.compress_ratios": [config.compress_rates.get(kind, 0) for kind in config.layer_types],
        "attention.compress_rope_freq_base": float(config.rope_parameters["compress"]["rope_theta"]),
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "rope.freq_base": float(config.rope_parameters["main"]["rope_theta"]),
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": float(config.hc_eps),
        "embedding_length_out": config.hc_mult * config.hidden_size,
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        "expert_gating_func": SQRT_SOFTPLUS,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": config.norm_topk_prob,
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def _mamba_keys(model: _Model) -> Keys:
    if not any("ssm_in" in layer for layer in model.layers):
        raise refusal(model.checkpoint, "no Mamba layer")
    config = model.config
    channels, kernel = model.shape("ssm_conv1d")
    inner = model.shape("ssm_out")[1]
    if tuple(model.first("time_step_limit") or ()) not in ((), (0, float("inf"))):
        raise refusal(model.checkpoint, f"time_step_limit = {config.time_step_limit}")
    return {
        **{"ssm.conv_kernel": kernel, "ssm.inner_size": inner, "ssm.group_count": mamba_groups(config)},
        "ssm.state_size": (channels - inner) // (2 * mamba_groups(config)),
        "ssm.time_step_rank": model.shape("ssm_a")[0],
    }


def _mixer_keys(model: _Model) -> Keys:
    """Return Nemotron-H's keys. Each of its layers is one mixer, whose kind two lists tell."""
    return {
        "feed_forward_length": [layer.get("ffn_down", layer.get("ffn_down_exps", (0,)))[-1] for layer in model.layers],
        "attention.head_count_kv": [getattr(model.config, KV_HEADS) * ("attn_k" in layer) for layer in model.layers],
        "attention.layer_norm_epsilon": float(model.config.layer_norm_epsilon),
    }


def _convolution_keys(model: _Model) -> Keys:
    return {"shortconv.l_cache": model.config.conv_L_cache}


def _gemma4_keys(model: _Model) -> Keys:
    config = model.config
    if config.use_bidirectional_attention == "all":
        raise refusal(model.checkpoint, "bidirectional attention")
    local = [not flag for flag in full_layers(config)]
    size = head_size(config.per_layer_config[local.index(True) if any(local) else 0])
    return {
        **{"attention.sliding_window": config.sliding_window, "attention.sliding_window_pattern": local},
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), size),
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": model.first("hidden_size_per_layer_input") or 0,
    }


def _llama4_keys(model: _Model) -> Keys:
    return {"interleave_moe_layer_step": period_of(["ffn_down_exps" in layer for layer in model.layers])}


OWN_KEYS: dict[str, tuple[Callable[[_Model], Keys], ...]] = {
    "deepseek2": (_latent_attention_keys, _routing_keys),
    "deepseek4": (_deepseek4_keys,),
    "gemma4": (_gemma4_keys,),
    "glm4moe": (_routing_keys,),
    "gpt-oss": (_expert_width_keys,),
    "granitehybrid": (_mamba_keys,),
    "lfm2": (_convolution_keys,),
    "lfm2moe": (_convolution_keys, _routing_keys),
    "llama4": (_llama4_keys,),
    "minimax-m2": (_expert_width_keys, _sigmoid_router_keys),
    "nemotron_h": (_mamba_keys, _mixer_keys),
    "nemotron_h_moe": (_mamba_keys, _mixer_keys, _routing_keys),
    "qwen35": (_delta_net_keys, _image_rope_keys),
    "qwen35moe": (_delta_net_keys, _image_rope_keys),
    "qwen3next": (_delta_net_keys,),
    "qwen3vl": (_image_rope_keys, _deepstack_keys),
    "qwen3vlmoe": (_image_rope_keys, _deepstack_keys),
}
