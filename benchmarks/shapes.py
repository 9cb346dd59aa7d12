"""Real models' shapes as GGUF keys and tensors, and files of random weights in them. Only their speed means anything.

Large models have only some of their layers, in whole periods. The vocabulary is small, so that the head does not hide
the layers.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

VOCABULARY = 8192
SPREAD = 0.02
POOL = 4099  # blocks of Gaussian weights, which every matrix repeats. A prime, so that its rows differ
# Of the tensors in floats, by the first of these that is in a name. Gemma 4's scores have no other scale than Q's norm.
CENTRES = {"q_norm": 0.1, "ssm_a": -1, "norm": 1, "scale": 1, "rope": 1, "conv1d": 0.3, "conv.conv": 0.3}
Shapes = dict[str, tuple[int, ...]]


class Shape(NamedTuple):
    architecture: str
    hidden: int
    layers: list[Shapes]
    keys: dict[str, Any]
    outer: Shapes = {}  # noqa: RUF012
    expert_type: str = "Q4_0"


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def attention(hidden: int, heads: int, kv_heads: int, size: int, parts: str = "qkv", gated: bool = False) -> Shapes:
    outputs = {"q": heads * size * (1 + gated), "k": kv_heads * size, "v": kv_heads * size}
    found = {f"attn_{part}.weight": (outputs[part], hidden) for part in parts}
    return found | {"attn_output.weight": (hidden, heads * size)} | norms(hidden, "attn_norm")


def mlp(hidden: int, width: int, suffix: str = "", *experts: int) -> Shapes:
    found = {f"ffn_{name}{suffix}.weight": (*experts, width, hidden) for name in ("gate", "up")}
    return found | {f"ffn_down{suffix}.weight": (*experts, hidden, width)}


def routed(hidden: int, width: int, experts: int, shared: int = 0) -> Shapes:
    found = mlp(hidden, width, "_exps", experts) | {"ffn_gate_inp.weight": (experts, hidden)}
    return found | (mlp(hidden, shared, "_shexp") | norms(hidden, "ffn_gate_inp_shexp") if shared else {})


def sizes(heads: int, kv_heads: int | list[int], size: int, width: int | list[int], **more: Any) -> dict[str, Any]:
    keys = {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "feed_forward_length": width}
    return keys | {"attention.key_length": size, "attention.value_length": size} | more


def experts(count: int, used: int, width: int, **more: Any) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width} | more


def llama_like(name: str, hidden: int, heads: int, kv_heads: int, width: int, depth: int, keys: dict) -> Shape:
    layer = attention(hidden, heads, kv_heads, 128) | mlp(hidden, width) | norms(hidden, "ffn_norm")
    return Shape(name, hidden, [layer] * depth, sizes(heads, kv_heads, 128, width) | keys)


def phi() -> Shape:
    layer = {"attn_qkv.weight": (5120, 3072), "attn_output.weight": (3072, 3072)} | norms(3072, "attn_norm", "ffn_norm")
    layer |= {"ffn_up.weight": (16384, 3072), "ffn_down.weight": (3072, 8192)}
    keys = sizes(24, 8, 128, 8192) | {"rope.dimension_count": 96, "rope.scaling.original_context_length": 4096}
    return Shape("phi3", 3072, [layer] * 8, keys, norms(48, "rope_factors_long", "rope_factors_short"))


def qwen2_moe() -> Shape:
    layer = attention(2048, 16, 16, 128) | routed(2048, 1408, 60, 5632) | norms(2048, "ffn_norm")
    keys = sizes(16, 16, 128, 5632) | experts(60, 4, 1408, expert_shared_feed_forward_length=5632)
    return Shape("qwen2moe", 2048, [layer] * 4, keys)


def glm() -> Shape:
    layer = attention(4096, 96, 8, 128) | norms(4096, "post_attention_norm") | {"exp_probs_b.bias": (128,)}
    layer |= routed(4096, 1408, 128) | mlp(4096, 1408, "_shexp")
    keys = sizes(96, 8, 128, 10944) | experts(128, 8, 1408, expert_shared_count=1, expert_weights_norm=True)
    return Shape("glm4moe", 4096, [layer] * 2, keys | {"rope.dimension_count": 64})


def lfm2(name: str, kv_heads: list[int], mlps: list[Shapes], width: int, keys: dict) -> Shape:
    conv = {"shortconv.in_proj.weight": (6144, 2048), "shortconv.out_proj.weight": (2048, 2048)}
    conv |= {"shortconv.conv.weight": (2048, 3)} | norms(2048, "attn_norm")
    full = attention(2048, 32, 8, 64) | norms(64, "attn_q_norm", "attn_k_norm")
    layers = [(full if n else conv) | one | norms(2048, "ffn_norm") for n, one in zip(kv_heads, mlps, strict=True)]
    return Shape(name, 2048, layers, sizes(32, kv_heads, 64, width) | {"shortconv.l_cache": 3} | keys)


def qwen35(name: str, hidden: int, heads: int, value_heads: int, depth: int, mlps: Shapes, keys: dict) -> Shape:
    values = 128 * value_heads
    channels = 128 * (32 + value_heads)
    delta = {"attn_qkv.weight": (channels, hidden), "attn_gate.weight": (values, hidden)}
    delta |= {f"ssm_{part}.weight": (value_heads, hidden) for part in ("alpha", "beta")}
    delta |= {"ssm_conv1d.weight": (channels, 4), "ssm_a": (value_heads,), "ssm_dt.bias": (value_heads,)}
    delta |= {"ssm_out.weight": (hidden, values)} | norms(128, "ssm_norm") | norms(hidden, "attn_norm")
    full = attention(hidden, heads, 2, 256, gated=True) | norms(256, "attn_q_norm", "attn_k_norm")
    layers = [one | mlps | norms(hidden, "post_attention_norm") for one in [delta, delta, delta, full] * (depth // 4)]
    ssm = {"conv_kernel": 4, "inner_size": values, "state_size": 128, "time_step_rank": value_heads, "group_count": 16}
    keys = keys | {f"ssm.{key}": value for key, value in ssm.items()}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return Shape(name, hidden, layers, sizes(heads, 2, 256, 3584) | keys)


def gemma4(hidden: int, heads: int, kv_heads: list[int], local: list[bool], widths: list[int], sharing: int) -> Shape:
    layers = []
    for index, size in enumerate(256 if flag else 512 for flag in local):
        parts = "q" if index >= len(local) - sharing else "qkv" if sharing or local[index] else "qk"
        layer = attention(hidden, heads, kv_heads[index], size, parts) | mlp(hidden, widths[index])
        layer |= norms(size, *(f"attn_{part}_norm" for part in parts[:2])) | norms(1, "layer_output_scale")
        layers.append(layer | norms(hidden, "ffn_norm", "post_attention_norm", "post_ffw_norm"))
    keys = {"key_length_swa": 256, "value_length_swa": 256, "shared_kv_layers": sharing}
    keys = {f"attention.{key}": value for key, value in (keys | {"sliding_window_pattern": local}).items()}
    keys |= {"attention.sliding_window": 512, "rope.dimension_count_swa": 256, "embedding_length_per_layer_input": 0}
    return Shape("gemma4", hidden, layers, sizes(heads, kv_heads, 512, widths) | keys, norms(256, "rope_freqs"))


def gemma4_e2b() -> Shape:
    shape = gemma4(1536, 8, [1] * 35, ([True] * 4 + [False]) * 7, [6144] * 15 + [12288] * 20, sharing=20)
    more = {"inp_gate.weight": (256, 1536), "proj.weight": (1536, 256)} | norms(1536, "post_norm")
    outer = {"per_layer_token_embd.weight": (VOCABULARY, 35 * 256), "per_layer_model_proj.weight": (35 * 256, 1536)}
    return shape._replace(
        layers=[layer | more for layer in shape.layers],
        keys=shape.keys | {"embedding_length_per_layer_input": 256},
        outer=shape.outer | outer | norms(256, "per_layer_proj_norm"),
    )


def gemma4_moe() -> Shape:
    shape = gemma4(2816, 16, [8] * 5 + [2], [True] * 5 + [False], [2112] * 6, sharing=0)
    more = {"ffn_gate_up_exps.weight": (128, 1408, 2816), "ffn_down_exps.weight": (128, 2816, 704)}
    more |= {"ffn_gate_inp.weight": (128, 2816), "ffn_gate_inp.scale": (2816,), "ffn_down_exps.scale": (128,)}
    more |= norms(2816, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    return shape._replace(layers=[layer | more for layer in shape.layers], keys=shape.keys | experts(128, 8, 704))


def gpt_oss() -> Shape:
    layer = attention(2880, 64, 8, 64) | routed(2880, 2880, 32)
    layer |= {name.replace("weight", "bias"): shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    layer |= norms(2880, "post_attention_norm") | norms(64, "attn_sinks")
    keys = sizes(64, 8, 64, 2880) | experts(32, 4, 2880) | {"attention.sliding_window": 128}
    return Shape("gpt-oss", 2880, [layer] * 4, keys, expert_type="MXFP4")


MINISTRAL = {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 16384}
MINISTRAL |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.yarn_log_multiplier": 1.0}
LFM2_HEADS = [8 * (index in (2, 5, 8, 10, 12, 14)) for index in range(16)]
LFM2_EXPERTS = [routed(2048, 1792, 32) | {"exp_probs_b.bias": (32,)}] * 8
QWEN_EXPERTS = experts(256, 8, 512, expert_shared_feed_forward_length=512)
SHAPES = {
    "SmolLM3-3B": llama_like("smollm3", 2048, 16, 4, 11008, 8, {}),
    "Phi-4-mini": phi(),
    "Ministral-3-3B": llama_like("mistral3", 3072, 32, 8, 9216, 8, MINISTRAL),
    "Qwen1.5-MoE-A2.7B": qwen2_moe(),
    "GLM-4.5-Air": glm(),
    "LFM2-1.2B": lfm2("lfm2", LFM2_HEADS, [mlp(2048, 8192)] * 16, 8192, {}),
    "LFM2-8B-A1B": lfm2("lfm2moe", [8, 0, 0, 0] * 2, LFM2_EXPERTS, 7168, experts(32, 4, 1792, expert_gating_func=2)),
    "Qwen3.5-0.8B": qwen35("qwen35", 1024, 8, 16, 24, mlp(1024, 3584), {}),
    "Qwen3.5-35B-A3B": qwen35("qwen35moe", 2048, 16, 32, 4, routed(2048, 512, 256, 512), QWEN_EXPERTS),
    "gemma-4-E2B": gemma4_e2b(),
    "gemma-4-26B-A4B": gemma4_moe(),
    "gpt-oss-20b": gpt_oss(),
}


def write(shape: Shape, path: Path) -> Path:
    """Write Q4_0 matrices, with routers, convolutions and vectors in floats."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, shape.architecture)
    keys = {"block_count": len(shape.layers), "embedding_length": shape.hidden, "context_length": 32768}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "vocab_size": VOCABULARY} | shape.keys
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    writer.add_tokenizer_model("none")
    writer.add_token_list(list(map(str, range(VOCABULARY))))
    final_norm = "token_embd_norm" if shape.architecture.startswith("lfm2") else "output_norm"
    tensors = dict.fromkeys(("token_embd.weight", "output.weight"), (VOCABULARY, shape.hidden))
    tensors |= norms(shape.hidden, final_norm) | shape.outer
    tensors |= {f"blk.{index}.{name}": one for index, layer in enumerate(shape.layers) for name, one in layer.items()}
    for name, dimensions in tensors.items():
        noise = rng.normal(0, SPREAD, (POOL, 32)).astype(np.float32)
        if len(dimensions) > 1 and not any(part in name for part in ("ffn_gate_inp", "conv.conv", "conv1d", "bias")):
            kind = gguf.GGMLQuantizationType[shape.expert_type if "_exps" in name else "Q4_0"]
            blocks = np.resize(
                gguf.quantize(noise, kind), (math.prod(dimensions) // 32, gguf.GGML_QUANT_SIZES[kind][1])
            )
            writer.add_tensor(name, blocks.reshape(*dimensions[:-1], -1), raw_dtype=kind)
        else:
            centre = next((value for part, value in CENTRES.items() if part in name), 0)
            writer.add_tensor(name, np.resize(noise + np.float32(centre), dimensions))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
