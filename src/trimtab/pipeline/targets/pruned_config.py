"""The config and the tokenizer of a pruned model, which every format starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trimtab.formats.safetensors.config import changed_config, draftless_settings, layer_settings, width_settings
from trimtab.formats.safetensors.quantization import Renumbering
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.source import QUANTIZATION
from trimtab.pipeline.constraints import DSPARK, Constraints
from trimtab.pipeline.job import Recipe
from trimtab.prune.removal import KeptLayer, padded_order


def pruned_checkpoint(original: Checkpoint, constraints: Constraints, recipe: Recipe) -> Checkpoint:
    """Return a checkpoint with the recipe's config and tokenizer. Its weights are not to be read."""
    return Checkpoint(replace(original.source, changed=changed_files(original, constraints, recipe, [])))


def changed_files(
    checkpoint: Checkpoint, constraints: Constraints, recipe: Recipe, kept: Sequence[KeptLayer]
) -> dict[str, dict[str, Any]]:
    """Return the JSON files that the recipe changes, by name."""
    plan = recipe.plan
    if plan.changes_nothing:
        return {}

    experts = None
    expert_orders = {}
    if plan.experts and (plan.experts.score or plan.padding_experts):
        places = padded_order(plan.experts.kept, plan.padding_experts, constraints.space.groups)
        experts = len(places)
        for layer in kept:
            expert_orders[layer.layer] = [layer.experts[place] for place in places] if layer.experts else places

    settings = width_settings(checkpoint, experts, plan.neurons.kept if plan.neurons.score else None)
    settings |= layer_settings(checkpoint, plan.kept_layers)
    if plan.vocabulary:
        keys = [key for key in ("vocab_size", "vocab_size_per_layer_input") if hasattr(checkpoint.config, key)]
        settings |= dict.fromkeys(keys, plan.vocabulary.kept)
    if not plan.keeps_mtp:
        settings |= draftless_settings(checkpoint)

    source = checkpoint.source
    layer_places = {layer.layer: place for place, layer in enumerate(kept)}
    renumbering = Renumbering(layer_places, expert_orders, list(source.headers))
    config = changed_config(checkpoint, settings)
    for section in (config, config.get("text_config") or {}):
        for key in [key for key in section if key.startswith(DSPARK) and not plan.keeps_mtp]:
            del section[key]
        if "quantization_config" in section:
            section["quantization_config"] = renumbering.apply(section["quantization_config"])

    files = {"config.json": config, QUANTIZATION: renumbering.apply(source.read_json(QUANTIZATION))}
    if recipe.tokens and constraints.vocabulary:
        files |= constraints.vocabulary.files(recipe.tokens, config)
    return files
