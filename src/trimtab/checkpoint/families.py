"""How the supported architectures differ, as one table. Paths are those of transformers' modules.

Names on disk are not here: transformers' own loading rules map them. Nor are a router's companions, or the config
keys that depend on a layer's position: `layer.py` and `config.py` have one rule for all families.
"""

from dataclasses import dataclass, replace

from trimtab.errors import InputError
from trimtab.hub.source import Source

# Of these, whichever a layer has read the output of its first norm.
ATTENTION_IN = (
    *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj", "attn.c_attn"),
    *("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", "conv.in_proj"),
    *("linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
)


@dataclass(frozen=True)
class Family:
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
        """Whether the MLP's output joins the residual stream linearly, so that it can mend drift."""
        return not (self.norm_after_mlp or self.several_streams)


LLAMA = Family()
GEMMA = Family(norm_after_mlp="post_feedforward_layernorm")
GRANITE = Family(residual_scale_key="residual_multiplier")
MIXTRAL = Family(softmax_gates=True)
QWEN_MOE = Family(width_key="moe_intermediate_size", softmax_gates=True)
DEEPSEEK = Family(width_key="moe_intermediate_size", selection_bias="gate.e_score_correction_bias")

FAMILIES = {
    "deepseek_v2": replace(DEEPSEEK, selection_bias=None),
    "deepseek_v3": DEEPSEEK,
    "deepseek_v4": replace(DEEPSEEK, several_streams=True),
    # It has a bias, but adds it after a softmax over all experts, which one more expert would change.
    "ernie4_5_moe": QWEN_MOE,
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "glm4_moe": DEEPSEEK,
    "gpt2": Family(
        attention_norm="ln_1",
        mlp_in=("c_fc",),
        mlp_out="c_proj",
        activation="act",
        width_key="n_inner",
        transposed=True,
    ),
    "gpt_oss": replace(MIXTRAL, router="router", transposed=True, interleaved=True, selection_bias="router.bias"),
    "granite": GRANITE,
    "granitemoe": replace(GRANITE, mlp="block_sparse_moe", router="router", softmax_gates=True),
    "lfm2_moe": Family(
        attention_norm="operator_norm",
        mlp="feed_forward",
        mlp_in=("w1", "w3"),
        mlp_out="w2",
        activation=None,
        width_key="moe_intermediate_size",
        selection_bias="expert_bias",
    ),
    "llama": LLAMA,
    "minimax_m2": Family(selection_bias="e_score_correction_bias"),
    "mistral": LLAMA,
    "mixtral": MIXTRAL,
    "olmoe": MIXTRAL,
    "phi3": Family(mlp_in=("gate_up_proj",), activation="activation_fn"),
    "qwen2": LLAMA,
    "qwen2_moe": QWEN_MOE,
    "qwen3": LLAMA,
    "qwen3_5": LLAMA,
    "qwen3_5_moe": QWEN_MOE,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_5_text": LLAMA,
    "qwen3_moe": QWEN_MOE,
    "qwen3_next": QWEN_MOE,
    "smollm3": LLAMA,
}


def family_of(source: Source) -> Family:
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"{source.name} is of type {model_type!r}, which is not supported; use {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]
