"""Opens the MODEL of a command that runs it: a GGUF as it is, and a checkpoint through a cached export."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from trimtab.commands.options import EngineOptions, SamplingOptions
from trimtab.engine.blueprint import Blueprint
from trimtab.engine.model import Engine
from trimtab.engine.sampling import Sampler
from trimtab.errors import InputError
from trimtab.hub.gguf_file import is_gguf, read_gguf
from trimtab.hub.gguf_types import Quant
from trimtab.hub.source import COMPANIONS, find_model
from trimtab.paths import expanded
from trimtab.terminal import note
from trimtab.text.gguf_tokenizer import GgufTokenizer

DEFAULT_QUANT: Quant = "q8_0"
EXPORT_VERSION = 1  # raise it when an export's bytes change


def open_plan(options: EngineOptions) -> Blueprint:
    if not is_gguf(options.model):
        return Blueprint(read_gguf(_cached_export(options.model, options.quant or DEFAULT_QUANT)))
    if options.quant:
        raise InputError("--quant is for a checkpoint, and a GGUF runs as it is stored; leave --quant out.")
    return Blueprint(read_gguf(expanded(options.model)))


def load(options: EngineOptions) -> tuple[Engine, GgufTokenizer]:
    plan = open_plan(options)
    tokenizer = GgufTokenizer(plan.file)
    return Engine(plan, options.threads, options.context), tokenizer


def sampler_of(options: SamplingOptions) -> Sampler:
    seed = int.from_bytes(os.urandom(4)) if options.seed is None else options.seed
    return Sampler(options.temperature, options.top_k, options.top_p, options.min_p, seed)


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return expanded(os.environ.get("TRIMTAB_CACHE") or shared / "trimtab").absolute()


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
