"""Keeps rows on disk, so that a run's memory does not grow with its text."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from trimtab.data.rows import Row
from trimtab.system.caches import swept_cache


class RowFile(Sequence[Row]):
    """Its file has no name, and so is private and goes with the process."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.TemporaryFile(dir=swept_cache())  # noqa: SIM115 (it is closed with this object)
        weakref.finalize(self, self._file.close)
        self._starts = array("q")
        for row in rows:
            self._starts.append(self._file.tell())
            pickle.dump(row, self._file)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        self._file.seek(self._starts[index])
        return pickle.load(self._file)
