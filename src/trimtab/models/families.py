"""The one table of model families: what each format, the engine and a LiteRT graph need to know of each.

A row names one of `architectures.py`'s for its GGUF. Paths are those of transformers' modules. Names on disk are not
here, because transformers' own loading rules map them. Nor are a router's companions, GGUF's usual names and keys,
or the config keys that depend on a layer's position: `checkpoint/` has one rule for each of those, for all families.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trimtab.errors import InputError
from trimtab.models import architectures, mlx_families
from trimtab.models.architectures import Architecture
from trimtab.models.mlx_families import MlxFamily

if TYPE_CHECKING:  # slow to import, and running a GGUF does not need it
    from trimtab.models.source import Source


@dataclass(frozen=True)
class Family:
    """What sets one `model_type` apart from Llama."""

    gguf: Architecture | None = None  # None if it is neither exported nor run
    litert_norm_offset: int | None = None  # what RMSNorm adds to its weight. None if it has no LiteRT graph
    mlx: MlxFamily | None = mlx_families.LLAMA  # None if it is not written for mlx-lm
    compressed_tensors_lacks: str | None = None  # why it is not written in that format
    vllm_quantizes_head: bool = True
    numbers_matrices: bool = False  # its releases, and so vLLM, call an expert's matrices w1, w2 and w3
    # Paths inside a layer.
    attention_norm: str | None = "input_layernorm"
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
    streams_key: str | None = None  # counts the residual streams, where there are several
    # Traits.
    transposed: bool = False  # the MLP's matrices are stored [inputs, outputs]
    stores_either_way: bool = False  # its experts' may be, though transformers' module never has them so
    interleaved: bool = False  # gate and up alternate in one matrix
    plain_residual: bool = True  # the MLP's output, past `norm_after_mlp`, is added to one stream as the last step
    softmax_gates: bool = False  # gate weights are an unscaled softmax, through which repair can refit the router
    gates_inputs: bool = False  # the gate scales an expert's input, and not its output
    router_reads_apart: bool = False  # the router and any shared expert do not read what the routed experts read
    packs_rows: bool = True  # attention needs only a mask and positions, so that rows can be packed into one sequence
    # Where one `model_type` covers unlike models, the first whose test config.json passes stands in for this row.
    variants: tuple[tuple[Callable[[dict[str, Any]], object], "Family"], ...] = ()

    @property
    def adds_mlp(self) -> bool:
        """Say whether the MLP's output joins the residual stream linearly, so that it can undo drift."""
        return self.plain_residual and not self.norm_after_mlp

    def in_mlp(self, path: str | None) -> str:
        """Return the path from the layer to something inside its MLP."""
        return f"{self.mlp}.{path}".lstrip(".")


def _has_mamba(config: dict[str, Any]) -> bool:
    return any(kind in ("mamba", "linear_attention") for kind in config.get("layer_types") or ["mamba"])


def _has_moe_layer(config: dict[str, Any]) -> bool:
    return "moe" in (config.get("layers_block_type") or ()) or "E" in (config.get("hybrid_override_pattern") or "")


FUSED_EXPERTS = "transformers reads no quantized experts for it"

