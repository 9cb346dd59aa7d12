"""`trimtab.json` and the model card: where a shrunk model came from, what it kept and what it lost."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from trimtab.checkpoint.config import BROKEN_PERIOD, breaks_period
from trimtab.checkpoint.reader import Checkpoint
from trimtab.commands.options import ShrinkOptions
from trimtab.commands.results import UNMEASURED, CutResult, ShrinkResult
from trimtab.corpus.files import Dataset
from trimtab.errors import InputError
from trimtab.hub.gguf_file import Gguf
from trimtab.hub.source import Source
from trimtab.parity.verdict import GateResult, meaning, verdict
from trimtab.paths import file_sha256
from trimtab.surgery.cut import KeptLayer
from trimtab.surgery.plan import Plan
from trimtab.surgery.scores import REAP_SPELLINGS

RECORD = "trimtab.json"
FORMAT_VERSION = 1
GGUF_PREFIX = "trimtab."
SELECTION = "reap_selection.json"
SELECTION_VERSION = 1
NOT_SETTINGS = {"model", "data", "holdout", "observations", "reference", "out", "state_memory", "dry_run", "generate"}
GATE_KEYS = set(GateResult.model_fields) - {"generation", "report", "features"}
INHERITED = ("license", "license_name", "license_link", "language")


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


def gguf_record(source: Source, tokens: int, seen: set[str]) -> dict[str, Any]:
    """The part of the record that a GGUF carries as metadata. `seen` includes what its checkpoint was shrunk on."""
    record = {
        "format_version": FORMAT_VERSION,
        "trimtab_version": version("trimtab"),
        "source_fingerprint": source.fingerprint,
        "calibration_tokens": tokens,
        "calibration_records": sorted(seen),
    }
    return {GGUF_PREFIX + key: value for key, value in record.items()}


def seen_records(source: Source | Gguf) -> set[str]:
    """The keys of the records that a shrunk or exported model was calibrated on."""
    if isinstance(source, Gguf):
        path, record = source.path, {key.removeprefix(GGUF_PREFIX): value for key, value in source.metadata.items()}
    else:
        path, record = source.folder / RECORD, source.read_json(RECORD)
    found, seen = record.get("format_version", FORMAT_VERSION), record.get("calibration_records", [])
    if not isinstance(found, int) or not isinstance(seen, list):
        raise InputError(f"{path} is damaged; restore it, or make it again.")
    if found > FORMAT_VERSION:
        raise InputError(f"{path} has format version {found}, from a newer trimtab; upgrade trimtab.")
    return set(map(str, seen))


def original_layers(original: Checkpoint, candidate: Checkpoint) -> list[int]:
    """For each of the candidate's layers, the original's in whose place it stands."""
    count, record = len(candidate.layers), candidate.source.read_json(RECORD)
    if count == len(original.layers):
        return list(range(count))
    seen_records(candidate.source)  # this checks the version
    with suppress(KeyError, TypeError, ValueError):
        layers = [int(one["layer"]) for one in record["kept"]]
        if record["source"]["fingerprint"] == original.source.fingerprint and len(layers) == count:
            return layers
    raise InputError(
        f"The two models differ in depth, and no {RECORD} says that the candidate was shrunk from this original; "
        "name the model that it was made from."
    )


def write_card(folder: Path, checkpoint: Checkpoint, result: ShrinkResult | CutResult) -> None:
    source, caveat = checkpoint.source, f" {BROKEN_PERIOD}" * breaks_period(checkpoint, result.plan.kept_layers)
    card = f"""{card_metadata(source, "transformers", "text-generation", "pruned")}

# {source.public_name}, shrunk with trimtab

{result.plan.describe()} The original's licence applies.{caveat}

{_measurements(result) if isinstance(result, ShrinkResult) else UNMEASURED}

`{RECORD}` has the settings and what was kept. Load the model with `AutoModelForCausalLM.from_pretrained`.
"""
    (folder / "README.md").write_text(card, encoding="utf-8")


def card_metadata(source: Source, library: str, task: str, tag: str) -> str:
    metadata = ModelCardData(
        base_model=source.name if source.revision else None,
        library_name=library,
        pipeline_tag=task,
        tags=[tag, "trimtab"],
        **_inherited_metadata(source),
    )
    return f"---\n{metadata.to_yaml()}\n---"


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


def _inherited_metadata(source: Source) -> dict[str, Any]:
    path = source.folder / "README.md"
    try:
        text = path.read_text(encoding="utf-8")
        metadata = ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.startswith("---") else {}
    except Exception:  # a missing or malformed card is no reason to lose the model
        return {}
    return {key: metadata[key] for key in INHERITED if key in metadata}
