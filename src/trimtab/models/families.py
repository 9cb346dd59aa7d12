"""The one table of model families: what a checkpoint, a GGUF, the engine and a LiteRT graph need to know of each.

Paths are those of transformers' modules. Names on disk are not here, because transformers' own loading rules map them.
Nor are a router's companions, GGUF's usual names and keys, or the config keys that depend on a layer's position:
`checkpoint/` has one rule for each of those, for all families.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trimtab.errors import InputError
from trimtab.models.source import Source

HEADS, KV_HEADS = "num_attention_heads", "num_key_value_heads"
QK_NORMS = ("q_norm", "k_norm")
QKV_BIASES = ("attn_q", "attn_k", "attn_v")
ALL_BIASES = (*QKV_BIASES, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
SILU, GELU = ("hidden_act", "silu"), ("hidden_activation", "gelu_pytorch_tanh")
PARTIAL = "partial_rotary_factor"


class Architecture(NamedTuple):
    """How llama.cpp, and so the engine, runs a GGUF whose `general.architecture` is `name`."""

    name: str
    rotates_halves: bool = True  # NeoX RoPE. Otherwise neighbours rotate
    norms: tuple[str, ...] = ()  # besides the two that every layer has
    norms_heads_apart: bool = True  # the Q and K norms act on each head, and not on all heads together
    renormalizes: bool = True  # the chosen experts' gates are scaled to sum to 1
    gemma: bool = False  # GELU, a scaled embedding, and sliding-window layers
    engine_lacks: str | None = None  # the operation for want of which the engine refuses it
    # How a checkpoint becomes such a file.
    permutes: bool = False  # transformers rotates halves where llama.cpp does not, so Q and K are permuted
    roles: tuple[tuple[str, str], ...] = ()  # modules, and their names in GGUF where those are not the usual ones
    norm_offset: int = 0  # what transformers' RMSNorm adds to its weight, and llama.cpp's does not
    needs_head: bool = False  # llama.cpp does not fall back to the embedding
    # What it can express.
    biases: tuple[str, ...] = ()  # the matrices whose biases llama.cpp loads
    rope: tuple[str, ...] = ()  # RoPE's parameters and types, besides the usual ones
    windows: bool = False  # local layers. Otherwise llama.cpp ignores a sliding window
    periodic: bool = False  # llama.cpp tells a layer's kind by its number
    leading_dense: bool = False  # dense layers before the routed ones
    assumes: tuple[tuple[str, object], ...] = (SILU,)  # config values for which GGUF has no key
    full_width: tuple[str, ...] = ()  # the head counts for which count x head_dim must be the hidden size


@dataclass(frozen=True)
class Family:
    """What sets one `model_type` apart from Llama."""

    gguf: Architecture | None = None  # None if it is neither exported nor run
    litert_norm_offset: int | None = None  # what RMSNorm adds to its weight. None if it has no LiteRT graph
    # Paths inside a layer.
    attention_norm: str = "input_layernorm"
    mlp: str = "mlp"  # or the block of experts, which is "" where the layer itself holds them
    norm_after_mlp: str | None = None
    # Paths inside the MLP.
    mlp_in: tuple[str, ...] = ("gate_proj", "up_proj")
    mlp_out: str = "down_proj"
    activation: str | None = "act_fn"  # None where it is SiLU, and no module
    router: str = "gate"
    shared: str | None = "shared_experts"  # a shared expert that takes its width from the routed ones'
    selection_bias: str | None = None  # a tensor that can bar an expert without touching the others' gates
    # Config keys.
    width_key: str = "intermediate_size"  # of an expert, where there are experts
    residual_scale_key: str | None = None  # multiplies what attention and the MLP add to the stream
    # Traits.
    transposed: bool = False  # the MLP's matrices are stored [inputs, outputs]
    interleaved: bool = False  # gate and up alternate in one matrix
    plain_residual: bool = True  # the MLP's output, past `norm_after_mlp`, is added to one stream as the last step
    softmax_gates: bool = False  # gate weights are an unscaled softmax, through which repair can refit the router
    gates_inputs: bool = False  # the gate scales an expert's input, and not its output
    router_reads_apart: bool = False  # the router and any shared expert do not read what the routed experts read
    # Where one `model_type` covers unlike models, the first whose test a config passes stands in for this row.
    variants: tuple[tuple[Callable[[Any], object], "Family"], ...] = ()

    @property
    def adds_mlp(self) -> bool:
        """Say whether the MLP's output joins the residual stream linearly, so that it can mend drift."""
        return self.plain_residual and not self.norm_after_mlp

    def in_mlp(self, path: str | None) -> str:
        """Return the path from the layer to something inside its MLP."""
        return f"{self.mlp}.{path}".lstrip(".")

    def variant_for(self, config: Any) -> "Family":
        return next((family for applies, family in self.variants if applies(config)), self)


