"""What the engine must know of a GGUF architecture that the file does not say. llama.cpp assumes the same."""

from typing import Literal, NamedTuple

QK_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")
POST_NORMS = ("post_attention_norm.weight", "post_ffw_norm.weight")
SHARED_EXPERT, SHARED_GATE = "ffn_down_shexp.weight", "ffn_gate_inp_shexp.weight"
SELECTION_BIAS, EXPERT_SCALES = "exp_probs_b.bias", "ffn_down_exps.scale"
SINKS, OUTPUT_SCALE = "attn_sinks.weight", "layer_output_scale.weight"

# Converters write these keys for many architectures, and llama.cpp reads them for only a few.
YARN_KEYS = tuple(f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "log_multiplier"))
ROUTER_KEYS = ("expert_gating_func", "expert_weights_scale", "expert_weights_norm", "expert_group_count")
LOCAL_KEYS = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")


class Traits(NamedTuple):
    """What sets an architecture apart from Llama."""

    needs: tuple[str, ...] = ()  # further tensors, in each layer that has a place for them
    allows: tuple[str, ...] = ()  # those that a layer may lack
    keys: tuple[str, ...] = ()  # keys that mean nothing to an architecture that does not list them
    by_layer: tuple[str, ...] = ()  # the counts that may differ from layer to layer
    mlp_norm: str = "ffn_norm"
    final_norm: str = "output_norm"
    activation: Literal["SILU", "GELU", "CLAMPED_SILU"] = "SILU"
    recurrence: Literal["SHORT_CONV", "DELTA_NET"] | None = None  # in the layers that have no attention
    # Attention.
    window_period: int | None = None  # the last layer of each period is global. 0: all are local. None: none is
    nope_period: int = 0  # the last layer of each period has no rotation
    norms_heads_apart: bool = True  # the Q and K norms act on each head, and not on all heads together
    gates_attention: bool = False  # each query head is followed by a gate for its output
    norms_values: bool = False  # and then the scores are not scaled, and the keys stand in for missing values
    gemma: bool = False  # the embedding is scaled, and local layers have an unscaled RoPE of their own
    # Experts.
    sigmoid: bool = False  # the router's, unless the file names another function
    renormalizes: bool = True  # the chosen experts' gates are scaled to sum to 1
    beside_dense: bool = False  # the dense MLP stays, and it, the router and the experts each have their own norms


GEMMA3 = Traits(needs=(*QK_NORMS, *POST_NORMS), activation="GELU", window_period=6, gemma=True)
LFM2 = Traits(
    needs=QK_NORMS,
    keys=("attention.causal",),
    by_layer=("attention.head_count_kv",),
    final_norm="token_embd_norm",
    recurrence="SHORT_CONV",
)
QWEN35 = Traits(needs=QK_NORMS, mlp_norm="post_attention_norm", recurrence="DELTA_NET", gates_attention=True)

TRAITS = {
    "gemma3": GEMMA3,
    "gemma4": GEMMA3._replace(
        allows=(OUTPUT_SCALE, EXPERT_SCALES),
        keys=(*LOCAL_KEYS, "attention.shared_kv_layers", "embedding_length_per_layer_input"),
        by_layer=("attention.head_count", "attention.head_count_kv", "feed_forward_length"),
        norms_values=True,
        beside_dense=True,
    ),
    "glm4moe": Traits(
        needs=(SELECTION_BIAS,),
        allows=(*QK_NORMS, SHARED_EXPERT),
        keys=ROUTER_KEYS,
        mlp_norm="post_attention_norm",
        sigmoid=True,
        renormalizes=False,
    ),
    "gpt-oss": Traits(needs=(SINKS,), mlp_norm="post_attention_norm", activation="CLAMPED_SILU", window_period=2),
    "granite": Traits(keys=("rope.scaling.finetuned",)),
    "granitemoe": Traits(keys=("rope.scaling.finetuned",)),
    "lfm2": LFM2._replace(window_period=0),
    "lfm2moe": LFM2._replace(needs=(*QK_NORMS, SELECTION_BIAS), keys=(*LFM2.keys, "expert_gating_func")),
    "llama": Traits(),
    "mistral3": Traits(keys=(*YARN_KEYS, "attention.temperature_scale")),
    "olmoe": Traits(needs=QK_NORMS, norms_heads_apart=False, renormalizes=False),
    "phi3": Traits(),
    "qwen2": Traits(),
    "qwen2moe": Traits(needs=(SHARED_EXPERT, SHARED_GATE), renormalizes=False),
    "qwen3": Traits(needs=QK_NORMS),
    "qwen35": QWEN35,
    "qwen35moe": QWEN35._replace(needs=(*QK_NORMS, SHARED_EXPERT, SHARED_GATE)),
    "qwen3moe": Traits(needs=QK_NORMS),
    "smollm3": Traits(nope_period=4),
}
PARTICULAR_KEYS = {key for traits in TRAITS.values() for key in traits.keys}
