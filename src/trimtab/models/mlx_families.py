"""The families that the table of families names for MLX: how mlx-lm differs from transformers in each."""

from typing import NamedTuple

from trimtab.models import architectures
from trimtab.models.architectures import GELU, SILU


class MlxFamily(NamedTuple):
    """What sets a family apart in mlx-lm, from transformers' language model."""

    model_type: str | None = None
    wrapper: str = ""  # before every name. The config then has a `text_config`
    decoder: str = "model"
    experts: str = "mlp.switch_mlp"  # which are stacked
    expert_modules: tuple[tuple[str, str], ...] = ()  # by their roles, where they are not `gate_proj` and so on
    splits_mlp: str | None = None  # where the dense MLP is, if it has other modules than in transformers
    renamed: tuple[tuple[str, str], ...] = ()  # other parts of names inside a layer
    norm_offset: int = 0  # what transformers' RMSNorm adds to its weight, and mlx-lm's does not
    periodic: bool = False  # it tells a layer's kind by its number
    period_key: str | None = None  # for the period that ends in a global layer
    kinds: tuple[tuple[str, str], ...] = ()  # its words for kinds of layer, by transformers'
    defaults: tuple[tuple[str, object], ...] = ()  # for keys that it needs and transformers does not
    older_rope_keys: bool = True  # it reads those that transformers 5 joined into `rope_parameters`
    # What it can run.
    assumes: tuple[tuple[str, object], ...] = (SILU,)  # config values that it does not read
    windows: bool = False
    scales_rope: bool = True
    full_width: bool = False  # heads x head_dim must be the hidden size


LLAMA = MlxFamily()
WINDOWED = MlxFamily(windows=True)
FULL_WIDTH = MlxFamily(full_width=True)
PLAIN_ROPE = MlxFamily(scales_rope=False)
QWEN2_MOE = FULL_WIDTH._replace(
    scales_rope=False, assumes=(*architectures.QWEN2_MOE.assumes, ("mlp_only_layers", None), ("decoder_sparse_step", 1))
)
QWEN3_VL = MlxFamily("qwen3")
QWEN3_VL_MOE = PLAIN_ROPE._replace(model_type="qwen3_moe", defaults=(("norm_topk_prob", True),))
QWEN3_NEXT = MlxFamily(norm_offset=1, periodic=True, period_key="full_attention_interval")
QWEN35 = QWEN3_NEXT._replace(model_type="qwen3_5", wrapper="language_model.")
QWEN35_MOE = QWEN35._replace(model_type="qwen3_5_moe")
SPARSE_MOE = PLAIN_ROPE._replace(experts="block_sparse_moe.switch_mlp", renamed=(("mlp.", "block_sparse_moe."),))
MIXTRAL = SPARSE_MOE._replace(full_width=True)
MINIMAX_M2 = SPARSE_MOE._replace(defaults=(("shared_intermediate_size", 0),))
DEEPSEEK_V2 = MlxFamily(
    defaults=(("rope_scaling", {"type": "yarn", "factor": 1.0}),), assumes=(SILU, ("norm_topk_prob", False))
)
DEEPSEEK_V3 = MlxFamily(assumes=(SILU, ("rope_interleave", True)))
GRANITE = FULL_WIDTH._replace(
    kinds=(("full_attention", "attention"), ("linear_attention", "mamba")),
    defaults=(("position_embedding_type", "nope"),),
    assumes=(SILU, ("mamba_n_groups", 1)),
)
GRANITE_MOE = GRANITE._replace(experts="block_sparse_moe.switch_mlp", renamed=(("router.", "router.layer."),))
GRANITE_4 = GRANITE._replace(splits_mlp="mlp")
GEMMA3 = MlxFamily(
    periodic=True, period_key="sliding_window_pattern", assumes=architectures.GEMMA3.assumes, windows=True
)
GEMMA4 = MlxFamily(
    "gemma4_text",
    experts="experts.switch_glu",
    defaults=(("hidden_size_per_layer_input", 0), ("num_kv_shared_layers", 0), ("use_double_wide_mlp", False)),
    older_rope_keys=False,
    assumes=(GELU,),
    windows=True,
)
GPT_OSS = MlxFamily(experts="mlp.experts", assumes=architectures.GPT_OSS.assumes, windows=True)
LFM2 = FULL_WIDTH._replace(assumes=(), scales_rope=False)
LFM2_MOE = LFM2._replace(experts="feed_forward.switch_mlp", splits_mlp="feed_forward")
LLAMA4 = MlxFamily(
    "llama4",
    wrapper="language_model.",
    experts="feed_forward.experts",
    periodic=True,
    assumes=(SILU, ("no_rope_layer_interval", 4)),
)
NEMOTRON_H = MlxFamily(
    decoder="backbone",
    experts="mixer.switch_mlp",
    expert_modules=(("ffn_up", "fc1"), ("ffn_down", "fc2")),
    assumes=architectures.NEMOTRON_H.assumes,
)
