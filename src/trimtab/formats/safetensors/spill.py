"""Large tensors stay on a GPU up to a budget, then in the host's memory, then in files. No result depends on which."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Budget(NamedTuple):
    """The bytes that `Spillable` tensors may take in each kind of memory."""

    host: int
    gpu: int = 0


@dataclass
class _Memory:
    left: int

    def lends(self, size: int, borrower: object) -> bool:
        if size > self.left:
            return False
        self.left -= size
        weakref.finalize(borrower, self._give_back, size)
        return True

    def _give_back(self, size: int) -> None:
        self.left += size


@dataclass
class _Tiers:
    gpu: _Memory
    host: _Memory
    folder: Path
    numbers: Iterator[int] = field(default_factory=itertools.count)


_tiers: ContextVar[_Tiers | None] = ContextVar("tiers", default=None)


@contextmanager
def spilling(folder: Path, budget: Budget) -> Iterator[None]:
    """Hold `Spillable` tensors to the budget. Outside this context, and in other threads, nothing spills."""
    with tempfile.TemporaryDirectory(prefix="spill-", dir=folder) as inner:
        token = _tiers.set(_Tiers(_Memory(budget.gpu), _Memory(budget.host), Path(inner)))
        try:
            yield
        finally:
            _tiers.reset(token)


class Spillable:
    """A tensor that gives up its memory or its file when the last reference to it goes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.device = tensor.device
        self.dtype = tensor.dtype
        self.shape = tuple(tensor.shape)
        self._place: torch.Tensor | Path = tensor.contiguous()
        tiers = _tiers.get()
        if tiers is None or (tensor.is_cuda and tiers.gpu.lends(tensor.nbytes, self)):
            return
        if tiers.host.lends(tensor.nbytes, self):
            self._place = self._place.cpu()
        else:
            self._place = tiers.folder / str(next(tiers.numbers))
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
