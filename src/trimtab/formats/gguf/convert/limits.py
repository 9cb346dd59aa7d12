"""Refuses a checkpoint that llama.cpp would run as another model, and says which cuts it would still run rightly."""

from typing import Any

from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.architectures import Architecture
from trimtab.models.families import FAMILIES
from trimtab.models.provenance import RECORD

USE_TRANSFORMERS = "run it with transformers, since `trimtab run` needs a GGUF too"
LITE_DEPTHS = (26, 27)  # at which llama.cpp takes DeepSeek to have no low-rank queries
MAVERICK_EXPERTS = 128  # with which it takes Llama 4 to have no Q and K norm
PERIODS = {"smollm3": 4, "llama4": 4, "gpt-oss": 2}  # that no key can change


def refusal(checkpoint: Checkpoint, what: str, cure: str = USE_TRANSFORMERS) -> InputError:
    return InputError(f"{checkpoint.source.name} has {what}, which GGUF cannot express; {cure}.")


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.config
    model_type = checkpoint.source.config["model_type"]
    architecture = checkpoint.family.gguf
    if not architecture:
        exported = (name for name, family in FAMILIES.items() if family.gguf)
        raise InputError(
            f"{checkpoint.source.name} is of type {model_type!r}, which is not exported, though `shrink` cuts it to a "
            f"checkpoint; use {', '.join(exported)}, or llama.cpp's own converter."
        )
    for key, assumed in architecture.assumes:
        if (getattr(config, key, None) or None) != (assumed or None):
            raise refusal(checkpoint, f"{key} = {getattr(config, key, None)}")
    for key in architecture.full_width:
        if head_size(config) * getattr(config, key) != config.hidden_size:
            raise refusal(checkpoint, f"{key} x head_dim other than hidden_size")
    if getattr(config, "topk_method", None) == "group_limited_greedy" and config.topk_group != config.n_group:
        raise refusal(checkpoint, "groups of experts that are ranked by their best one, and not by their best two")
    experts = max(len(checkpoint.meta_layer(index).experts) for index in range(len(checkpoint.layers)))
    what = _misplaced_layers(checkpoint, architecture) or misread(checkpoint, len(checkpoint.layers), experts)
    if what:
        plan = checkpoint.source.read_json(RECORD).get("plan", {})
        axes = [plan.get(name) or {} for name in ("layers", "experts")]
        was_pruned = any(axis.get("kept") != axis.get("original") for axis in axes)
        raise refusal(checkpoint, what, "shrink the original again with --to gguf" if was_pruned else USE_TRANSFORMERS)
    return architecture


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def misread(checkpoint: Checkpoint, layers: int, experts: int) -> str | None:
    """Return what llama.cpp would get wrong in this model, were it cut to these counts, by guessing from them."""
    config = checkpoint.config
    if getattr(config, "q_lora_rank", None) and layers in LITE_DEPTHS:
        return f"low-rank queries at a depth of {layers}"
    if hasattr(config, "attention_chunk_size") and config.use_qk_norm == (experts == MAVERICK_EXPERTS):
        return f"use_qk_norm = {config.use_qk_norm} with {experts} experts"
    return None


def full_layers(config: Any) -> list[bool]:
    """Say of each layer whether it is of the kind that ends a period: global, or with no rotation."""
    rotating = getattr(config, "no_rope_layers", None)
    if rotating:
        return [not rotates for rotates in rotating[: config.num_hidden_layers]]
    return [kind == "full_attention" for kind in config.layer_types]


def period_of(ends: list[bool], fixed: int | None = None) -> int | None:
    """Return n if just every n-th layer is marked, or None."""
    period = fixed or [*ends, True].index(True) + 1
    return period if ends == [(index + 1) % period == 0 for index in range(len(ends))] else None


def _misplaced_layers(checkpoint: Checkpoint, architecture: Architecture) -> str | None:
    layers = map(checkpoint.meta_layer, range(len(checkpoint.layers)))
    routed = [bool(layer.experts) for layer in layers if layer.mlps]
    config = checkpoint.config
    if architecture.name == "llama4":
        is_usual = bool(period_of(routed))
    else:
        is_usual = len(set(routed)) <= 1 or (architecture.leading_dense and routed == sorted(routed))
    if not is_usual:
        return "dense layers among its routed ones"
    kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
    needs_global = (architecture.windows or kinds != {"sliding_attention"}) and not architecture.compresses
    if "full_attention" not in kinds and needs_global:
        return "no global layer"  # llama.cpp would abort
    is_listed = architecture.name == "gemma3"  # which a newer llama.cpp can read
    if architecture.periodic and not (is_listed or period_of(full_layers(config), PERIODS.get(architecture.name))):
        return "kinds of layer out of the period that llama.cpp goes by"
    shared = getattr(config, "num_kv_shared_layers", 0)
    if shared:
        owners = full_layers(config)[:-shared]
        return None if owners[-2:] == [False, True] else "shared keys that are not the last local and global layers'"
    return None
