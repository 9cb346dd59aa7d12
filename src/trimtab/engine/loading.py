"""Opens a model to run it: a GGUF as it is, and a checkpoint through a cached export."""

import hashlib
import json
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trimtab.data.files import read_data
from trimtab.data.rows import RowMaker
from trimtab.engine.codebooks import INTERLEAVED
from trimtab.engine.decoding import Decoder
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy import LossyFlags, LossyThresholds
from trimtab.engine.lossy_config import KVType, LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.speculative import Drafter, DraftModel, PromptLookup
from trimtab.engine.tuned import Tuning, read_tuning
from trimtab.engine.tuning.measuring import calibrate, samples_of
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf, read_gguf
from trimtab.formats.gguf.types import DEFAULT_QUANT, Quant
from trimtab.models.families import family_of
from trimtab.models.gguf_source import find_gguf, is_gguf
from trimtab.models.source import COMPANIONS, Source, WithBase, find_model
from trimtab.system.caches import swept_cache
from trimtab.system.locks import InUse, exclusive
from trimtab.system.partials import scratch_folder
from trimtab.system.private import FILE_MODE
from trimtab.system.terminal import note
from trimtab.text.gguf_tokenizer import GgufTokenizer

SAMPLE_TOKENS = 512
LEAST_SHARED = 0.99  # of the tokens. Sizes of one family differ in their spare ones
EXPORT_VERSION = 5  # raise it when an export's bytes change


def open_gguf(name: str, quant: Quant | None = None) -> GgufModel:
    """Read the header of a GGUF, or of a checkpoint's export to `quant`, which is made if it is not cached."""
    if not is_gguf(name):
        return GgufModel(cached_export(find_model(name), quant or DEFAULT_QUANT, _export_in_subprocess))
    if quant:
        raise InputError("--quant is for a checkpoint, and a GGUF runs as it is stored; leave --quant out.")
    return GgufModel(find_gguf(name, check=GgufModel))


def load_decoder(
    model: GgufModel,
    threads: int | None,
    context: int | None,
    flags: LossyFlags,
    exact: bool,
    draft: str,
    draft_quant: Quant | None,
    kv_cache: KVType = "f16",
) -> tuple[Decoder, GgufTokenizer]:
    """Load the weights. Unless `exact`, the file's tuning applies. `draft` is lookup, off or a smaller model."""
    tokenizer = GgufTokenizer(model.file)
    tuning = None if exact else read_tuning(model)
    stored = tuning.setting if tuning else LossyConfig()
    config = flags.applied_to(stored, model)
    if flags.max_skip_rate and not (flags.skip_layers or stored.skip_layers):
        note("No layers are skipped, so --max-skip-rate has nothing to cap; --skip-layers turns that on.")
    smaller = None if draft in ("lookup", "off") else _open_draft(draft, draft_quant, tokenizer)
    engine = Engine(
        model, threads, context, shortlists=config.shortlist > 0, sparse=config.is_sparse, kv_cache=kv_cache
    )
    lossy = None
    if config != LossyConfig():
        loss = f"KL {tuning.kl:.3f} when it was tuned" if tuning and config == stored else "its loss was not measured"
        note(f"Decoding with {config.describe()} ({loss}).")
        types = sorted(INTERLEAVED & model.types)
        if config.is_sparse and types:
            note(f"Weights in {', '.join(types)} cannot be skipped, so their matrices are multiplied exactly.")
        lossy = calibrated(config, tuning, engine, tokenizer, engine.context)
    drafter = Drafter(PromptLookup()) if draft == "lookup" else None
    if smaller:
        context = min(engine.context, smaller.hparams.trained_context)
        drafter = Drafter(DraftModel(Engine(smaller, threads, context), model.hparams.vocabulary))
    return Decoder(engine, lossy, drafter), tokenizer


def _open_draft(name: str, quant: Quant | None, tokenizer: GgufTokenizer) -> GgufModel:
    try:
        model = open_gguf(name, None if is_gguf(name) else quant)
    except InputError as error:
        raise InputError(f"--draft takes lookup, off or a model: {error}") from None
    pairs = zip(model.file.array("tokenizer.ggml.tokens", str), tokenizer.tokens, strict=False)
    if sum(token == other for token, other in pairs) < LEAST_SHARED * len(tokenizer.tokens):
        raise InputError(f"--draft {name} has another vocabulary; name a model of the same family, or lookup.")
    return model


