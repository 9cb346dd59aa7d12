"""`trimtab.json` and the model card: where a shrunk model came from, what it kept and what it lost."""

import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.checkpoint.config import BROKEN_PERIOD, breaks_period
from trimtab.checkpoint.reader import Checkpoint
from trimtab.commands.shrink import CutResult, ShrinkOptions, ShrinkResult
from trimtab.data.files import Dataset
from trimtab.evaluate.verdict import GateResult, meaning, verdict
from trimtab.models.card import card_metadata
from trimtab.models.provenance import FORMAT_VERSION, RECORD
from trimtab.models.source import Source
from trimtab.paths import file_sha256
from trimtab.prune.cut import KeptLayer
from trimtab.prune.plan import UNMEASURED, Plan
from trimtab.prune.scores import REAP_SPELLINGS

SELECTION = "reap_selection.json"
SELECTION_VERSION = 1
NOT_SETTINGS = {"model", "data", "holdout", "observations", "reference", "out", "state_memory", "dry_run", "generate"}
GATE_KEYS = set(GateResult.model_fields) - {"generation", "report", "features"}


def write_record(
    folder: Path,
    source: Source,
    options: ShrinkOptions,
    datasets: dict[str, list[Dataset]],
    seen: Sequence[str],
    kept: Iterator[dict[str, Any]],
    result: ShrinkResult | CutResult,
) -> None:
    """The record holds hashes of the user's text and never the text, so it can travel with the model."""
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "trimtab_version": version("trimtab"),
        "source": {"name": source.public_name, "revision": source.revision, "fingerprint": source.fingerprint},
        **{
            flag: [{"name": Path(one.name).name, "sha256": one.sha256, "records": one.count} for one in given]
            for flag, given in datasets.items()
        },
        "settings": options.model_dump(mode="json", exclude=NOT_SETTINGS),
        "observations_sha256": options.observations and file_sha256(options.observations),
        **result.model_dump(mode="json", include={"plan", "parameters_kept", "calibration_tokens"}),
        "gate": json.loads(result.model_dump_json(include=GATE_KEYS)) if isinstance(result, GateResult) else None,
        "kept": kept,
        "calibration_records": list(seen),
    }
    _write_by_key(record, folder / RECORD)


def write_selection(
    folder: Path, source: Source, options: ShrinkOptions, plan: Plan, kept: Sequence[KeptLayer], routed: Sequence[int]
) -> None:
    """The kept experts, for tools that work with REAP's prunings. Layers and experts have the original's numbers."""
    if not (experts := plan.experts) or not (experts.score or plan.padding_experts):
        return
    as_spelled = (score for score in options.score if REAP_SPELLINGS.get(score) == experts.score)
    selection = {
        "format_version": SELECTION_VERSION,
        "kept": {one.layer: one.experts or list(range(experts.kept)) for one in kept if one.layer in routed},
        "kept_per_layer": experts.kept,
        "padding_experts": plan.padding_experts,
        "ratio_pruned": (experts.original - experts.kept) / experts.original,
        "metric": experts.score and next(as_spelled, experts.score),
        "source": source.public_name,
        "observations": options.observations and options.observations.name,
    }
    _write_by_key(selection, folder / SELECTION)


def write_card(folder: Path, checkpoint: Checkpoint, result: ShrinkResult | CutResult) -> None:
    source, caveat = checkpoint.source, f" {BROKEN_PERIOD}" * breaks_period(checkpoint, result.plan.kept_layers)
    card = f"""{card_metadata(source, "transformers", "text-generation", "pruned")}

# {source.public_name}, shrunk with trimtab

{result.plan.describe()} The original's licence applies.{caveat}

{_measurements(result) if isinstance(result, ShrinkResult) else UNMEASURED}

`{RECORD}` has the settings and what was kept. Load the model with `AutoModelForCausalLM.from_pretrained`.
"""
    (folder / "README.md").write_text(card, encoding="utf-8")


def _measurements(result: ShrinkResult) -> str:
    return f"""It was calibrated on {result.calibration_tokens:,} tokens, and measured against the original on \
{result.tokens:,} held-out tokens. On other kinds of text it may lose far more.

| Mean KL (nats) | Top-1 agreement | Perplexity | The original's perplexity |
|---|---|---|---|
| {result.kl:.4f} | {result.top1:.1%} | {result.perplexity:.4g} | {result.perplexity_original:.4g} |

{meaning(result)} {verdict(result)}"""


def _write_by_key(content: dict[str, Any], path: Path) -> None:
    """JSON with one line for each key, because its lists are long. An iterator is written as it goes."""
    with path.open("w") as file:
        for number, (key, value) in enumerate(content.items()):
            file.write(f"{',' if number else '{'}\n  {json.dumps(key)}: ")
            if isinstance(value, Iterator):
                file.write("[")
                file.writelines(f"{',' * bool(place)}\n    {json.dumps(one)}" for place, one in enumerate(value))
                file.write("]")
            else:
                file.write(json.dumps(value))
        file.write("\n}\n")
