"""Large tensors stay in memory up to a budget, and wait in files past it. Which of the two never changes a result."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch


@dataclass
class _Budget:
    folder: Path
    left: int
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def give_back(self, size: int) -> None:
        self.left += size


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def spilling(folder: Path, budget: int) -> Iterator[None]:
    """Let `Spillable` tensors take at most `budget` bytes of memory. Outside this context, nothing spills."""
    with tempfile.TemporaryDirectory(prefix="spill-", dir=folder) as inner:
        token = _budget.set(_Budget(Path(inner), budget))
        try:
            yield
        finally:
            _budget.reset(token)


class Spillable:
    """A tensor that gives up its memory or its file when the last reference to it goes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.device = tensor.device
        self.dtype = tensor.dtype
        self.shape = tuple(tensor.shape)
        self._place: torch.Tensor | Path = tensor.contiguous()
        budget = _budget.get()
        if budget is None:
            return
        size = tensor.nbytes
        if size <= budget.left:
            budget.left -= size
            weakref.finalize(self, budget.give_back, size)
        else:
            self._place = budget.folder / str(next(budget.numbers))
            weakref.finalize(self, self._place.unlink, missing_ok=True)
            self._place.write_bytes(raw_bytes(tensor))

    def in_place(self) -> torch.Tensor:
        """Return the tensor wherever it is, which for a file is the CPU. Changes to it last."""
        if isinstance(self._place, Path):
            return mapped(self._place, 0, self.dtype, self.shape, shared=True)
        return self._place

    def get(self) -> torch.Tensor:
        return self.in_place().to(self.device)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data


def mapped(path: Path, start: int, dtype: torch.dtype, shape: tuple[int, ...], shared: bool = False) -> torch.Tensor:
    """Map part of a file as a tensor. Only the pages that are touched take memory, and only while it lives."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    memory = np.memmap(str(path), np.uint8, "r+" if shared else "c", start, size)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
