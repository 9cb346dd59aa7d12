"""Writes a plan's model: its layers as they are cut, its draft head, and a config that matches them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from trimtab.formats.safetensors.config import changed_config, draftless_settings, layer_settings, width_settings
from trimtab.formats.safetensors.quantization import Renumbering
from trimtab.formats.safetensors.reader import DRAFT, Checkpoint
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.writer import Shards, write_companions
from trimtab.layerwise import ranks
from trimtab.models.source import QUANTIZATION
from trimtab.prune.constraints import DSPARK
from trimtab.prune.cut import CutLayer, KeptLayer, cut, pad, padded_order
from trimtab.prune.plan import Plan
from trimtab.prune.pruner import Pruner
from trimtab.prune.scores import select, statistics_from_weights
from trimtab.system.terminal import progress

COPYING_THREADS = 4


def write_model(pruner: Pruner, plan: Plan, folder: Path) -> tuple[list[KeptLayer], Iterator[dict[str, Any]]]:
    """Write a shard for each layer, and one for all the rest. Every rank repairs, and the first one writes.

    Returns what each layer kept: without its neurons, which can be millions, and in full, to be read one at a time.
    """
    checkpoint = pruner.checkpoint
    groups = pruner.space.groups
    writes = ranks.rank() == 0
    shards = Shards(folder, plan.layers.kept + 1, pruner.constraints.most_bytes)
    loop = pruner.loop(plan, "model")

    tokens = pruner.kept_tokens(plan)

    def write(layer: CutLayer) -> dict[str, Any]:
        if writes:
            place = plan.kept_layers.index(layer.kept.layer)
            padded = pad(layer.layer, plan.padding_experts, groups)
            if tokens and padded.hash_table:
                padded = padded.with_weights(padded.hash_table.take(torch.tensor(tokens), 0))
            shards.write(place, padded.tensors(f"{checkpoint.layer_prefix}.{place}"))
        return layer.kept.model_dump()

    layers = pruner.layers(plan, loop, pruner.calibration)
    if (plan.repair and plan.cuts) or plan.neurons.score or plan.padding_experts:
        for layer, carried in layers:
            loop.finish(write(layer), **carried)
            del layer, carried
    else:  # there is nothing to compute or hold, and one thread cannot keep a fast disk busy
        with ThreadPoolExecutor(COPYING_THREADS) as pool:
            results = pool.map(write, [layer for layer, _ in layers])
            for _ in progress(range(loop.remaining), "Copying"):
                loop.finish(next(results))
    kept = [KeptLayer(**loop.result(index) | {"neurons": None}) for index in plan.kept_layers]
    if writes:
        rest = {name: tensor for name, tensor in checkpoint.outer.items() if plan.keeps_mtp or not DRAFT.search(name)}
        for table in (one.take(torch.tensor(tokens), 0) for one in checkpoint.token_tables) if tokens else ():
            rest |= {table.stem + ending: part for ending, part in table.parts.items()}
        drafts, kept_drafts = _cut_drafts(checkpoint, plan, groups)
        shards.write(plan.layers.kept, rest | drafts)
        shards.finish()
        write_companions(checkpoint.source, changed_files(pruner, plan, kept + kept_drafts), folder)
    return kept, map(loop.result, plan.kept_layers)


def _cut_drafts(checkpoint: Checkpoint, plan: Plan, groups: int) -> tuple[dict[str, Stored], list[KeptLayer]]:
    """Return the draft head's tensors, and what was kept of those of its blocks that are numbered as layers."""
    tensors: dict[str, Stored] = {}
    numbered = []
    for prefix in checkpoint.drafts if plan.keeps_mtp else ():
        start, _, number = prefix.rpartition(".")
        layer = checkpoint.block(prefix)
        kept = select(int(number), layer, statistics_from_weights(layer, plan), plan, groups)
        if start == checkpoint.layer_prefix:
            prefix = f"{start}.{kept.layer - len(plan.removed_layers)}"
            numbered.append(kept)
        tensors |= pad(cut(layer, kept).layer, plan.padding_experts, groups).tensors(prefix)
    return tensors, sorted(numbered, key=lambda kept: kept.layer)


def changed_files(pruner: Pruner, plan: Plan, kept: Sequence[KeptLayer]) -> dict[str, dict[str, Any]]:
    """Return the JSON files that a cut changes, by name."""
    if plan.changes_nothing:
        return {}
    checkpoint = pruner.checkpoint
    experts = None
    order = {}
    if plan.experts and (plan.experts.score or plan.padding_experts):
        places = padded_order(plan.experts.kept, plan.padding_experts, pruner.space.groups)
        experts = len(places)
        order = {one.layer: [one.experts[place] for place in places] if one.experts else places for one in kept}
    settings = width_settings(checkpoint, experts, plan.neurons.kept if plan.neurons.score else None)
    settings |= layer_settings(checkpoint, plan.kept_layers)
    if plan.vocabulary:
        keys = [key for key in ("vocab_size", "vocab_size_per_layer_input") if hasattr(checkpoint.config, key)]
        settings |= dict.fromkeys(keys, plan.vocabulary.kept)
    if not plan.keeps_mtp:
        settings |= draftless_settings(checkpoint)

    source = checkpoint.source
    renumbering = Renumbering({one.layer: place for place, one in enumerate(kept)}, order, list(source.headers))
    config = changed_config(checkpoint, settings)
    for section in (config, config.get("text_config") or {}):
        for key in [key for key in section if key.startswith(DSPARK) and not plan.keeps_mtp]:
            del section[key]
        if "quantization_config" in section:
            section["quantization_config"] = renumbering.apply(section["quantization_config"])
    files = {"config.json": config, QUANTIZATION: renumbering.apply(source.read_json(QUANTIZATION))}
    tokens = pruner.kept_tokens(plan)
    if tokens and (vocabulary := pruner.constraints.vocabulary):
        files |= vocabulary.files(tokens, config)
    return files
