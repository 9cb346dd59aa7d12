"""Keeps a model's packed weights in the cache. Later runs map them, so they start at once, and share them."""

import hashlib
import mmap
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

from trimtab.engine.core import LIBRARY
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf
from trimtab.system.caches import cache_entries, cache_entry
from trimtab.system.locks import InUse
from trimtab.system.partials import remove_unless_in_use, scratch_folder
from trimtab.system.paths import stamp_of
from trimtab.system.progress import counted

KIND = "panels"
FORMAT_VERSION = 1
FEWEST_BYTES = 200_000_000  # less is packed in a moment
MOST_ENTRIES = 4
SHARE_OF_DISK = 0.1  # of what is free, that all the entries may take
CHUNK = 1 << 28


class PanelCache:
    """One file's entry, in one layout. A cache that cannot be read or written is no error."""

    def __init__(self, file: Gguf, layout: object, size: int) -> None:
        identity = (FORMAT_VERSION, layout, stamp_of(Path(LIBRARY)), file.stamps)
        self._file = file
        self._key = hashlib.sha256(repr(identity).encode()).hexdigest()
        self._size = size

    def mapped(self) -> mmap.mmap | None:
        try:
            path = cache_entry(KIND, self._key)
            mark = InUse(path)
            with path.open("rb") as stored:
                memory = mmap.mmap(stored.fileno(), self._size, prot=mmap.PROT_READ)
            os.utime(path)
        except (OSError, InputError, ValueError):  # the last is for a file that was cut short
            return None
        weakref.finalize(memory, mark.release)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def stored(self, memory: mmap.mmap) -> mmap.mmap | None:
        """Write the panels if there is room, and return them mapped."""
        with suppress(OSError, InputError):
            path = cache_entry(KIND, self._key)
            is_unchanged = tuple(map(stamp_of, self._file.paths)) == self._file.stamps
            if is_unchanged and self._make_room(path.parent):
                _write(memory, path)
        return self.mapped()

    def _make_room(self, folder: Path) -> bool:
        """Remove the entries that were used longest ago, and say whether this one then fits."""
        newest_first = sorted(cache_entries(KIND), key=os.path.getmtime, reverse=True)
        sizes = list(map(os.path.getsize, newest_first))
        room = SHARE_OF_DISK * (shutil.disk_usage(folder).free + sum(sizes)) - self._size
        if room < 0:
            return False
        for count, (path, size) in enumerate(zip(newest_first, sizes, strict=True), 1):
            room -= size
            if room < 0 or count >= MOST_ENTRIES:
                remove_unless_in_use(path)
        return True


def _write(memory: mmap.mmap, path: Path) -> None:
    starts = range(0, len(memory), CHUNK)
    with scratch_folder(path) as work, (work / path.name).open("wb") as staged:
        for start in counted(starts, "Caching the packed weights", f"/{len(starts)}"):
            staged.write(memoryview(memory)[start : start + CHUNK])
        staged.flush()
        os.fsync(staged.fileno())  # nothing checks its bytes later
        (work / path.name).replace(path)
