"""How the supported architectures differ, as one table. Paths are transformers' module paths."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trimtab.errors import InputError
from trimtab.hub.source import Source

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts")


@dataclass(frozen=True)
class Family:
    layers: str = "model.layers"
    # Paths inside one layer.
    attention_norm: str = "input_layernorm"
    attention_in: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    mlp: str = "mlp"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    activation: str = "act_fn"  # inside the MLP, or inside its experts
    router: str | None = None
    transposed: bool = False  # matrices are stored [inputs, outputs]
    # Config keys.
    depth_key: str = "num_hidden_layers"
    width_key: str = "intermediate_size"  # of an expert, where there are experts
    residual_scale_key: str | None = None  # multiplies what attention and the MLP add to the stream
    renames: Mapping[str, str] = field(default_factory=dict)  # from names on disk to transformers', inside one layer

    @property
    def experts(self) -> str:
        return f"{self.mlp}.experts"


LLAMA = Family()
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "granite": replace(LLAMA, residual_scale_key="residual_multiplier"),
    "qwen3_moe": Family(router="mlp.gate", width_key="moe_intermediate_size"),
    "granitemoe": Family(
        mlp="block_sparse_moe",
        router="block_sparse_moe.router",
        residual_scale_key="residual_multiplier",
        renames={
            "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
            "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
            "block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight",
        },
    ),
    "gpt2": Family(
        layers="transformer.h",
        attention_norm="ln_1",
        attention_in=("attn.c_attn",),
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        activation="act",
        transposed=True,
        depth_key="n_layer",
        width_key="n_inner",
    ),
}


def family_of(source: Source) -> Family:
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"{source.name} is of type {model_type!r}, which is not supported; use {', '.join(FAMILIES)}.")
    if source.config.get("quantization_config"):
        raise InputError(f"{source.name} is quantized, which is not supported; use its unquantized release.")
    return FAMILIES[model_type]
