"""Opens the MODEL of a command that runs it: a GGUF as it is, and a checkpoint through a cached export."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from trimtab.commands.engine_options import DecodingOptions, EngineOptions
from trimtab.commands.lossy import with_flags
from trimtab.commands.run import SamplingOptions
from trimtab.engine.decoding import Decoder
from trimtab.engine.drafting import Drafter, Lookup, SmallerModel, Source
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.sampling import Sampler, new_seed
from trimtab.engine.shortcuts import Shortcuts
from trimtab.engine.tuned import Tuning, read_tuning
from trimtab.errors import InputError
from trimtab.gguf.header import is_gguf, read_gguf
from trimtab.gguf.types import DEFAULT_QUANT, Quant
from trimtab.models.source import COMPANIONS, find_model
from trimtab.paths import expanded
from trimtab.terminal import note
from trimtab.text.gguf_tokenizer import GgufTokenizer

SAMPLE_TOKENS = 512
LEAST_SHARED = 0.99  # of the tokens. Sizes of one family differ in their spare ones
EXPORT_VERSION = 1  # raise it when an export's bytes change


def open_plan(options: EngineOptions) -> GgufModel:
    if options.quant and is_gguf(options.model):
        raise InputError("--quant is for a checkpoint, and a GGUF runs as it is stored; leave --quant out.")
    return _open(options.model, options.quant)


def load(options: DecodingOptions, plan: GgufModel | None = None) -> tuple[Decoder, GgufTokenizer]:
    plan = plan or open_plan(options)
    tokenizer, tuning = GgufTokenizer(plan.file), None if options.exact else read_tuning(plan)
    stored = tuning.setting if tuning else LossyConfig()
    setting = with_flags(stored, options, plan)
    if options.max_skip_rate and not (options.skip_layers or stored.skip_layers):
        note("No layers are skipped, so --max-skip-rate has nothing to cap; --skip-layers turns that on.")
    smaller = None if options.draft in ("lookup", "off") else _open_draft(options, tokenizer)
    engine = Engine(plan, options.threads, options.context, shortlists=setting.shortlist > 0, sparse=setting.is_sparse)
    shortcuts = None
    if setting != LossyConfig():
        loss = f"KL {tuning.kl:.3f} when it was tuned" if tuning and setting == stored else "its loss was not measured"
        note(f"Decoding with {setting.describe()} ({loss}).")
        shortcuts = calibrated(setting, tuning, engine, tokenizer, engine.context)
    source: Source | None = Lookup() if options.draft == "lookup" else None
    if smaller:
        context = min(engine.context, smaller.hparams.trained_context)
        source = SmallerModel(Engine(smaller, options.threads, context), plan.hparams.vocabulary)
    return Decoder(engine, shortcuts, Drafter(source) if source else None), tokenizer


def sampler_of(options: SamplingOptions) -> Sampler:
    seed = new_seed() if options.seed is None else options.seed
    return Sampler(options.temperature, options.top_k, options.top_p, options.min_p, seed)


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return expanded(os.environ.get("TRIMTAB_CACHE") or shared / "trimtab").absolute()


def _open(model: str, quant: Quant | None) -> GgufModel:
    return GgufModel(read_gguf(expanded(model) if is_gguf(model) else _cached_export(model, quant or DEFAULT_QUANT)))


def _open_draft(options: DecodingOptions, tokenizer: GgufTokenizer) -> GgufModel:
    try:
        plan = _open(options.draft, options.quant)
    except InputError as error:
        raise InputError(f"--draft takes lookup, off or a model: {error}") from None
    pairs = zip(plan.file.array("tokenizer.ggml.tokens", str), tokenizer.tokens, strict=False)
    if sum(one == other for one, other in pairs) < LEAST_SHARED * len(tokenizer.tokens):
        raise InputError(f"--draft {options.draft} has another vocabulary; name a model of the same family, or lookup.")
    return plan


def calibrated(
    setting: LossyConfig, tuning: Tuning | None, engine: Engine, tokenizer: GgufTokenizer, context: int
) -> Shortcuts:
    stored = tuning.calibration if tuning else []
    lacks_losses = setting.needs_losses and all(layer.loss is None for layer in stored)
    if not (lacks_losses or (any(setting.sparsities) and not stored)):
        return Shortcuts(engine.hparams.depth, setting, stored)
    from trimtab.data.files import read_data
    from trimtab.data.splits import distinct
    from trimtab.engine.tuning.calibration import calibrate
    from trimtab.engine.tuning.measuring import samples_of

    note(
        "The file has no calibration for that, so a built-in sample stands in; `trimtab tune` stores one of your text."
    )
    if not (samples := samples_of(distinct(read_data(["sample:python"])), tokenizer, context, SAMPLE_TOKENS)):
        raise InputError(f"A context of {context} leaves nothing to calibrate on; raise --context.")
    calibration = calibrate(engine, samples, setting.needs_losses)
    engine.cache.rewind(0)
    kept = [layer.model_copy(update={"loss": new.loss}) for layer, new in zip(stored, calibration, strict=False)]
    return Shortcuts(engine.hparams.depth, setting, kept or calibration)


def _cached_export(model: str, quant: Quant) -> Path:
    from filelock import FileLock  # slow to import

    source = find_model(model)
    identity = source.revision or [source.fingerprint, source.stamp]
    digest = hashlib.sha256(json.dumps([EXPORT_VERSION, identity, source.config]).encode())
    for companion in sorted(path for pattern in COMPANIONS for path in source.folder.glob(pattern) if path.is_file()):
        digest.update(companion.read_bytes())
    path = cache_folder() / f"{Path(source.public_name).name}-{quant}-{digest.hexdigest()[:12]}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            if not path.exists():  # another run may have made it meanwhile
                note(f"Exporting {source.public_name} once, to {path}")
                _export_apart(model, quant, path)
    return path


def _export_apart(model: str, quant: Quant, path: Path) -> None:
    """In a process of its own, so that this one never holds torch."""
    command = [sys.executable, "-P", "-m", "trimtab", "export", "--quant", quant, "--out", str(path), "--", model]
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
