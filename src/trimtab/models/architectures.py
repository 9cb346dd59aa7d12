"""The GGUF architectures that the table of families names: how each is written, and how the engine runs it."""

from typing import Literal, NamedTuple

HEADS = "num_attention_heads"
KV_HEADS = "num_key_value_heads"
PARTIAL = "partial_rotary_factor"
SILU = ("hidden_act", "silu")
GELU = ("hidden_activation", "gelu_pytorch_tanh")
QKV_BIASES = ("attn_q", "attn_k", "attn_v")
ALL_BIASES = (*QKV_BIASES, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
POST_NORM = (("post_attention_layernorm", "post_attention_norm"),)

QK_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")
POST_NORMS = ("post_attention_norm.weight", "post_ffw_norm.weight")
SHARED_EXPERT = "ffn_down_shexp.weight"
SHARED_GATE = "ffn_gate_inp_shexp.weight"
SELECTION_BIAS = "exp_probs_b.bias"
EXPERT_SCALES = "ffn_down_exps.scale"
SINKS = "attn_sinks.weight"
OUTPUT_SCALE = "layer_output_scale.weight"

# Converters write these keys for many architectures, and llama.cpp reads them for only a few.
YARN_KEYS = tuple(f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "log_multiplier"))
ROUTER_KEYS = ("expert_gating_func", "expert_weights_scale", "expert_weights_norm", "expert_group_count")
LOCAL_KEYS = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")


class Traits(NamedTuple):
    """What the engine must know of an architecture that the file does not say. llama.cpp assumes the same."""

    needs: tuple[str, ...] = ()  # further tensors, in each layer that has a place for them
    allows: tuple[str, ...] = ()  # those that a layer may lack
    keys: tuple[str, ...] = ()  # keys that mean nothing to an architecture that does not list them
    by_layer: tuple[str, ...] = ()  # the counts that may differ from layer to layer
    pre_norms: bool = True  # attention and the MLP read a norm of the stream, and not the stream itself
    mlp_norm: str = "ffn_norm"
    final_norm: str = "output_norm"
    activation: Literal["SILU", "GELU", "CLAMPED_SILU"] = "SILU"
    recurrence: Literal["SHORT_CONV", "DELTA_NET"] | None = None  # in the layers that have no attention
    groups_value_heads: bool = False  # a delta net's follow each other by key head, and do not take those in turn
    # Attention.
    window_period: int | None = None  # the last layer of each period is global. 0: all are local. None: none is
    nope_period: int = 0  # the last layer of each period has no rotation
    norms_heads_apart: bool = True  # the Q and K norms act on each head, and not on all heads together
    gates_attention: bool = False  # each query head is followed by a gate for its output
    norms_values: bool = False  # and then the scores are not scaled, and the keys stand in for missing values
    scales_local_rope: bool = True  # as the global layers' is
    gemma: bool = False  # the embedding is scaled, and local layers have an unscaled RoPE of their own
    # Experts.
    sigmoid: bool = False  # the router's, unless the file names another function
    renormalizes: bool = True  # the chosen experts' gates are scaled to sum to 1
    beside_dense: bool = False  # the dense MLP stays, and it, the router and the experts each have their own norms


class DraftLayout(NamedTuple):
    """Where a checkpoint has a multi-token prediction head, by the ends of names. `{depth}` is the model's."""

    blocks: tuple[tuple[str, str], ...]  # each with a module, by which a layer of the model's that is like it is found
    # The rest is named as in GGUF.
    eh_proj: str  # which joins a token's embedding to the model's last state
    enorm: str
    hnorm: str
    shared_head_norm: str


class Architecture(NamedTuple):
    """A value of `general.architecture`."""

    name: str
    traits: Traits = Traits()
    rotates_halves: bool = True  # NeoX RoPE. Otherwise neighbours rotate
    engine_lacks: str | None = None  # the operation for want of which the engine refuses it
    # How a checkpoint becomes such a file.
    permutes: bool = False  # transformers rotates halves where llama.cpp does not, so Q and K are permuted
    roles: tuple[tuple[str, str], ...] = ()  # modules, and their names in GGUF where those are not the usual ones
    norm_offset: int = 0  # what transformers' RMSNorm adds to its weight, and llama.cpp's does not
    needs_head: bool = False  # llama.cpp does not fall back to the embedding
    draft: DraftLayout | None = None  # if llama.cpp can draft from a head in the model's own file
    old_builds_skip_draft: bool = True  # b9222 does. Otherwise it refuses a file that has the head
    # What it can express.
    biases: tuple[str, ...] = ()  # the matrices whose biases llama.cpp loads
    rope: tuple[str, ...] = ()  # RoPE's parameters and types, besides the usual ones
    windows: bool = False  # local layers. Otherwise llama.cpp ignores a sliding window
    compresses: bool = False  # every layer is local, and some attend to compressed earlier tokens too
    periodic: bool = False  # llama.cpp tells a layer's kind by its number
    leading_dense: bool = False  # dense layers before the routed ones
    assumes: tuple[tuple[str, object], ...] = (SILU,)  # config values for which GGUF has no key
    full_width: tuple[str, ...] = ()  # the head counts for which count x head_dim must be the hidden size


