"""The records of a shrunk model: where it came from, what it kept and what it lost."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.evaluate.card import gate_section
from trimtab.evaluate.result import GateResult, stored_figures
from trimtab.formats.safetensors.config import BROKEN_PERIOD, breaks_period
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.card import card_metadata, markdown_text
from trimtab.models.provenance import RECORD, checkpoint_record
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.target import CompressedModel
from trimtab.prune.plan import UNMEASURED, Plan
from trimtab.prune.scores import REAP_SPELLINGS
from trimtab.system.paths import file_sha256
from trimtab.system.private import signed

SELECTION = "reap_selection.json"
SELECTION_VERSION = 1


def write_record(inputs: Inputs, plan: Plan, model: CompressedModel, gate: GateResult | None) -> None:
    """Write `trimtab.json`. It holds none of the user's text, and only signed hashes of it."""
    observations = inputs.constraints.pruning.observations
    record = {
        **checkpoint_record(inputs.checkpoint.source),
        "data": [{"records": dataset.count} for dataset in inputs.data],
        "holdout": [{"records": dataset.count} for dataset in inputs.holdout],
        "settings": inputs.job.metadata,
        "observations_sha256": observations and file_sha256(observations),
        "plan": plan.model_dump(mode="json"),
        "parameters_kept": plan.share_kept,
        "calibration_tokens": inputs.calibration_tokens,
        "gate": gate and stored_figures(gate),
        "kept": map(model.read_kept, plan.kept_layers),
        "calibration_records": signed(inputs.seen_records),
    }
    _write_by_key(record, model.path / RECORD)


def write_reap_selection(inputs: Inputs, plan: Plan, model: CompressedModel) -> None:
    """List the kept experts for tools that work with REAP's prunings, under the original's numbers."""
    experts = plan.experts
    if not (experts and (experts.score or plan.padding_experts)):
        return
    pruning = inputs.constraints.pruning
    routed = [layer for layer in model.kept if inputs.checkpoint.has_experts(layer.layer)]
    as_spelled = (score for score in pruning.scores if REAP_SPELLINGS.get(score) == experts.score)
    selection = {
        "format_version": SELECTION_VERSION,
        "kept": {layer.layer: layer.experts or list(range(experts.kept)) for layer in routed},
        "kept_per_layer": experts.kept,
        "padding_experts": plan.padding_experts,
        "ratio_pruned": (experts.original - experts.kept) / experts.original,
        "metric": experts.score and next(as_spelled, experts.score),
        "source": inputs.checkpoint.source.public_name,
        "observations": pruning.observations and pruning.observations.name,
    }
    _write_by_key(selection, model.path / SELECTION)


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
                file.writelines(f"{',' if place else ''}\n    {json.dumps(item)}" for place, item in enumerate(value))
                file.write("]")
            else:
                file.write(json.dumps(value))
        file.write("\n}\n")
