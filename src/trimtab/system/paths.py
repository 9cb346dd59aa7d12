"""Paths as users type them, the cache's folder, and the hash that names a file."""

import hashlib
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

COPIED_BYTES = 16 * 2**20  # at a time


def expanded(name: str | Path) -> Path:
    """Expand `~`. `Path.expanduser` would raise for a name like `~draft.txt`, which is no user's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return expanded(os.environ.get("TRIMTAB_CACHE") or shared / "trimtab").absolute()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_bytes(path: Path, start: int, size: int, target: BinaryIO) -> None:
    with path.open("rb") as source:
        source.seek(start)
        for done in range(0, size, COPIED_BYTES):
            wanted = min(COPIED_BYTES, size - done)
            if target.write(source.read(wanted)) < wanted:
                raise OSError(f"{path} ended early; it changed while it was being read.")


class Stamp(NamedTuple):
    """What changes whenever a file does."""

    inode: int
    size: int
    modified: int
    changed: int


def stamp_of(path: Path) -> Stamp:
    stat = path.stat()
    return Stamp(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
