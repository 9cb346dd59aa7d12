"""The records of a shrunk model: where it came from, what it kept and what it lost."""

import json
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.data.files import Dataset
from trimtab.evaluate.card import gate_section
from trimtab.evaluate.report import LayerView
from trimtab.evaluate.result import GateResult, stored_figures
from trimtab.formats.safetensors.config import BROKEN_PERIOD, breaks_period
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.card import card_metadata, markdown_text
from trimtab.models.provenance import RECORD, checkpoint_record
from trimtab.prune.cut import KeptLayer
from trimtab.prune.observations import Observations
from trimtab.prune.plan import UNMEASURED, Plan
from trimtab.prune.scores import REAP_SPELLINGS
from trimtab.system.paths import file_sha256
from trimtab.system.private import signed

SELECTION = "reap_selection.json"
SELECTION_VERSION = 1


@dataclass(frozen=True)
class Inputs:
    data: Sequence[Dataset]
    holdout: Sequence[Dataset]
    observations: Path | None
    settings: dict[str, Any]  # the options, as JSON
    calibration_tokens: int
    calibration_records: Set[str]  # their keys, with those of every earlier calibration


def write_records(
    folder: Path,
    checkpoint: Checkpoint,
    inputs: Inputs,
    plan: Plan,
    kept: Sequence[KeptLayer],
    kept_in_full: Iterator[dict[str, Any]],
    gate: GateResult | None,
) -> None:
    """Write `trimtab.json` and the kept experts. They hold none of the user's text, and only signed hashes of it."""
    source = checkpoint.source
    record = {
        **checkpoint_record(source),
        "data": [{"records": dataset.count} for dataset in inputs.data],
        "holdout": [{"records": dataset.count} for dataset in inputs.holdout],
        "settings": inputs.settings,
        "observations_sha256": inputs.observations and file_sha256(inputs.observations),
        "plan": plan.model_dump(mode="json"),
        "parameters_kept": plan.share_kept,
        "calibration_tokens": inputs.calibration_tokens,
        "gate": gate and stored_figures(gate),
        "kept": kept_in_full,
        "calibration_records": signed(inputs.calibration_records),
    }
    _write_by_key(record, folder / RECORD)

    # This file is for tools that work with REAP's prunings. Layers and experts have the original's numbers.
    experts = plan.experts
    if experts and (experts.score or plan.padding_experts):
        routed = [one for one in kept if checkpoint.has_experts(one.layer)]
        as_spelled = (score for score in inputs.settings["score"] if REAP_SPELLINGS.get(score) == experts.score)
        selection = {
            "format_version": SELECTION_VERSION,
            "kept": {one.layer: one.experts or list(range(experts.kept)) for one in routed},
            "kept_per_layer": experts.kept,
            "padding_experts": plan.padding_experts,
            "ratio_pruned": (experts.original - experts.kept) / experts.original,
            "metric": experts.score and next(as_spelled, experts.score),
            "source": source.public_name,
            "observations": inputs.observations and inputs.observations.name,
        }
        _write_by_key(selection, folder / SELECTION)


def layer_views(observations: Observations, kept: Sequence[KeptLayer]) -> list[LayerView]:
    """Return what the HTML report draws of each of the original's layers."""
    by_index = {layer.layer: layer for layer in kept}
    views = []
    for index, statistics in enumerate(observations.layers):
        layer = by_index.get(index, KeptLayer(layer=index, experts=[]))
        influence = float(statistics["influence"]) if "influence" in statistics else None
        saliency = statistics["expert_saliency_sum"].tolist() if "expert_saliency_sum" in statistics else []
        experts = range(len(saliency)) if layer.experts is None else layer.experts
        views.append(LayerView(index in by_index, influence, saliency, experts, layer.error_before, layer.error_after))
    return views


def checkpoint_card(checkpoint: Checkpoint, plan: Plan, tokens: int, gate: GateResult | None) -> str:
    caveat = f" {BROKEN_PERIOD}" if breaks_period(checkpoint, plan.kept_layers) else ""
    return f"""{card_metadata(checkpoint.source, "transformers", "text-generation", "pruned")}

# {markdown_text(checkpoint.source.public_name)}, shrunk with trimtab

{plan.describe()} It was calibrated on {tokens:,} tokens. The original's licence applies.{caveat}

{gate_section(gate) if gate else UNMEASURED}

`{RECORD}` has the settings and what was kept. Load the model with `AutoModelForCausalLM.from_pretrained`.
"""


def _write_by_key(content: dict[str, Any], path: Path) -> None:
    """Write JSON with one line for each key, because its lists are long. An iterator is never held whole."""
    with path.open("w") as file:
        for number, (key, value) in enumerate(content.items()):
            file.write(f"{',' if number else '{'}\n  {json.dumps(key)}: ")
            if isinstance(value, Iterator):
                file.write("[")
                file.writelines(f"{',' if place else ''}\n    {json.dumps(one)}" for place, one in enumerate(value))
                file.write("]")
            else:
                file.write(json.dumps(value))
        file.write("\n}\n")
