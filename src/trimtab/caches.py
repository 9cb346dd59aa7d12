"""Names the cache's entries. The folder may hold the user's files too, so each name is one that only trimtab gives."""

import re
from pathlib import Path

from trimtab.partials import clear_scratch
from trimtab.paths import cache_folder

SUFFIXES = {"answers": ".jsonl", "states": ".safetensors", "adapters": ""}  # each kind has a folder
EXPORT_NAME = r".*-(?:f16|q8_0|q4_0)-[0-9a-f]{12}(?:-\d+)?\.gguf"  # at the top, where the first release put them


def swept_cache() -> Path:
    """Return the cache's folder, after clearing what killed runs left in it."""
    for folder in cache_folders():
        clear_scratch(folder, EXPORT_NAME)
    return cache_folder()


def cache_folders() -> list[Path]:
    return [cache_folder(), *(cache_folder() / kind for kind in SUFFIXES)]


def cache_entry(kind: str, key: str) -> Path:
    """Return where an entry is, or would be. Its `key` is a hash in hexadecimal."""
    return swept_cache() / kind / f"trimtab-{key[:24]}{SUFFIXES[kind]}"


def cache_entries(kind: str) -> list[Path]:
    pattern = rf"trimtab-[0-9a-f]{{24}}{re.escape(SUFFIXES[kind])}"
    paths = (cache_folder() / kind).glob("trimtab-*")
    return [path for path in paths if re.fullmatch(pattern, path.name) and not path.is_symlink()]
