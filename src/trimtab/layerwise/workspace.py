"""Makes the folder in which a run works. A hidden one beside the output outlives a stopped run, which can resume."""

import errno
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from trimtab.errors import CheckFailed, InputError
from trimtab.formats.safetensors.spill import Budget, spilling
from trimtab.layerwise import ranks
from trimtab.layerwise.devices import free_bytes, is_out_of_memory
from trimtab.models.source import COMPANIONS, RECORD, Source
from trimtab.system.locks import exclusive, folder_in_use
from trimtab.system.machine import free_memory
from trimtab.system.outputs import check_room
from trimtab.system.partials import (
    KEEP,
    as_scratch,
    clear_scratch,
    keep_work,
    resumable_folder,
    resumable_folders,
    scratch_folder,
)
from trimtab.system.paths import file_sha256
from trimtab.system.private import make_private_folder
from trimtab.system.terminal import note
from trimtab.values import bytes_of

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
CPU_STATE_BYTES = 500_000_000
GPU_STATE_SHARE = 1 / 3  # of its free memory
HOST_STATE_SHARE = 1 / 2  # of the host's, for what overflows a GPU


def state_budget(state_memory: str | None, device: torch.device) -> Budget:
    """`state_memory` is for the device that computes."""
    if device.type == "cpu":
        return Budget(host=bytes_of(state_memory) if state_memory else CPU_STATE_BYTES)
    gpu = bytes_of(state_memory) if state_memory else int(free_bytes(device) * GPU_STATE_SHARE)
    return Budget(host=int(free_memory() * HOST_STATE_SHARE / ranks.on_this_machine()), gpu=gpu)


@contextmanager
def scratch(budget: Budget) -> Iterator[Path]:
    """Yield a temporary folder, for work that has no output to stand beside."""
    with scratch_folder(Path(tempfile.gettempdir(), "work")) as folder, spilling(folder, budget):
        yield folder


@contextmanager
def scratch_beside(out: Path, budget: Budget, bytes_needed: int) -> Iterator[Path]:
    """Yield a hidden folder on the output's disk, for work that does not resume."""
    check_room(out, bytes_needed)
    with scratch_folder(out) as folder, spilling(folder, budget):
        try:
            yield folder
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            raise InputError(f"The disk of {out} is full; make room, and run the same command again.") from None


@contextmanager
def workspace(out: Path, source: Source, job: list[Any], budget: Budget, bytes_needed: int) -> Iterator[Path]:
    """Yield a folder that only the same job finds again. `job` is all, besides the source, that decides the output."""
    key = _key(source, job)
    folder = resumable_folder(out, key, ranks.rank())
    for other in resumable_folders(out):
        if key not in other.name:
            fate = "remove it, or resume that" if (other / KEEP).exists() else "it goes when this one is done"
            note(f"{other} is the unfinished work of a run with other settings; {fate}.")
    check_room(out, bytes_needed - sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))

    taken = InputError(f"Another run is writing {out}; wait for it, or name another --out.")
    try:
        with exclusive(folder / "writer.lock", taken), folder_in_use(folder):
            make_private_folder(folder)
            yield from _work_in(folder, budget)
    finally:
        clear_scratch(out.parent)  # a network disk keeps a removed folder while its locks are open


def _key(source: Source, job: list[Any]) -> str:
    job = [*job, source.config, source.fingerprint, ranks.count(), *map(version, ("trimtab", "torch", "transformers"))]
    if any(other != job for other in ranks.all_gather(job)):
        raise InputError("The ranks differ in model, data, flags, precision or versions; give every machine the same.")
    identity = json.dumps([job, source.stamp, source.public_name, _small_files(source)])
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _work_in(folder: Path, budget: Budget) -> Iterator[Path]:
    """Yield the folder, and then give it up unless a later run can use what it holds."""
    (folder / KEEP).unlink(missing_ok=True)
    for spill in folder.glob("spill-*"):
        shutil.rmtree(spill)
    try:
        with spilling(folder, budget):
            yield folder
    except InputError as error:
        has_results = any(folder.glob("*/*.result")) or any(folder.glob("shard-*"))
        if isinstance(error, CheckFailed) or not has_results:
            _discard(folder)
            raise
        raise InputError(f"{error} The work so far is in {folder}; remove that to start afresh.") from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cure = "free some or lower --state-memory, and run the same command to resume"
        raise InputError(f"The memory is full. The finished work is safe in {folder}; {cure}.") from None
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        cure = "make room, and run the same command to resume"
        raise InputError(f"The disk is full. The finished work is safe in {folder}; {cure}.") from None

    if not any(ranks.all_gather((folder / KEEP).exists())):  # a run resumes only from what every rank has
        _discard(folder)
        return
    keep_work(folder)
    cure = "the same command with --force ends at once, and another limit reuses what it can"
    note(f"The work is kept in {folder}, so {cure}; or remove it.")


def _discard(folder: Path) -> None:
    shutil.rmtree(as_scratch(folder), ignore_errors=True)


def _small_files(source: Source) -> dict[str, str]:
    """Return the hashes of the files that an output takes its tokenizer, template, stop tokens and licence from."""
    files = source.files([*COMPANIONS, RECORD, "README.md", "head.*"])
    return {name: file_sha256(files[name]) for name in sorted(files)}
