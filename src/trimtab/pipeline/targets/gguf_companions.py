"""What is published beside a GGUF: any vision tower, a Modelfile for Ollama, and a card that says how to run them."""

import re
import shlex
from pathlib import Path

from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf, read_gguf
from trimtab.formats.gguf.write.projector import Projector
from trimtab.formats.ollama.modelfile import modelfile
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import has_empty_tower
from trimtab.models.card import card_metadata, markdown_code, markdown_text
from trimtab.models.families import engine_lacks
from trimtab.models.source import Source
from trimtab.pipeline.job import Companions
from trimtab.system.outputs import beside, check_free, publish_file, publish_text, unused
from trimtab.system.terminal import note_once

HAS_Q2_0 = "It has tensors in Q2_0, which only the newest llama.cpp loads, and Ollama does not."


def open_projector(checkpoint: Checkpoint) -> Projector | None:
    """Return the vision tower if llama.cpp can have it, and say what of the model's senses is lost."""
    config = checkpoint.source.config
    if config.get("audio_config"):
        note_once("The audio encoder is left out; llama.cpp's converter writes an mmproj that has it.")
    if not config.get("vision_config") or has_empty_tower(checkpoint.skeleton):
        return None
    try:
        return Projector(checkpoint)
    except InputError as error:
        note_once(f"The file will not see images. {error}")
        return None


def check_companions(planned: Gguf, projector: Projector | None, context: int | None) -> None:
    """Refuse a name beside which another model's companions lie, since they would pass for this one's."""
    mmproj = _mmproj_path(planned.path)
    if projector and not projector.is_at(mmproj):
        check_free(mmproj)
    for_ollama = planned.path.with_suffix(".Modelfile")
    if for_ollama.exists() and not _holds(
        for_ollama, modelfile(planned, mmproj.name if projector else None, context).text
    ):
        check_free(for_ollama)


def publish_projector(projector: Projector, model: Path) -> Path:
    path = _mmproj_path(model)
    return path if projector.is_at(path) else publish_file(projector.write, path)


def publish_companions(
    path: Path, source: Source, projector: Projector | None, context: int | None, about: str | None
) -> Companions:
    """`about` is the card's account of how the file was made and what it lost. Without one there is no card."""
    file = read_gguf(path)
    mmproj = publish_projector(projector, path) if projector else None
    text, needs = modelfile(file, mmproj.name if mmproj else None, context)
    if needs:
        note_once(needs)
    for_ollama = path.with_suffix(".Modelfile")
    if not _holds(for_ollama, text):
        for_ollama = publish_text(text, for_ollama)
    card = None
    if about:
        card = unused(beside(path, "card.md"))
        card = publish_text(_card(file, source, Companions(card, for_ollama, mmproj), context, needs, about), card)
    return Companions(card, for_ollama, mmproj)


def _mmproj_path(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode(errors="backslashreplace")


def _card(file: Gguf, source: Source, files: Companions, context: int | None, needs: str | None, about: str) -> str:
    task = "image-text-to-text" if files.mmproj else "text-generation"
    architecture = file.get("general.architecture", str)
    caveats = [needs] if needs else []
    if any(tensor.type == "Q2_0" for tensor in file.tensors.values()):
        caveats.append(HAS_Q2_0)
    if f"{architecture}.nextn_predict_layers" in file.metadata:
        caveats.append("In a current llama.cpp, `--spec-type draft-mtp` drafts from its multi-token prediction head.")
    if files.mmproj:
        size = files.mmproj.stat().st_size
        caveats.append(f"The vision tower takes {size / 1e6:,.1f} MB more. `trimtab chat` reads only text.")
    paragraphs = [
        card_metadata(source, "gguf", task, "quantized"),
        f"# {markdown_text(source.public_name)}, shrunk with trimtab",
        markdown_code(_commands(file, files, context)),
        " ".join(caveats),
        f"A GGUF of {file.size / 1e6:,.1f} MB. The original's licence applies. {about}",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _commands(file: Gguf, files: Companions, context: int | None) -> list[str]:
    assert files.modelfile
    name = _argument(file.path)
    llama_cpp = f"llama-cli --model {name}"
    if files.mmproj:
        llama_cpp += f" --mmproj {_argument(files.mmproj)}"
    trimtab = f"trimtab chat {name}"
    if context:
        llama_cpp += f" --ctx-size {context}"
        trimtab += f" --context {context}"
    model = "-".join(re.findall("[a-z0-9]+", file.path.stem.lower()))[:64] or "model"
    commands = [llama_cpp, f"ollama create {model} -f {_argument(files.modelfile)} && ollama run {model}"]
    return commands if engine_lacks(file.metadata) else [*commands, trimtab]


def _argument(path: Path) -> str:
    return shlex.quote(f"./{path.name}" if path.name.startswith("-") else path.name)
