"""Reads a GGUF's matrices into the core's panels. core/layout.h and core/interleaved.h describe their bytes."""

import itertools
import math
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.engine import panel_cache
from trimtab.engine.codebooks import INTERLEAVED, codebook
from trimtab.engine.core import ffi, lib
from trimtab.engine.parts import Fused, Kernel, Linear
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf, Tensor
from trimtab.formats.gguf.types import NATIVE, BlockSize
from trimtab.system.progress import counted

STRIP: int = lib.STRIP
READ_ROWS = 4 * STRIP

Placed = list[tuple[int, Linear]]  # a matrix's parts, each after its first output
Piece = tuple[Any, int, Tensor, BlockSize]  # a panel, one of its outputs, the rows that go there, and its type

# How matrices are cut into panels: tasks for each thread, and the most outputs in one. It never changes a result.
DENSE_LAYOUT = 2, 2560  # a fast thread can take over from a slow one, and a panel's sums stay in the nearest cache
SPARSE_LAYOUT = 1, lib.WIDEST  # leaving an input's weights unread saves time only when they are a long run


def padded(size: int) -> int:
    return size + -size % STRIP


def panel_type(kernel: Kernel) -> int:
    return NATIVE[kernel.type].number + (lib.EXPANDED if kernel.is_expanded else 0)


def packed_bytes(fused: Fused) -> int:
    return sum(lib.panel_bytes([_panel(part, 0, padded(part.weight.shape[0]))]) for part in fused)


def is_quantized(fused: Fused) -> bool:
    """Return whether the matrix is in quantized blocks, and not in floats."""
    return all(part.block.weights > 1 for part in fused)


def can_skip(fused: Fused) -> bool:
    """Return whether all of the matrix is in planes. Only then can some of its weights be left unread."""
    return is_quantized(fused) and not any(part.block.type in INTERLEAVED for part in fused)


