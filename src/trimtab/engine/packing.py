"""Reads a GGUF's matrices into the core's panels. core/layout.h and core/interleaved.h describe their bytes."""

import functools
import itertools
import math
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.engine import panel_cache
from trimtab.engine.codebooks import INTERLEAVED, codebook
from trimtab.engine.core import ffi, lib
from trimtab.engine.parts import Fused, Kernel, Layout, Linear
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf, Tensor
from trimtab.formats.gguf.types import NATIVE, BlockSize
from trimtab.system.progress import counted

STRIP: int = lib.STRIP
READ_ROWS = 4 * STRIP
LAYOUTS: dict[Layout, int] = {"usual": 0, "expanded": lib.EXPANDED, "compact": lib.COMPACT}  # added to a type
CODED = {NATIVE[type].number: type for type in INTERLEAVED}  # the types that have a codebook, by number

Placed = list[tuple[int, Linear]]  # a matrix's parts, each after its first output
Piece = tuple[Any, int, Tensor, BlockSize]  # a panel, one of its outputs, the rows that go there, and its type


class Shape(NamedTuple):
    """What decides a part's panels. Experts share it, so the work on it is cached."""

    type: int
    inputs: int
    outputs: int  # padded


class Paneling(NamedTuple):
    """How matrices are cut into panels. It never changes a result."""

    tasks_per_thread: int
    widest: int  # the most outputs in a panel
    widest_planar: int


def choose_paneling(kernels: str, sparse: bool) -> Paneling:
    if sparse:  # leaving an input's weights unread saves time only when they are a long run
        return Paneling(tasks_per_thread=1, widest=lib.WIDEST, widest_planar=lib.WIDEST)
    # A fast thread can take over from a slow one, and a panel's sums stay in the nearest cache.
    # A Zen 3 decodes narrower planar panels 3 to 8% faster, and prefills them 4% slower.
    return Paneling(tasks_per_thread=2, widest=512, widest_planar=256 if on_early_zen(kernels) else 512)


def on_early_zen(kernels: str) -> bool:
    return kernels == "avx2" and lib.is_early_zen()


def padded(size: int) -> int:
    return size + -size % STRIP


def panel_type(kernel: Kernel) -> int:
    return NATIVE[kernel.type].number + LAYOUTS[kernel.layout]


def packed_bytes(fused: Fused) -> int:
    return sum(map(_panel_bytes, map(_shape_of, fused)))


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

    def __init__(self, file: Gguf, paneling: Paneling) -> None:
        self._file = file
        self._paneling = paneling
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
        shapes = tuple(map(_shape_of, fused))
        starts = _starts(shapes)
        placed = list(zip(starts, fused, strict=False))
        is_planar = can_skip(fused) and all(part.kernel.layout == "usual" for part in fused)
        widest = self._paneling.widest_planar if is_planar else self._paneling.widest
        panels = self.array("Panel", _divide(shapes, tasks, widest))
        self._panels += [(panels + index, placed) for index in range(len(panels))]
        bias = self._bias(placed, starts[-1]) if any(part.bias for part in fused) else ffi.NULL
        return {"panels": panels, "count": len(panels), "outputs": starts[-1], "bias": bias}

    def _bias(self, placed: Placed, outputs: int) -> Any:
        bias = np.zeros(outputs, np.float32)
        for start, part in placed:
            if part.bias:
                bias[start : start + part.bias.shape[0]] = self.floats(part.bias)
        return self.array("float", bias) if bias.any() else ffi.NULL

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
        """Give the panels their weights and codebooks. If it `maps`, they come from the cache, or else go there."""
        layout = [(panel.type, panel.inputs, panel.first, panel.width) for panel, _ in self._panels]
        types = sorted({type & ~lib.EXPANDED for type, *_ in set(layout)} & CODED.keys())
        size = sum(lib.panel_bytes(panel) for panel, _ in self._panels) + len(types) * ffi.sizeof("Codebook")
        cache = panel_cache.PanelCache(self._file, layout, size) if maps and size >= panel_cache.FEWEST_BYTES else None
        mapped = cache.mapped() if cache else None
        if not mapped:
            memory = zeroed(size, huge=True)
            for number, place in self._point_at(memory, types).items():
                place[0] = codebook(CODED[number])[0]
            self._pack_all(threads)
            mapped = cache.stored(memory) if cache else None
        if mapped:
            self._point_at(mapped, types)

    def _point_at(self, memory: mmap.mmap, types: list[int]) -> dict[int, Any]:
        """Place the panels, and after them these types' codebooks, whose places it returns."""
        at = self._memory = ffi.from_buffer("uint8_t[]", memory)
        first = ffi.cast("Codebook *", at + len(memory)) - len(types)
        codebooks = {number: first + index for index, number in enumerate(types)}
        for panel, _ in self._panels:
            panel.data = at
            panel.codebook = codebooks.get(panel.type & ~lib.EXPANDED, ffi.NULL)
            at += lib.panel_bytes(panel)
        return codebooks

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


def _shape_of(part: Linear) -> Shape:
    if part.weight.shape[1] % part.block.weights:
        raise _unreadable(part.weight)
    return _shape(part.block.type, part.layout, *part.weight.shape)


@functools.cache
def _shape(type: str, layout: Layout, outputs: int, inputs: int) -> Shape:
    return Shape(panel_type(Kernel(type, layout)), inputs, padded(outputs))


def _starts(shapes: tuple[Shape, ...]) -> list[int]:
    """Return each part's first output, and then the matrix's count of them."""
    return list(itertools.accumulate((shape.outputs for shape in shapes), initial=0))


@functools.cache
def _panel_bytes(shape: Shape) -> int:
    return lib.panel_bytes([{"type": shape.type, "inputs": shape.inputs, "width": shape.outputs}])


@functools.cache
def _divide(shapes: tuple[Shape, ...], tasks: int, widest: int) -> tuple[dict[str, int], ...]:
    """Return even panels, cut again wherever the type changes."""
    if not shapes:
        return ()
    *starts, outputs = _starts(shapes)
    placed = list(zip(starts, shapes, strict=True))
    count = tasks * math.ceil(outputs / (tasks * widest))
    cuts = {outputs // STRIP * number // count * STRIP for number in range(count + 1)}
    cuts |= {start for (_, before), (start, shape) in itertools.pairwise(placed) if shape.type != before.type}
    panels = []
    for first, stop in itertools.pairwise(sorted(cuts)):
        shape = next(shape for start, shape in reversed(placed) if start <= first)
        panels.append({"type": shape.type, "inputs": shape.inputs, "first": first, "width": stop - first})
    return tuple(panels)


def _unreadable(tensor: Tensor) -> InputError:
    return InputError(f"{tensor.name} is of type {tensor.type}, which is not read; use another quantization.")
