"""Recognises the pointer that a clone without Git LFS has in place of each large file."""

import re
from pathlib import Path

from trimtab.errors import InputError

POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid sha256:")
MOST_POINTER_BYTES = 1024


def reject_lfs_pointer(path: Path) -> None:
    """Raise if the file is a Git LFS pointer. A missing file is left to its reader, and a pipe is not read."""
    if path.is_file() and path.stat().st_size <= MOST_POINTER_BYTES and POINTER.match(path.read_bytes()):
        raise InputError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull` in its repository.")