GEMMA = Family(norm_after_mlp="post_feedforward_layernorm")
GRANITE = Family(architectures.GRANITE, mlx=mlx_families.GRANITE, residual_scale_key="residual_multiplier")
GRANITE_MOE = replace(
    GRANITE,
    mlp="block_sparse_moe",
    router="router",
    softmax_gates=True,
    mlx=mlx_families.GRANITE_MOE,
    compressed_tensors_lacks=FUSED_EXPERTS,
)
GRANITE_4 = replace(
    GRANITE,
    mlx=mlx_families.GRANITE_4,
    mlp="shared_mlp",
    mlp_in=("input_linear",),
    mlp_out="output_linear",
    activation="activation",
    width_key="shared_intermediate_size",
)
QWEN_MOE = Family(mlx=mlx_families.PLAIN_ROPE, width_key="moe_intermediate_size", softmax_gates=True)
DEEPSEEK = Family(width_key="moe_intermediate_size", selection_bias="gate.e_score_correction_bias")
LFM = Family(
    architectures.LFM2,
    mlx=mlx_families.LFM2,
    attention_norm="operator_norm",
    mlp="feed_forward",
    mlp_in=("w1", "w3"),
    mlp_out="w2",
    activation=None,
)
NEMOTRON = Family(
    architectures.NEMOTRON_H,
    mlx=mlx_families.NEMOTRON_H,
    attention_norm="norm",
    mlp="mixer",
    mlp_in=("up_proj",),
    shared=None,
)
NEMOTRON_MOE = replace(
    NEMOTRON,
    gguf=architectures.NEMOTRON_H_MOE,
    width_key=DEEPSEEK.width_key,
    selection_bias=DEEPSEEK.selection_bias,
)
GEMMA_4 = replace(GEMMA, gguf=architectures.GEMMA4, mlx=mlx_families.GEMMA4, plain_residual=False)
GEMMA_4_MOE = replace(
    GEMMA_4,
    mlp="",
    router="router.proj",
    width_key="moe_intermediate_size",
    router_reads_apart=True,
    compressed_tensors_lacks=FUSED_EXPERTS,
)
LLAMA_4 = Family(
    architectures.LLAMA4,
    mlx=mlx_families.LLAMA4,
    packs_rows=False,  # it scales queries by their place in the batch
    mlp="feed_forward",
    activation="activation_fn",
    router="router",
    shared="shared_expert",
    transposed=True,
    gates_inputs=True,
    router_reads_apart=True,
)

