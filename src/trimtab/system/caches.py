"""Names the cache's entries. The folder may hold the user's files too, so each name is one that only trimtab gives."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trimtab.errors import InputError
from trimtab.system.locks import InUse, exclusive
from trimtab.system.partials import clear_scratch, turn_file
from trimtab.system.paths import cache_folder
from trimtab.system.private import make_private_folder

# Each kind has a folder. In an entry's name, a hash stands for the braces.
KINDS = {
    "answers": "trimtab-{}.jsonl",
    "states": "trimtab-{}.safetensors",
    "images": "trimtab-{}.safetensors",
    "adapters": "trimtab-{}",
    "sources": "trimtab-{}",
    "confidences": "{}",
    "marks": "trimtab-{}.jsonl",
    "panels": "trimtab-{}.bin",
}
EXPORT_NAME = r".*-(?:f16|q8_0|q4_0)-[0-9a-f]{12}(?:-\d+)?\.gguf"  # exports lie in the cache's own folder


def swept_cache() -> Path:
    """Return the cache's folder, after closing it to other users and clearing what killed runs left in it.

    A folder that the user named, and that is there already, may be shared. Only trimtab's parts of it are closed.
    """
    root = cache_folder()
    for folder in cache_folders():
        is_ours = folder != root or root.name == "trimtab"
        if folder.is_dir() and is_ours:
            make_private_folder(folder)
        clear_scratch(folder)
    if not root.exists():
        _make_folder(root)
    return root


def _make_folder(folder: Path) -> None:
    try:
        make_private_folder(folder)
    except OSError as error:
        raise InputError(f"The cache cannot be written ({error}); set TRIMTAB_CACHE to a folder that can.") from None


def cache_folders() -> list[Path]:
    return [cache_folder(), *(cache_folder() / kind for kind in KINDS)]


def cache_entry(kind: str, key: str) -> Path:
    """Return where an entry is, or would be. Its `key` is a hash in hexadecimal."""
    folder = swept_cache() / kind
    _make_folder(folder)
    return folder / KINDS[kind].format(key[:24])


@contextmanager
def locked_entry(kind: str, key: str, waiting: str) -> Iterator[BinaryIO]:
    """Yield a file of lines to read and then add to. `waiting` is said while another run has it."""
    path = cache_entry(kind, key)
    with InUse(path, create=True), exclusive(turn_file(path), waiting), path.open("r+b") as file:
        yield file


def cache_entries(kind: str) -> list[Path]:
    pattern = "[0-9a-f]{24}".join(map(re.escape, KINDS[kind].split("{}")))
    paths = (cache_folder() / kind).glob("*")
    return [path for path in paths if re.fullmatch(pattern, path.name) and not path.is_symlink()]
