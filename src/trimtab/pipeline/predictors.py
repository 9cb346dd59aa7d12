"""Opens the models that the gate compares, and chooses what each one answers on. Only a checkpoint needs torch."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.engine.exports import cached_export
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.memory import check_memory
from trimtab.engine.predictor import EngineGenerator, GgufPredictor
from trimtab.engine.tuned import KEY as TUNING
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Generator, Predictor
from trimtab.formats.gguf.digest import check_digest
from trimtab.formats.gguf.header import Gguf, read_gguf
from trimtab.formats.gguf.types import Quant
from trimtab.models.families import engine_lacks
from trimtab.models.gguf_source import find_gguf, is_gguf
from trimtab.system.machine import free_memory
from trimtab.system.terminal import note
from trimtab.text.gguf_tokenizer import GgufTokenizer

if TYPE_CHECKING:
    from trimtab.layerwise.loading import Model
    from trimtab.layerwise.predictor import CheckpointPredictor
    from trimtab.layerwise.vision.sight import Sight

FINE_BITS = 8  # a file with this many for each weight would lose nothing that shows beside the original's q8_0


def open_predictors(names: list[str], device: str, sight: "Sight | None" = None) -> list[Predictor]:
    """Open GGUFs and checkpoints. Checkpoints answer through q8_0, or f16 where a GGUF among them is as fine."""
    files = {name: find_gguf(name, check=_check_gateable) for name in names if is_gguf(name)}
    if files.keys() >= set(names):
        return [open_gguf_predictor(files[name].path) for name in names]
    from trimtab.layerwise.loading import open_model

    models = {name: replace(open_model(name, device), sight=sight) for name in names if name not in files}
    opened = {name: open_gguf_predictor(file.path, original=models.get(names[0])) for name, file in files.items()}
    quant = quant_beside(max((8 * predictor.bytes / predictor.parameters for predictor in opened.values()), default=0))
    for name, model in models.items():
        predictor = checkpoint_predictor(model, quant)
        predictor.counts_tower = not files
        opened[name] = predictor
    return [opened[name] for name in names]


def quant_beside(bits: float) -> Quant:
    """Return the precision at which a checkpoint answers, beside a GGUF with this many bits for each weight."""
    return "f16" if bits >= FINE_BITS else "q8_0"


def open_gguf_predictor(path: Path, name: str = "", original: "Model | None" = None) -> Predictor:
    """Open a GGUF on the engine. It is decoded if the engine does not run it, or if the `original` is on a GPU."""
    file = read_gguf(path)
    check_digest(file)
    lacking = engine_lacks(file.metadata) or ("a vision tower" if original and original.sight else None)
    if lacking:
        from trimtab.pipeline.decoded import DecodedPredictor

        note(f"The engine lacks {lacking}, so the gate decodes {name or path.name} and runs it in transformers.")
        return DecodedPredictor(file, original, name)
    if TUNING in file.metadata:
        note(f"The gate runs {path.name} exactly; what its tuning loses besides is in the report of `trimtab tune`.")
    on_engine = GgufModel(file)  # which checks the file either way
    if original and original.device.type != "cpu":
        from trimtab.pipeline.decoded import DecodedPredictor, decodes_faithfully

        if decodes_faithfully(file, original):
            return DecodedPredictor(file, original, name)
        note(f"{name or path.name} differs from the original's conversion in more than weights, so it runs on the CPU.")
    return GgufPredictor(on_engine, name)


def _check_gateable(file: Gguf) -> None:
    if not engine_lacks(file.metadata):
        GgufModel(file)


def check_gateable(header: Gguf, original: "Model", size: int | None = None) -> None:
    """Refuse a planned GGUF that the gate could not run here. Give its `size` if its types are yet to be chosen."""
    GgufTokenizer(header)
    if engine_lacks(header.metadata) or original.sight or original.device.type != "cpu":
        from trimtab.pipeline.decoded import check_room_to_decode

        check_room_to_decode(original.checkpoint)
        return
    model = GgufModel(header)
    if size is None:
        check_memory(model)
        return
    free = free_memory()
    if size > free:
        raise InputError(
            f"The gate needs {size / 1e9:.1f} GB to run the file, and {free / 1e9:.1f} GB of memory is free."
        )


def checkpoint_predictor(
    model: "Model", quant: Quant = "q8_0", name: str = "", work: Path | None = None
) -> "CheckpointPredictor":
    """Open a checkpoint for the gate. One that may never be published keeps its export in `work`, not in the cache."""
    from trimtab.layerwise.predictor import CheckpointPredictor

    return CheckpointPredictor(model, partial(_choose_generator, model, quant, work), name)


def _choose_generator(model: "Model", quant: Quant, work: Path | None) -> Generator:
    from trimtab.formats.gguf.convert.conversion import Conversion
    from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
    from trimtab.formats.gguf.source.opening import GgufSource
    from trimtab.formats.gguf.write.plain import write_plain_gguf
    from trimtab.layerwise.predictor import TransformersGenerator

    checkpoint = model.checkpoint
    if model.device.type != "cpu" or model.sight:
        return TransformersGenerator(model)
    try:
        header = GgufModel(
            Conversion(checkpoint, keeps_draft=False).preset_header(
                quant, vocabulary_keys(checkpoint.source, checkpoint.config.vocab_size)
            )
        )
    except InputError:
        return TransformersGenerator(model)

    def open_export() -> GgufModel:
        source = checkpoint.source
        if isinstance(source, GgufSource) and source.is_in(quant.upper()):
            return GgufModel(source.file)
        if work is None:
            file = cached_export(source, quant, _export)
            check_digest(file)
            return GgufModel(file)
        path = work / "candidate.gguf"
        path.unlink(missing_ok=True)
        write_plain_gguf(checkpoint, quant, path, model.device)
        return GgufModel(read_gguf(path))

    return EngineGenerator(header, open_export, quant)


def _export(name: str, quant: Quant, out: Path) -> None:
    from trimtab.formats.gguf.write.plain import write_plain_gguf
    from trimtab.layerwise.loading import open_model

    model = open_model(name, "cpu")
    write_plain_gguf(model.checkpoint, quant, out, model.device)