POST_NORM = (("post_attention_layernorm", "post_attention_norm"),)
LLAMA = Architecture("llama", rotates_halves=False, permutes=True, biases=ALL_BIASES)
MISTRAL3 = LLAMA._replace(name="mistral3", rope=("mscale", "beta_fast", "beta_slow"))
SMOLLM3 = LLAMA._replace(name="smollm3", biases=(), periodic=True)
PHI3 = Architecture("phi3", rope=(PARTIAL, "longrope", "attention_factor"), full_width=(HEADS,))
QWEN2 = Architecture("qwen2", biases=QKV_BIASES, full_width=(HEADS,))
QWEN2_MOE = QWEN2._replace(name="qwen2moe", needs_head=True, assumes=(SILU, ("norm_topk_prob", False)))
QWEN3_MOE = Architecture("qwen3moe", norms=QK_NORMS, assumes=(SILU, ("norm_topk_prob", True)))
QWEN35 = Architecture("qwen35", roles=POST_NORM, norm_offset=1, rope=(PARTIAL,), periodic=True)
GLM4_MOE = Architecture("glm4moe", roles=POST_NORM, biases=QKV_BIASES, rope=(PARTIAL,), leading_dense=True)
LFM2 = Architecture("lfm2", roles=(("output_norm", "token_embd_norm"),), assumes=(), full_width=(HEADS,))
LFM2_MOE = LFM2._replace(
    name="lfm2moe",
    leading_dense=True,
    assumes=(("norm_topk_prob", True), ("use_expert_bias", True), ("routed_scaling_factor", 1)),
)
GEMMA3 = Architecture(
    "gemma3",
    norms=(*QK_NORMS, "post_attention_norm", "post_mlp_norm"),
    gemma=True,
    roles=POST_NORM,
    norm_offset=1,
    windows=True,
    periodic=True,
    assumes=(GELU, ("attn_logit_softcapping", None), ("use_bidirectional_attention", False)),
)
GEMMA4 = Architecture(
    "gemma4", roles=POST_NORM, rope=(PARTIAL, "proportional"), windows=True, assumes=(GELU, ("attention_bias", False))
)
GPT_OSS = Architecture(
    "gpt-oss",
    roles=POST_NORM,
    needs_head=True,
    biases=(*ALL_BIASES, "ffn_gate_inp"),
    rope=("truncate",),
    windows=True,
    periodic=True,
    assumes=(("swiglu_limit", 7), ("attention_bias", True)),
)
OLMOE = Architecture(
    "olmoe",
    norms=QK_NORMS,
    norms_heads_apart=False,
    renormalizes=False,
    needs_head=True,
    assumes=(SILU, ("norm_topk_prob", False), ("clip_qkv", None)),
    full_width=(HEADS, KV_HEADS),
)
DEEPSEEK2 = Architecture(
    "deepseek2", rotates_halves=False, engine_lacks="latent attention", rope=("mscale",), leading_dense=True
)
GRANITE_HYBRID = LLAMA._replace(
    name="granitehybrid",
    engine_lacks="Mamba-2",
    biases=(*ALL_BIASES, "ssm_conv1d"),
    assumes=(SILU, ("mamba_expand", 2)),
)
NEMOTRON_H = GRANITE_HYBRID._replace(
    name="nemotron_h", assumes=(("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu"))
)
LLAMA4 = Architecture(
    "llama4",
    rotates_halves=False,
    engine_lacks="attention in chunks",
    periodic=True,
    assumes=(SILU, ("attention_chunk_size", 8192), ("attn_temperature_tuning", True), ("attn_scale", 0.1)),
)