QWEN_DRAFT = DraftLayout(
    (("mtp.layers.0", "self_attn"),), "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
)
DEEPSEEK_DRAFT = DraftLayout(
    (("layers.{depth}", "self_attn"),),
    *(f"layers.{{depth}}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")),
)
NEMOTRON_DRAFT = DraftLayout(
    (("mtp.layers.0", "mixer.q_proj"), ("mtp.layers.1", "mixer.experts")),
    *(f"mtp.layers.{name}" for name in ("0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm")),
)

LLAMA = Architecture("llama", rotates_halves=False, permutes=True, biases=ALL_BIASES)
GRANITE = LLAMA._replace(name="granite", traits=Traits(keys=("rope.scaling.finetuned",)))
GRANITE_MOE = GRANITE._replace(name="granitemoe")
MISTRAL3 = LLAMA._replace(
    name="mistral3",
    traits=Traits(keys=(*YARN_KEYS, "attention.temperature_scale")),
    rope=("mscale", "beta_fast", "beta_slow"),
)
SMOLLM3 = LLAMA._replace(name="smollm3", traits=Traits(nope_period=4), biases=(), periodic=True)
PHI3 = Architecture("phi3", rope=(PARTIAL, "longrope", "attention_factor"), full_width=(HEADS,))
OLMOE = Architecture(
    "olmoe",
    Traits(needs=QK_NORMS, norms_heads_apart=False, renormalizes=False),
    needs_head=True,
    assumes=(SILU, ("norm_topk_prob", False), ("clip_qkv", None)),
    full_width=(HEADS, KV_HEADS),
)
OLMO2 = Architecture(
    "olmo2",
    Traits(
        needs=(*QK_NORMS, *POST_NORMS),
        pre_norms=False,
        window_period=4,
        norms_heads_apart=False,
        scales_local_rope=False,
    ),
    roles=POST_NORM,
    needs_head=True,
    windows=True,
    periodic=True,
    full_width=(HEADS,),
)
MINIMAX_M2 = Architecture(
    "minimax-m2",
    Traits(needs=(*QK_NORMS, SELECTION_BIAS), keys=("expert_gating_func",), norms_heads_apart=False),
    needs_head=True,
    rope=(PARTIAL,),
)
QWEN2 = Architecture("qwen2", biases=QKV_BIASES, full_width=(HEADS,))
QWEN2_MOE = QWEN2._replace(
    name="qwen2moe",
    traits=Traits(needs=(SHARED_EXPERT, SHARED_GATE), renormalizes=False),
    needs_head=True,
    assumes=(SILU, ("norm_topk_prob", False)),
)
QWEN3 = Architecture("qwen3", Traits(needs=QK_NORMS))
QWEN3_MOE = QWEN3._replace(name="qwen3moe", assumes=(SILU, ("norm_topk_prob", True)))
QWEN3_VL = QWEN3._replace(name="qwen3vl")
QWEN3_VL_MOE = QWEN3._replace(name="qwen3vlmoe")
QWEN35 = Architecture(
    "qwen35",
    Traits(needs=QK_NORMS, mlp_norm="post_attention_norm", recurrence="DELTA_NET", gates_attention=True),
    roles=POST_NORM,
    norm_offset=1,
    draft=QWEN_DRAFT,
    rope=(PARTIAL,),
    periodic=True,
)
QWEN35_MOE = QWEN35._replace(
    name="qwen35moe", traits=QWEN35.traits._replace(needs=(*QK_NORMS, SHARED_EXPERT, SHARED_GATE))
)
QWEN3_NEXT = QWEN35_MOE._replace(
    name="qwen3next",
    traits=QWEN35_MOE.traits._replace(groups_value_heads=True),
    old_builds_skip_draft=False,
    assumes=(SILU, ("norm_topk_prob", True)),
)
GLM4_MOE = Architecture(
    "glm4moe",
    Traits(
        needs=(SELECTION_BIAS,),
        allows=(*QK_NORMS, SHARED_EXPERT),
        keys=ROUTER_KEYS,
        mlp_norm="post_attention_norm",
        sigmoid=True,
        renormalizes=False,
    ),
    roles=POST_NORM,
    draft=DEEPSEEK_DRAFT,
    biases=QKV_BIASES,
    rope=(PARTIAL,),
    leading_dense=True,
)
LFM2 = Architecture(
    "lfm2",
    Traits(
        needs=QK_NORMS,
        keys=("attention.causal",),
        by_layer=("attention.head_count_kv",),
        final_norm="token_embd_norm",
        recurrence="SHORT_CONV",
        window_period=0,
    ),
    assumes=(),
    full_width=(HEADS,),
)
LFM2_MOE = LFM2._replace(
    name="lfm2moe",
    traits=LFM2.traits._replace(
        needs=(*QK_NORMS, SELECTION_BIAS), keys=("attention.causal", "expert_gating_func"), window_period=None
    ),
    leading_dense=True,
    assumes=(("norm_topk_prob", True), ("use_expert_bias", True), ("routed_scaling_factor", 1)),
)
GEMMA3 = Architecture(
    "gemma3",
    Traits(needs=(*QK_NORMS, *POST_NORMS), activation="GELU", window_period=6, gemma=True),
    roles=POST_NORM,
    norm_offset=1,
    windows=True,
    periodic=True,
    assumes=(GELU, ("attn_logit_softcapping", None), ("use_bidirectional_attention", False)),
)
GEMMA4 = Architecture(
    "gemma4",
    GEMMA3.traits._replace(
        allows=(OUTPUT_SCALE, EXPERT_SCALES),
        keys=(*LOCAL_KEYS, "attention.shared_kv_layers", "embedding_length_per_layer_input"),
        by_layer=("attention.head_count", "attention.head_count_kv", "feed_forward_length"),
        norms_values=True,
        beside_dense=True,
    ),
    roles=POST_NORM,
    rope=(PARTIAL, "proportional"),
    windows=True,
    assumes=(GELU, ("attention_bias", False)),
)
GPT_OSS = Architecture(
    "gpt-oss",
    Traits(needs=(SINKS,), mlp_norm="post_attention_norm", activation="CLAMPED_SILU", window_period=2),
    roles=POST_NORM,
    needs_head=True,
    biases=(*ALL_BIASES, "ffn_gate_inp"),
    rope=("truncate",),
    windows=True,
    periodic=True,
    assumes=(("swiglu_limit", 7), ("attention_bias", True)),
)
DEEPSEEK2 = Architecture(
    "deepseek2",
    rotates_halves=False,
    engine_lacks="latent attention",
    draft=DEEPSEEK_DRAFT,
    old_builds_skip_draft=False,
    rope=("mscale",),
    leading_dense=True,
)
DEEPSEEK4 = Architecture(
    "deepseek4",
    rotates_halves=False,
    engine_lacks="compressed attention",
    roles=(
        *(("q_a_norm", "attn_q_a_norm"), ("kv_proj", "attn_kv"), ("kv_norm", "attn_kv_a_norm")),
        *(("o_a_proj", "attn_output_a"), ("o_b_proj", "attn_output_b")),
        *(("indexer.q_b_proj", "indexer.attn_q_b"), ("weights_proj", "indexer.proj")),
        *(
            (f"{module}.{part}", f"{stem}_compressor_{role}")
            for module, stem in (("compressor", "attn"), ("indexer", "indexer"))
            for part, role in (("kv_proj", "kv"), ("gate_proj", "gate"), ("kv_norm", "norm"))
        ),
    ),
    needs_head=True,
    rope=(PARTIAL, "attention_factor", "beta_fast", "beta_slow"),
    compresses=True,
    assumes=(
        *(SILU, ("scoring_func", "sqrtsoftplus"), ("hc_mult", 4)),
        ("compress_rates", {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}),
    ),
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
NEMOTRON_H_MOE = NEMOTRON_H._replace(name="nemotron_h_moe", draft=NEMOTRON_DRAFT, old_builds_skip_draft=False)
LLAMA4 = Architecture(
    "llama4",
    rotates_halves=False,
    engine_lacks="attention in chunks",
    periodic=True,
    assumes=(SILU, ("attention_chunk_size", 8192), ("attn_temperature_tuning", True), ("attn_scale", 0.1)),
)
