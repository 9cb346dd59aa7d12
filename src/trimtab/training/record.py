"""The records of a trained model: `trimtab.json` and its card. They hold only hashes of the user's text."""

from collections.abc import Set
from dataclasses import asdict
from pathlib import Path

from trimtab.checkpoint.writer import write_json
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import GateResult, stored_figures, verdict
from trimtab.models.card import card_metadata, markdown_text
from trimtab.models.provenance import RECORD, checkpoint_record, identified
from trimtab.models.source import ADAPTER_CONFIG, Source
from trimtab.training.finetuning import Hyperparameters


def write_records(
    folder: Path,
    source: Source,
    teacher: Source | None,
    settings: Hyperparameters,
    training: Training,
    gate: GateResult,
    seen: Set[str],
) -> None:
    """`seen` has the keys of the records that it was trained on, which later gates leave out."""
    record = checkpoint_record(source) | {
        "teacher": teacher and identified(teacher),
        "settings": asdict(settings),
        "training": training.model_dump(mode="json"),
        "gate": stored_figures(gate),
        "calibration_records": sorted(seen),
    }
    write_json(record, folder / RECORD)

    is_adapter, original = (folder / ADAPTER_CONFIG).exists(), (teacher or source).public_name
    findings = [
        f"On {gate.tokens:,} held-out tokens its perplexity is {gate.perplexity:.4g}, where that of {original} is "
        f"{gate.perplexity_original:.4g}, and the KL between them is {gate.kl:.4f}.",
        *(gate.task.describe() if gate.task else []),
        verdict(gate),
    ]
    how = f"distilled from {markdown_text(original)}" if teacher else "fine-tuned"
    kind = f"A LoRA of rank {settings.rank}{'' if is_adapter else ', merged in'}."
    card = f"""{card_metadata(source, "peft" if is_adapter else "transformers", "text-generation", "lora")}

# {markdown_text(source.public_name)}, {how} with trimtab

{kind} {training.describe()} The original's licence applies.

{markdown_text(" ".join(findings))}

`{RECORD}` has the settings. Load the model with `AutoModelForCausalLM.from_pretrained`.
"""
    (folder / "README.md").write_text(card, encoding="utf-8")