GEMMA = Family(norm_after_mlp="post_feedforward_layernorm")
GRANITE = Family(LLAMA._replace(name="granite"), residual_scale_key="residual_multiplier")
GRANITE_MOE = replace(GRANITE, mlp="block_sparse_moe", router="router", softmax_gates=True)
GRANITE_4 = replace(
    GRANITE,
    mlp="shared_mlp",
    mlp_in=("input_linear",),
    mlp_out="output_linear",
    activation="activation",
    width_key="shared_intermediate_size",
)
QWEN_MOE = Family(width_key="moe_intermediate_size", softmax_gates=True)
DEEPSEEK = Family(width_key="moe_intermediate_size", selection_bias="gate.e_score_correction_bias")
LFM = Family(
    LFM2, attention_norm="operator_norm", mlp="feed_forward", mlp_in=("w1", "w3"), mlp_out="w2", activation=None
)
NEMOTRON = Family(NEMOTRON_H, attention_norm="norm", mlp="mixer", mlp_in=("up_proj",), shared=None)
NEMOTRON_MOE = replace(
    NEMOTRON,
    gguf=NEMOTRON_H._replace(name="nemotron_h_moe"),
    width_key=DEEPSEEK.width_key,
    selection_bias=DEEPSEEK.selection_bias,
)
GEMMA_4 = replace(GEMMA, gguf=GEMMA4, plain_residual=False)
GEMMA_4_MOE = replace(GEMMA_4, mlp="", router="router.proj", width_key="moe_intermediate_size", router_reads_apart=True)
LLAMA_4 = Family(
    LLAMA4,
    mlp="feed_forward",
    activation="activation_fn",
    router="router",
    shared="shared_expert",
    transposed=True,
    gates_inputs=True,
    router_reads_apart=True,
)

FAMILIES = {
    "deepseek_v2": replace(DEEPSEEK, gguf=DEEPSEEK2, selection_bias=None),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), replace(DEEPSEEK, gguf=DEEPSEEK2)),
    "deepseek_v4": replace(DEEPSEEK, plain_residual=False),
    # It has a bias, but adds it after a softmax over all experts, which one more expert would change.
    "ernie4_5_moe": QWEN_MOE,
    "gemma2": GEMMA,
    **dict.fromkeys(("gemma3", "gemma3_text"), replace(GEMMA, gguf=GEMMA3)),
    **dict.fromkeys(
        ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        replace(GEMMA_4, variants=((lambda config: getattr(config, "enable_moe_block", False), GEMMA_4_MOE),)),
    ),
    "glm4_moe": replace(DEEPSEEK, gguf=GLM4_MOE),
    "gpt2": Family(
        attention_norm="ln_1",
        mlp_in=("c_fc",),
        mlp_out="c_proj",
        activation="act",
        width_key="n_inner",
        transposed=True,
    ),
    "gpt_oss": Family(
        GPT_OSS, softmax_gates=True, router="router", transposed=True, interleaved=True, selection_bias="router.bias"
    ),
    "granite": GRANITE,
    "granitemoe": replace(GRANITE_MOE, gguf=LLAMA._replace(name="granitemoe")),
    "granitemoehybrid": replace(
        GRANITE_4,
        variants=(
            (lambda config: config.num_local_experts, replace(GRANITE_MOE, gguf=GRANITE_HYBRID)),
            (lambda config: "linear_attention" in config.layer_types, replace(GRANITE_4, gguf=GRANITE_HYBRID)),
        ),
    ),
    "lfm2": LFM,
    "lfm2_moe": replace(LFM, gguf=LFM2_MOE, width_key="moe_intermediate_size", selection_bias="expert_bias"),
    "llama": Family(LLAMA, litert_norm_offset=0),
    **dict.fromkeys(("llama4", "llama4_text"), LLAMA_4),
    "minimax_m2": Family(selection_bias="e_score_correction_bias"),
    "mistral": Family(LLAMA, litert_norm_offset=0),
    **dict.fromkeys(("mistral3", "ministral3"), Family(MISTRAL3)),
    "mixtral": Family(LLAMA, softmax_gates=True),
    "nemotron_h": replace(NEMOTRON, variants=((lambda config: "moe" in config.layer_types, NEMOTRON_MOE),)),
    "olmoe": Family(OLMOE, softmax_gates=True),
    "phi3": Family(PHI3, mlp_in=("gate_up_proj",), activation="activation_fn"),
    "qwen2": Family(QWEN2, litert_norm_offset=0),
    "qwen2_moe": replace(QWEN_MOE, gguf=QWEN2_MOE),
    "qwen3": Family(Architecture("qwen3", norms=QK_NORMS), litert_norm_offset=0),
    "qwen3_5": Family(QWEN35),
    "qwen3_5_text": Family(QWEN35, litert_norm_offset=1),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), replace(QWEN_MOE, gguf=QWEN35._replace(name="qwen35moe"))),
    "qwen3_moe": replace(QWEN_MOE, gguf=QWEN3_MOE),
    "qwen3_next": QWEN_MOE,
    "smollm3": Family(SMOLLM3),
}
ARCHITECTURES = {
    family.gguf.name: family.gguf
    for row in FAMILIES.values()
    for family in (row, *(variant for _, variant in row.variants))
    if family.gguf
}


def family_of(source: Source) -> Family:
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"{source.name} is of type {model_type!r}, which is not supported: trimtab has no row for it in its table "
            f"of families. llama.cpp's converter may take it. The types that work here are {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
