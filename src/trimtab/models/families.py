"""The one table of model families: what a checkpoint, a GGUF, the engine and a LiteRT graph need to know of each.

Paths are those of transformers' modules. Names on disk are not here, because transformers' own loading rules map them.
Nor are a router's companions, or the config keys that depend on a layer's position: `checkpoint/layer.py` and
`checkpoint/config.py` have one rule for all families.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from trimtab.errors import InputError
from trimtab.models.source import Source

# Of these, whichever a layer has read the output of its first norm.
ATTENTION_IN = (
    *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj", "attn.c_attn"),
    *("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", "conv.in_proj"),
    *("linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
)
HEADS, KV_HEADS = "num_attention_heads", "num_key_value_heads"
QK_NORMS = ("q_norm", "k_norm")
QKV_BIASES = ("attn_q", "attn_k", "attn_v")
ALL_BIASES = (*QKV_BIASES, "attn_output", "ffn_gate", "ffn_up", "ffn_down")


class Architecture(NamedTuple):
    """How llama.cpp, and so the engine, runs a GGUF whose `general.architecture` is `name`."""

    name: str
    rotates_halves: bool = True  # NeoX RoPE. Otherwise neighbours rotate, and the export permutes Q and K to match
    biases: tuple[str, ...] = ()  # the matrices whose biases llama.cpp loads
    norms: tuple[str, ...] = ()  # besides the two that every layer has
    norms_heads_apart: bool = True  # the Q and K norms act on each head, and not on all heads together
    renormalizes: bool = True  # the chosen experts' gates are scaled to sum to 1
    gemma: bool = False  # GELU, a scaled embedding, and sliding-window layers
    assumes: tuple[tuple[str, object], ...] = ()  # config values for which GGUF has no key
    full_width: tuple[str, ...] = ()  # the head counts for which count x head_dim must be the hidden size


@dataclass(frozen=True)
class Family:
    """What sets one `model_type` apart from Llama."""

    gguf: Architecture | None = None  # None if it is neither exported nor run
    litert_norm_offset: int | None = None  # what RMSNorm adds to its weight. None if it has no LiteRT graph
    # Paths inside a layer.
    attention_norm: str = "input_layernorm"
    mlp: str = "mlp"
    norm_after_mlp: str | None = None
    # Paths inside the MLP.
    mlp_in: tuple[str, ...] = ("gate_proj", "up_proj")
    mlp_out: str = "down_proj"
    activation: str | None = "act_fn"  # None where it is SiLU, and no module
    router: str = "gate"
    # Config keys.
    width_key: str = "intermediate_size"  # of an expert, where there are experts
    residual_scale_key: str | None = None  # multiplies what attention and the MLP add to the stream
    # Traits.
    transposed: bool = False  # the MLP's matrices are stored [inputs, outputs]
    interleaved: bool = False  # gate and up alternate in one matrix
    several_streams: bool = False  # a layer mixes parallel residual streams
    softmax_gates: bool = False  # gate weights are an unscaled softmax, through which repair can refit the router
    selection_bias: str | None = None  # a tensor that can bar an expert without touching the others' gates

    @property
    def adds_mlp(self) -> bool:
        """Say whether the MLP's output joins the residual stream linearly, so that it can mend drift."""
        return not (self.norm_after_mlp or self.several_streams)


LLAMA = Architecture("llama", rotates_halves=False, biases=ALL_BIASES)
GEMMA3 = Architecture(
    "gemma3",
    norms=(*QK_NORMS, "post_attention_norm", "post_mlp_norm"),
    gemma=True,
    assumes=(("attn_logit_softcapping", None), ("use_bidirectional_attention", False)),
)
OLMOE = Architecture(
    "olmoe",
    norms=QK_NORMS,
    norms_heads_apart=False,
    renormalizes=False,
    assumes=(("norm_topk_prob", False), ("clip_qkv", None)),
    full_width=(HEADS, KV_HEADS),
)

GEMMA = Family(norm_after_mlp="post_feedforward_layernorm")
GRANITE = Family(LLAMA._replace(name="granite"), residual_scale_key="residual_multiplier")
QWEN_MOE = Family(width_key="moe_intermediate_size", softmax_gates=True)
DEEPSEEK = Family(width_key="moe_intermediate_size", selection_bias="gate.e_score_correction_bias")

FAMILIES = {
    "deepseek_v2": replace(DEEPSEEK, selection_bias=None),
    "deepseek_v3": DEEPSEEK,
    "deepseek_v4": replace(DEEPSEEK, several_streams=True),
    # It has a bias, but adds it after a softmax over all experts, which one more expert would change.
    "ernie4_5_moe": QWEN_MOE,
    "gemma2": GEMMA,
    "gemma3": replace(GEMMA, gguf=GEMMA3),
    "gemma3_text": replace(GEMMA, gguf=GEMMA3),
    "glm4_moe": DEEPSEEK,
    "gpt2": Family(
        attention_norm="ln_1",
        mlp_in=("c_fc",),
        mlp_out="c_proj",
        activation="act",
        width_key="n_inner",
        transposed=True,
    ),
    "gpt_oss": Family(
        softmax_gates=True, router="router", transposed=True, interleaved=True, selection_bias="router.bias"
    ),
    "granite": GRANITE,
    "granitemoe": replace(
        GRANITE, gguf=LLAMA._replace(name="granitemoe"), mlp="block_sparse_moe", router="router", softmax_gates=True
    ),
    "lfm2_moe": Family(
        attention_norm="operator_norm",
        mlp="feed_forward",
        mlp_in=("w1", "w3"),
        mlp_out="w2",
        activation=None,
        width_key="moe_intermediate_size",
        selection_bias="expert_bias",
    ),
    "llama": Family(LLAMA, litert_norm_offset=0),
    "minimax_m2": Family(selection_bias="e_score_correction_bias"),
    "mistral": Family(LLAMA, litert_norm_offset=0),
    "mixtral": Family(LLAMA, softmax_gates=True),
    "olmoe": Family(OLMOE, softmax_gates=True),
    "phi3": Family(mlp_in=("gate_up_proj",), activation="activation_fn"),
    "qwen2": Family(Architecture("qwen2", biases=QKV_BIASES, full_width=(HEADS,)), litert_norm_offset=0),
    "qwen2_moe": QWEN_MOE,
    "qwen3": Family(Architecture("qwen3", norms=QK_NORMS), litert_norm_offset=0),
    "qwen3_5": Family(),
    "qwen3_5_moe": QWEN_MOE,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_5_text": Family(litert_norm_offset=1),
    "qwen3_moe": replace(QWEN_MOE, gguf=Architecture("qwen3moe", norms=QK_NORMS, assumes=(("norm_topk_prob", True),))),
    "qwen3_next": QWEN_MOE,
    "smollm3": Family(),
}
ARCHITECTURES = {family.gguf.name: family.gguf for family in FAMILIES.values() if family.gguf}


def family_of(source: Source) -> Family:
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"{source.name} is of type {model_type!r}, which is not supported; use {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]