def zeroed(size: int, *, huge: bool) -> mmap.mmap:
    """Return memory that takes no room until it is touched. Huge pages are faster, and are touched 2 MB at a time."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        cure = "lower --context, or see `trimtab fit`"
        raise InputError(f"{size / 1e9:.1f} GB of memory cannot be had; {cure}.") from None
    with suppress(AttributeError, OSError):  # only some Linux kernels take this advice
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return memory


class Packer:
    """Builds the core's structures, and owns the memory that they point to. Panels have no data until `fill`."""

    def __init__(self, file: Gguf, widest: int) -> None:
        self._file = file
        self._widest = widest
        self._readers = {path: path.open("rb") for path in {tensor.path for tensor in file.tensors.values()}}
        self._panels: list[tuple[Any, Placed]] = []  # each with the parts of its matrix
        self._kept: list[Any] = []

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def array(self, ctype: str, values: Any) -> Any:
        """Return a C array, from a list of initializers or from numpy."""
        make = ffi.from_buffer if isinstance(values, np.ndarray) else ffi.new
        self._kept.append(make(f"{ctype}[]", values))
        return self._kept[-1]

    def floats(self, tensor: Tensor) -> NDArray[np.float32]:
        stored = self._read(tensor)
        return stored.view(np.float32) if tensor.type == "F32" else self._decode(stored, tensor).reshape(-1)

    def matrix(self, fused: Fused, tasks: int) -> dict[str, Any]:
        """Return a `Matrix`, in a multiple of `tasks` panels where its size allows."""
        starts = list(itertools.accumulate((padded(part.weight.shape[0]) for part in fused), initial=0))
        placed = list(zip(starts, fused, strict=False))
        panels = self.array("Panel", list(_divide(placed, tasks, self._widest)))
        self._panels += [(panels + index, placed) for index in range(len(panels))]
        bias = np.zeros(starts[-1], np.float32)
        for start, part in placed:
            if part.bias:
                bias[start : start + part.bias.shape[0]] = self.floats(part.bias)
        pointer = self.array("float", bias) if bias.any() else ffi.NULL
        return {"panels": panels, "count": len(panels), "outputs": starts[-1], "bias": pointer}

    def unpacked(self, matrix: Linear) -> Any:
        """Return a matrix's rows as GGUF stores them, in the type that its panels have."""
        weight, block, *_ = matrix
        count = weight.shape[0]
        row = self._native(weight.rows(0, 1), block).size
        stored = np.empty((count, row), np.uint8)
        for first in range(0, count, READ_ROWS):
            rows = weight.rows(first, min(READ_ROWS, count - first))
            stored[first : first + READ_ROWS] = self._native(rows, block).reshape(-1, row)
        return self.array("uint8_t", stored)

    def fill(self, threads: int, maps: bool) -> None:
        """Give the panels their weights. If it `maps`, they come from the cache, and go there the first time."""
        size = sum(lib.panel_bytes(panel) for panel, _ in self._panels)
        layout = [(panel.type, panel.inputs, panel.first, panel.width) for panel, _ in self._panels]
        cache = panel_cache.PanelCache(self._file, layout, size) if maps and size >= panel_cache.FEWEST_BYTES else None
        mapped = cache.mapped() if cache else None
        if not mapped:
            memory = zeroed(size, huge=True)
            self._point_at(memory)
            self._pack_all(threads)
            mapped = cache.stored(memory) if cache else None
        if mapped:
            self._point_at(mapped)

    def _point_at(self, memory: mmap.mmap) -> None:
        at = self._memory = ffi.from_buffer("uint8_t[]", memory)
        for panel, _ in self._panels:
            panel.data = at
            at += lib.panel_bytes(panel)

    def _pack_all(self, threads: int) -> None:
        pieces = [piece for panel, placed in self._panels for piece in _pieces(panel, placed)]
        step = math.ceil(len(pieces) / (8 * threads))
        shares = [pieces[first : first + step] for first in range(0, len(pieces), step)]
        with ThreadPoolExecutor(threads) as pool:
            list(counted(pool.map(self._pack, shares), "Loading", f"/{len(shares)}"))

    def _pack(self, pieces: list[Piece]) -> None:
        for panel, first, rows, block in pieces:
            lib.pack(panel, first, ffi.from_buffer("uint8_t[]", self._native(rows, block)), rows.shape[0])

    def _native(self, rows: Tensor, block: BlockSize) -> NDArray[np.uint8]:
        stored = self._read(rows)
        if rows.type == block.type:
            return stored
        import gguf

        with np.errstate(all="ignore"):
            return gguf.quantize(self._decode(stored, rows), gguf.GGMLQuantizationType[block.type]).reshape(-1)

    def _read(self, tensor: Tensor) -> NDArray[np.uint8]:
        stored = np.empty(tensor.size, np.uint8)
        if os.preadv(self._readers[tensor.path].fileno(), [stored.data], tensor.start) != len(stored):
            raise self._file.damaged("it shrank while it was read")
        return stored

    def _decode(self, stored: NDArray[np.uint8], tensor: Tensor) -> NDArray[np.float32]:
        from trimtab.formats.gguf.dequantize import dequantize

        try:
            return dequantize(stored.reshape(*tensor.shape[:-1], -1), tensor.type)
        except NotImplementedError:
            raise _unreadable(tensor) from None


def _pieces(panel: Any, placed: Placed) -> Iterator[Piece]:
    for start, (weight, block, *_) in placed:
        first = max(start, panel.first)
        stop = min(start + weight.shape[0], panel.first + panel.width)
        for at in range(first, stop, READ_ROWS):
            yield panel, at - panel.first, weight.rows(at - start, min(READ_ROWS, stop - at)), block


def _divide(placed: Placed, tasks: int, widest: int) -> Iterator[dict[str, Any]]:
    """Yield even panels, cut again wherever the type changes."""
    if not placed:
        return
    strips = (placed[-1][0] + padded(placed[-1][1].weight.shape[0])) // STRIP
    count = tasks * math.ceil(strips * STRIP / (tasks * widest))
    cuts = {strips * number // count * STRIP for number in range(count + 1)}
    cuts |= {start for (_, before), (start, part) in itertools.pairwise(placed) if part.kernel != before.kernel}
    for first, stop in itertools.pairwise(sorted(cuts)):
        part = next(part for start, part in reversed(placed) if start <= first)
        yield {**_panel(part, first, stop - first), "codebook": codebook(part.block.type)}


def _panel(part: Linear, first: int, width: int) -> dict[str, int]:
    block = part.block
    inputs = part.weight.shape[1]
    if inputs % block.weights:
        raise _unreadable(part.weight)
    return {"type": panel_type(part.kernel), "inputs": inputs, "first": first, "width": width}


def _unreadable(tensor: Tensor) -> InputError:
    return InputError(f"{tensor.name} is of type {tensor.type}, which is not read; use another quantization.")