def calibrated(
    config: LossyConfig, tuning: Tuning | None, engine: Engine, tokenizer: GgufTokenizer, context: int
) -> LossyThresholds:
    """Return the config's thresholds, from the file's calibration, or what that lacks from a built-in sample."""
    stored = tuning.calibration if tuning else []
    lacks_losses = config.needs_losses and all(layer.loss is None for layer in stored)
    if not (lacks_losses or (any(config.sparsities) and not stored)):
        return LossyThresholds(engine.hparams.depth, config, stored)
    note(
        "The file has no calibration for that, so a built-in sample stands in; `trimtab tune` stores one of your text."
    )
    maker = RowMaker(tokenizer, context, len(tokenizer.tokens))
    [dataset] = read_data(["sample:python"])
    records = sorted(dataset.records, key=lambda record: (record.domain, record.key))  # receipts rely on this order
    samples = samples_of(records, maker, SAMPLE_TOKENS)
    if not samples:
        raise InputError(f"A context of {context} leaves nothing to calibrate on; raise --context.")
    calibration = calibrate(engine, samples, config.needs_losses)
    engine.cache.rewind(0)
    kept = [layer.model_copy(update={"loss": new.loss}) for layer, new in zip(stored, calibration, strict=False)]
    return LossyThresholds(engine.hparams.depth, config, kept or calibration)


def cached_export(source: Source, quant: Quant, export: Callable[[str, Quant, Path], object]) -> Gguf:
    """Open a checkpoint's plain export in the cache, after calling `export` to write it if it is not there.

    Clearing the cache spares the file for as long as the returned header lives.
    """
    architecture = family_of(source).gguf
    if architecture and architecture.engine_lacks:
        cure = "`trimtab export` it, and run that in llama.cpp"
        raise InputError(
            f"{source.name} is {architecture.name}, for which the engine lacks {architecture.engine_lacks}; {cure}."
        )
    path = swept_cache() / export_name(source, quant)
    mark = _mark_export(path) or _write_export(source, quant, path, export)
    file = read_gguf(path)
    weakref.finalize(file, mark.release)
    return file


def export_name(source: Source, quant: Quant) -> str:
    digest = hashlib.sha256(json.dumps([EXPORT_VERSION, source.identity, source.config]).encode())
    for companion in sorted(source.files(COMPANIONS).values()):
        digest.update(companion.read_bytes())
    return f"{Path(source.public_name).name}-{quant}-{digest.hexdigest()[:12]}.gguf"


def _mark_export(path: Path) -> InUse | None:
    with suppress(FileNotFoundError):
        return InUse(path)
    return None


def _write_export(source: Source, quant: Quant, path: Path, export: Callable[[str, Quant, Path], object]) -> InUse:
    """Export into scratch, where an exporter that outlives a killed run can put nothing in the next run's way."""
    with exclusive(path.with_name(".lock"), "Waiting for another run's export"):
        mark = _mark_export(path)
        if mark:  # another run made it meanwhile
            return mark
        note(f"Exporting {source.public_name} once, to {path}")
        with scratch_folder(path) as work:
            staged = work / path.name
            export(source.pinned_name, quant, staged)
            mark = InUse(staged)
            staged.chmod(FILE_MODE)
            staged.replace(path)
    return mark


def _export_in_subprocess(model: str, quant: Quant, path: Path) -> None:
    """Run `trimtab export` in a process of its own, so that this one never holds torch."""
    command = [sys.executable, "-P", "-m", "trimtab", "export", "--quant", quant, "--out", str(path)]
    command += ["--drop-mtp", "--drop-vision"]  # which the engine has no use for
    if isinstance(model, WithBase):
        command.append(f"--base={model.base}")
    command += ["--", model]
    problem = f"Exporting {model} failed; run `trimtab export` on it to see why."
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as export:
        for line in map(str.rstrip, export.stderr or ()):
            if line.startswith("Error: "):
                problem = line.removeprefix("Error: ")
            else:
                note(line)
    if export.returncode:
        raise InputError(problem)
