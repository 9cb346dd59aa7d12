"""Exports a checkpoint once, into the cache, so that the engine can run it."""

import hashlib
import json
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf, read_gguf
from trimtab.formats.gguf.types import Quant
from trimtab.models.families import family_of
from trimtab.models.source import COMPANIONS, Source, WithBase
from trimtab.system.caches import swept_cache
from trimtab.system.locks import InUse, exclusive
from trimtab.system.partials import scratch_folder
from trimtab.system.private import FILE_MODE
from trimtab.system.terminal import note

EXPORT_VERSION = 5  # raise it when an export's bytes change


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


def export_in_subprocess(model: str, quant: Quant, path: Path) -> None:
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
