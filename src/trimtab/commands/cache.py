"""`trimtab cache`: what the cache holds, by kind, and clearing it."""

import gc
import re
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from trimtab.engine.tuned import KEY as TUNING
from trimtab.errors import InputError
from trimtab.formats.gguf.header import read_part
from trimtab.models.provenance import GGUF_PREFIX
from trimtab.options import Options
from trimtab.system.caches import EXPORT_NAME, KINDS, cache_entries, cache_folders
from trimtab.system.partials import remove_unless_in_use, scratch_folders
from trimtab.system.paths import cache_folder
from trimtab.system.tables import Line, new_table


class CacheOptions(Options):
    clear: bool = Field(default=False, description="Remove all that trimtab cached, except what a run is using.")


class CacheUsage(BaseModel):
    entries: int
    bytes: int


class CacheResult(BaseModel):
    folder: str
    bytes: int  # after any clearing, as are the kinds
    kinds: dict[str, CacheUsage]
    freed_bytes: int | None  # None without `clear`
    in_use: list[str]  # the entries that clearing left

    def lines(self) -> list[Line]:
        table = new_table("", "Entries", "MB")
        for kind, usage in self.kinds.items():
            table.add_row(kind, f"{usage.entries:,}", f"{usage.bytes / 1e6:,.1f}")
        freed = [] if self.freed_bytes is None else [f"Cleared {self.freed_bytes / 1e6:,.1f} MB."]
        left = [f"Left, because a run may be using it: {path}" for path in self.in_use]
        return [table, *freed, *left, f"The cache holds {self.bytes / 1e6:,.1f} MB in {self.folder}"]


def cache(options: CacheOptions) -> CacheResult:
    """Measure the cache, or clear it. Files that trimtab did not put there are neither counted nor touched."""
    folder = cache_folder()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"The cache {folder} is not a folder; set TRIMTAB_CACHE to one.")
    entries = {
        "exports": [path for path in folder.glob("*.gguf") if _is_cached_export(path)],
        **{kind: cache_entries(kind) for kind in KINDS},
        "scratch": [path for parent in cache_folders() for path in scratch_folders(parent)],
    }
    sizes = {path: _bytes(path) for paths in entries.values() for path in paths}
    if options.clear:
        gc.collect()  # a model that this process has finished with holds its entry until it is collected
        for kind, paths in entries.items():
            entries[kind] = [path for path in paths if _stays(path)]
    kinds = {
        kind: CacheUsage(entries=len(own), bytes=sum(sizes[path] for path in own)) for kind, own in entries.items()
    }
    held = sum(usage.bytes for usage in kinds.values())
    return CacheResult(
        folder=str(folder),
        bytes=held,
        kinds=kinds,
        freed_bytes=sum(sizes.values()) - held if options.clear else None,
        in_use=sorted(str(path) for paths in entries.values() for path in paths) if options.clear else [],
    )


def _is_cached_export(path: Path) -> bool:
    """Say whether a file has both the name and the header of a plain export, since a user's could have either."""
    if path.is_symlink() or not re.fullmatch(EXPORT_NAME, path.name, re.DOTALL):
        return False
    try:
        keys = read_part(path).metadata
    except (InputError, OSError):
        return False
    return keys.get(f"{GGUF_PREFIX}calibration_tokens") == 0 and TUNING not in keys


def _bytes(path: Path) -> int:
    """Return the size of a file or a folder, which a run may be changing. A link's target does not count."""
    with suppress(OSError):
        is_folder = path.is_dir() and not path.is_symlink()
        return sum(map(_bytes, path.iterdir())) if is_folder else path.lstat().st_size
    return 0


def _stays(path: Path) -> bool:
    try:
        return not remove_unless_in_use(path)
    except FileNotFoundError:  # another run removed it first
        return False
    except OSError as error:
        raise InputError(f"{path} cannot be removed ({error.strerror}); check who may write there.") from None
