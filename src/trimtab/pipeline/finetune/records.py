"""The records of a trained model: `trimtab.json` and its card. They hold none of the user's text."""

from collections.abc import Set
from dataclasses import asdict
from pathlib import Path

from trimtab.evaluate.card import gate_section
from trimtab.evaluate.result import GateResult, stored_figures
from trimtab.evaluate.training import Training
from trimtab.formats.safetensors.writer import write_json
from trimtab.models.card import card_metadata, markdown_text
from trimtab.models.provenance import RECORD, checkpoint_record, identified
from trimtab.models.source import Source
from trimtab.system.private import signed
from trimtab.text.tokenizer import Tokenizer
from trimtab.training.finetuning import Hyperparameters

GENERATION_CONFIG = "generation_config.json"


def write_records(
    folder: Path,
    source: Source,
    teacher: Source | None,
    settings: Hyperparameters,
    training: Training,
    seen: Set[str],
    gate: GateResult,
) -> None:
    """`seen` has the keys of the records that it was trained on, which later gates leave out."""
    record = checkpoint_record(source) | {
        "teacher": teacher and identified(teacher),
        "settings": asdict(settings),
        "training": training.model_dump(mode="json"),
        "gate": stored_figures(gate),
        "calibration_records": signed(seen),
    }
    write_json(record, folder / RECORD)


def write_end_token(tokenizer: Tokenizer, end: int | None, source: Source, folders: Set[Path]) -> None:
    """Make runtimes stop at the marker that answers now end with. A base model stops only at the end of a text."""
    if end is not None and end not in tokenizer.stop_ids:
        config = source.read_json(GENERATION_CONFIG) | {"eos_token_id": [end, *sorted(tokenizer.stop_ids)]}
        for folder in folders:
            write_json(config, folder / GENERATION_CONFIG)


def training_card(
    source: Source,
    teacher: Source | None,
    settings: Hyperparameters,
    training: Training,
    is_adapter: bool,
    gate: GateResult,
) -> str:
    how = f"distilled from {markdown_text(teacher.public_name)}" if teacher else "fine-tuned"
    kind = f"A LoRA of rank {settings.rank}{'' if is_adapter else ', merged in'}."
    return f"""{card_metadata(source, "peft" if is_adapter else "transformers", "text-generation", "lora")}

# {markdown_text(source.public_name)}, {how} with trimtab

{kind} {training.describe()} The original's licence applies.

{gate_section(gate, should_match=bool(teacher))}

`{RECORD}` has the settings. Load the model with `AutoModelForCausalLM.from_pretrained`.
"""
