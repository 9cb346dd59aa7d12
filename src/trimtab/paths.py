"""Paths as users type them, the cache's folder, and the hash that names a file."""

import hashlib
import os
from pathlib import Path


def expanded(name: str | Path) -> Path:
    """Expand `~`. `Path.expanduser` would raise for a name like `~draft.txt`, which is no user's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return expanded(os.environ.get("TRIMTAB_CACHE") or shared / "trimtab").absolute()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
