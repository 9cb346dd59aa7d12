"""Rewrites config.json for a pruned model. Keys that pruning does not touch stay as they were written."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trimtab.formats.safetensors.reader import DRAFT_COUNT_KEYS, Checkpoint

# Where a config has several of these, runtimes disagree on which of them wins.
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# A list that transformers derives from a period, such as `full_attention_interval`, is written out.
ONE_FOR_EACH_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers", "compress_ratios", "attn_type_list")
LAYER_NUMBERS = ("full_attn_idxs", "moe_layers")
KINDS = ("layer_types", "no_rope_layers")
LEADING_COUNTS = (
    "first_k_dense_replace",
    "num_dense_layers",
    "num_hash_layers",
    "max_window_layers",
    "moe_layer_start_index",
)
NO_MTP: dict[str, Any] = {"use_mtp": False, "mtp_layer_types": [], "mtp_mlp_layer_types": []}
WITHOUT_DRAFTS = dict.fromkeys(DRAFT_COUNT_KEYS, 0) | NO_MTP
BROKEN_PERIOD = (
    "The kinds of layer no longer repeat as the original's did. transformers reads them from the config, but a runtime "
    "that goes by the layer's number, as vLLM does for GPT-OSS, would run this model wrongly."
)


def changed_config(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with new settings for its language model. A wrapper's copies of those keys follow."""
    config = checkpoint.source.config
    if not config.get("text_config"):
        return {**config, **settings}
    copies = {key: value for key, value in settings.items() if key in config}
    return config | copies | {"text_config": {**config["text_config"], **settings}}


def width_settings(checkpoint: Checkpoint, experts: int | None, neurons: int | None) -> dict[str, Any]:
    """Return the keys for a new expert count and MLP width. None leaves one as it is."""
    settings: dict[str, Any] = {}
    if neurons is not None:
        settings |= dict.fromkeys(_spellings(checkpoint, [checkpoint.family.width_key]), neurons)
        if hasattr(checkpoint.config, "block_auto_adjust_ff_dim"):  # LFM2 would derive a width from the one given
            settings |= {"block_auto_adjust_ff_dim": False, "block_ff_dim": neurons}
    if experts is not None:
        settings |= dict.fromkeys(_spellings(checkpoint, EXPERT_COUNT_KEYS), experts)
        capacities = _written(checkpoint).get("moe_capacity")
        if capacities:
            settings["moe_capacity"] = [experts] * len(capacities)
    return settings


def layer_settings(checkpoint: Checkpoint, kept: Sequence[int]) -> dict[str, Any]:
    """Return the keys that depend on a layer's position, as they must read when only the `kept` layers remain."""
    depth = len(checkpoint.layers)
    if len(kept) == depth:
        return {}

    def value(key: str) -> Any:
        return getattr(checkpoint.config, key, _written(checkpoint).get(key))

    settings: dict[str, Any] = dict.fromkeys(_spellings(checkpoint, ["num_hidden_layers"]), len(kept))
    # The kinds keep the words and the form that the file has, since older readers do not know transformers' new ones.
    pattern = _written(checkpoint).get("hybrid_override_pattern")
    if pattern:
        settings["hybrid_override_pattern"] = "".join(pattern[index] for index in kept)
    for key in filter(value, ONE_FOR_EACH_LAYER):
        for name in _spellings(checkpoint, [key]) or [key]:
            written = _written(checkpoint).get(name) or []
            kinds = written if len(written) >= len(value(key)) else value(key)
            if written or not pattern:
                settings[name] = [kinds[index] for index in kept] + kinds[depth:]  # the rest is the draft head's
    overrides = _written(checkpoint).get("per_layer_config")
    if overrides:
        by_layer = {int(index): override for index, override in overrides.items()}
        settings["per_layer_config"] = {
            str(new): by_layer[index] for new, index in enumerate(kept) if index in by_layer
        }
    for key in filter(value, LEADING_COUNTS):
        settings[key] = sum(index < value(key) for index in kept)
    last = value("moe_layer_end_index")
    if last is not None:
        settings["moe_layer_end_index"] = sum(index <= last for index in kept) - 1
    for key in filter(value, LAYER_NUMBERS):
        settings[key] = [new for new, index in enumerate(kept) if index in value(key)]
    if value("decoder_sparse_step") or value("mlp_only_layers"):
        settings["decoder_sparse_step"] = 1
        settings["mlp_only_layers"] = [new for new, index in enumerate(kept) if not checkpoint.has_experts(index)]
    return settings


def draftless_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keys that tell a runtime not to look for a draft head."""
    written = _written(checkpoint)
    settings = {key: value for key, value in WITHOUT_DRAFTS.items() if written.get(key)}
    if (
        checkpoint.has_draft_head
        and not settings
        and any(getattr(checkpoint.config, key, None) for key in DRAFT_COUNT_KEYS)
    ):
        settings[DRAFT_COUNT_KEYS[0]] = 0
    return settings


def breaks_period(checkpoint: Checkpoint, kept: Sequence[int]) -> bool:
    lists = filter(None, (getattr(checkpoint.config, key, None) for key in KINDS))
    return any([kinds[index] for index in kept] != kinds[: len(kept)] for kinds in lists)


def layer_kinds(checkpoint: Checkpoint, periodic: bool) -> list[object]:
    """Return each layer's kind, as far as a runtime needs pruning to keep one of each, or all in their period."""
    depth = len(checkpoint.layers)
    architecture = checkpoint.family.gguf
    if not periodic:
        return (architecture and getattr(checkpoint.config, "layer_types", None)) or [None] * depth
    lists = filter(None, (getattr(checkpoint.config, key, None) for key in KINDS))
    return list(zip(map(checkpoint.has_experts, range(depth)), *lists, strict=False))


def fixed_depth(checkpoint: Checkpoint) -> str | None:
    if getattr(checkpoint.config, "scale_attn_by_inverse_layer_idx", False):
        return "scales attention by layer number"
    if getattr(checkpoint.config, "moe_layer_interval", 1) > 1:
        return "places its experts by layer number"
    if any(getattr(checkpoint.config, key, 0) for key in ("num_kv_shared_layers", "hidden_size_per_layer_input")):
        return "shares keys or has embeddings by layer number"
    return None


def _written(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.source.config.get("text_config") or checkpoint.source.config


def _spellings(checkpoint: Checkpoint, keys: Iterable[str]) -> list[str]:
    """Return every name under which the file has one of the keys, or else the name that transformers reads."""
    aliases = checkpoint.config.attribute_map
    real = [aliases.get(key, key) for key in keys]
    written = [key for key in checkpoint.source.config | _written(checkpoint) if aliases.get(key, key) in real]
    read = [key for key in dict.fromkeys(real) if hasattr(checkpoint.config, key)]
    is_read = any(aliases.get(key, key) in read and key in _written(checkpoint) for key in written)
    return written if is_read else written + read
