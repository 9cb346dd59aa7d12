"""Rewrites config.json for a cut. Keys that the cut does not touch stay as they were written."""

from collections.abc import Sequence
from typing import Any

from trimtab.checkpoint.families import EXPERT_COUNT_KEYS
from trimtab.checkpoint.reader import Checkpoint


def resized_config(checkpoint: Checkpoint, experts: int | None, neurons: int | None) -> dict[str, Any]:
    """The config with a new expert count and MLP width. None leaves one as it is."""
    config = dict(checkpoint.source.config)
    if neurons is not None:
        config[checkpoint.family.width_key] = neurons
    if experts is not None:
        # Where a config has both aliases, runtimes disagree on which of them wins.
        aliases = [key for key in EXPERT_COUNT_KEYS if key in config] or EXPERT_COUNT_KEYS
        config |= dict.fromkeys(aliases, experts)
    return config


def layer_settings(checkpoint: Checkpoint, kept: Sequence[int]) -> dict[str, Any]:
    """The keys that depend on a layer's position, as they must read when only the `kept` layers remain."""
    if len(kept) == len(checkpoint.layers):
        return {}
    config, written = checkpoint.config, checkpoint.source.config
    settings: dict[str, Any] = {key: len(kept) for key in ("num_hidden_layers", "n_layer") if key in written}
    settings[checkpoint.family.depth_key] = len(kept)
    if layer_types := getattr(config, "layer_types", None):
        settings["layer_types"] = [layer_types[index] for index in kept]
    if window_start := getattr(config, "max_window_layers", None):
        settings["max_window_layers"] = sum(index < window_start for index in kept)
    if hasattr(config, "mlp_only_layers"):
        settings["decoder_sparse_step"] = 1
        settings["mlp_only_layers"] = [new for new, index in enumerate(kept) if not checkpoint.has_experts(index)]
    return settings