FAMILIES = {
    "deepseek_v2": replace(DEEPSEEK, gguf=architectures.DEEPSEEK2, mlx=mlx_families.DEEPSEEK_V2, selection_bias=None),
    **dict.fromkeys(
        ("deepseek_v3", "glm4_moe_lite"), replace(DEEPSEEK, gguf=architectures.DEEPSEEK2, mlx=mlx_families.DEEPSEEK_V3)
    ),
    "deepseek_v4": replace(
        DEEPSEEK,
        gguf=architectures.DEEPSEEK4,
        mlx=None,
        compressed_tensors_lacks="vLLM runs it in its own FP4 and FP8",
        streams_key="hc_mult",
        plain_residual=False,
        packs_rows=False,
    ),
    # It has a bias, but adds it after a softmax over all experts, which one more expert would change.
    "ernie4_5_moe": replace(QWEN_MOE, mlx=None),
    "gemma2": replace(GEMMA, mlx=None),
    **dict.fromkeys(("gemma3", "gemma3_text"), replace(GEMMA, gguf=architectures.GEMMA3, mlx=mlx_families.GEMMA3)),
    **dict.fromkeys(
        ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        replace(GEMMA_4, variants=((lambda config: config.get("enable_moe_block"), GEMMA_4_MOE),)),
    ),
    "glm4_moe": replace(DEEPSEEK, gguf=architectures.GLM4_MOE, mlx=mlx_families.PLAIN_ROPE),
    "gpt2": Family(
        mlx=None,
        compressed_tensors_lacks="its matrices are no linear modules",
        attention_norm="ln_1",
        mlp_in=("c_fc",),
        mlp_out="c_proj",
        activation="act",
        width_key="n_inner",
        transposed=True,
    ),
    "gpt_oss": Family(
        architectures.GPT_OSS,
        mlx=mlx_families.GPT_OSS,
        compressed_tensors_lacks=FUSED_EXPERTS,
        softmax_gates=True,
        router="router",
        transposed=True,
        interleaved=True,
        selection_bias="router.bias",
    ),
    "granite": GRANITE,
    "granitemoe": replace(GRANITE_MOE, gguf=architectures.GRANITE_MOE),
    "granitemoehybrid": replace(
        GRANITE_4,
        variants=(
            (lambda config: config.get("num_local_experts"), replace(GRANITE_MOE, gguf=architectures.GRANITE_HYBRID)),
            (
                _has_mamba,
                replace(GRANITE_4, gguf=architectures.GRANITE_HYBRID),
            ),
        ),
    ),
    **dict.fromkeys(("idefics3", "smolvlm"), Family(architectures.LLAMA)),
    "lfm2": LFM,
    "lfm2_moe": replace(
        LFM,
        gguf=architectures.LFM2_MOE,
        mlx=mlx_families.LFM2_MOE,
        numbers_matrices=True,
        width_key="moe_intermediate_size",
        selection_bias="expert_bias",
    ),
    "llama": Family(architectures.LLAMA, litert_norm_offset=0),
    **dict.fromkeys(("llama4", "llama4_text"), LLAMA_4),
    "minimax_m2": Family(
        architectures.MINIMAX_M2,
        mlx=mlx_families.MINIMAX_M2,
        numbers_matrices=True,
        selection_bias="e_score_correction_bias",
    ),
    "mistral": Family(architectures.LLAMA, litert_norm_offset=0),
    **dict.fromkeys(("mistral3", "ministral3"), Family(architectures.MISTRAL3, mlx=mlx_families.WINDOWED)),
    "mixtral": Family(architectures.LLAMA, mlx=mlx_families.MIXTRAL, numbers_matrices=True, softmax_gates=True),
    "nemotron_h": replace(NEMOTRON, variants=((_has_moe_layer, NEMOTRON_MOE),)),
    "olmo3": replace(GEMMA, gguf=architectures.OLMO2, mlx=mlx_families.WINDOWED, attention_norm=None),
    "olmoe": Family(architectures.OLMOE, softmax_gates=True),
    "phi3": Family(
        architectures.PHI3, mlx=mlx_families.FULL_WIDTH, mlp_in=("gate_up_proj",), activation="activation_fn"
    ),
    "qwen2": Family(architectures.QWEN2, mlx=mlx_families.FULL_WIDTH, litert_norm_offset=0),
    "qwen2_moe": replace(QWEN_MOE, gguf=architectures.QWEN2_MOE, mlx=mlx_families.QWEN2_MOE),
    "qwen3": Family(architectures.QWEN3, litert_norm_offset=0),
    "qwen3_5": Family(architectures.QWEN35, mlx=mlx_families.QWEN35),
    "qwen3_5_text": Family(architectures.QWEN35, mlx=mlx_families.QWEN35, litert_norm_offset=1),
    **dict.fromkeys(
        ("qwen3_5_moe", "qwen3_5_moe_text"),
        replace(QWEN_MOE, gguf=architectures.QWEN35_MOE, mlx=mlx_families.QWEN35_MOE),
    ),
    "qwen3_moe": replace(QWEN_MOE, gguf=architectures.QWEN3_MOE),
    "qwen3_next": replace(
        QWEN_MOE, gguf=architectures.QWEN3_NEXT, mlx=mlx_families.QWEN3_NEXT, vllm_quantizes_head=False
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_text"), Family(architectures.QWEN3_VL, mlx=mlx_families.QWEN3_VL)),
    **dict.fromkeys(
        ("qwen3_vl_moe", "qwen3_vl_moe_text"),
        replace(
            QWEN_MOE,
            gguf=architectures.QWEN3_VL_MOE,
            mlx=mlx_families.QWEN3_VL_MOE,
            compressed_tensors_lacks=FUSED_EXPERTS,
            stores_either_way=True,
        ),
    ),
    "smollm3": Family(architectures.SMOLLM3),
}
ARCHITECTURES = {
    family.gguf.name: family.gguf
    for row in FAMILIES.values()
    for family in (row, *(variant for _, variant in row.variants))
    if family.gguf
}


def family_of(source: "Source") -> Family:
    text = source.config.get("text_config")
    text = text if isinstance(text, dict) else source.config
    outer = source.config.get("model_type")
    for model_type in (outer, text.get("model_type", outer)):
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise InputError(
                f"{source.name} is of type {model_type!r}, which is not supported: nothing here maps its layers, "
                f"though llama.cpp's converter may. The types that work are {', '.join(FAMILIES)}."
            )
    family = FAMILIES[str(outer)]
    if outer in ("idefics3", "smolvlm"):  # which can wrap any language model
        family = FAMILIES[text.get("model_type", "llama")]
    return next((variant for applies, variant in family.variants if applies(text)), family)


def engine_lacks(keys: Mapping[str, Any]) -> str | None:
    """Return the operation for want of which the engine does not run a GGUF with these keys, if there is one."""
    name = keys.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        return None
    groups = keys.get(f"{name}.expert_group_count")
    has_groups = isinstance(groups, int) and groups > 1
    return ARCHITECTURES[name].engine_lacks or ("groups of experts" if has_groups else None)
