"""Does as `sub_blocks.py` on a CPU, through the C kernels in `core/`, on as many threads as torch has."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import gguf
import numpy as np
import torch

from trimtab.quantize.block_types import BlockType
from trimtab.quantize.core import ffi, lib
from trimtab.quantize.grids import Lattice, NonLinear, codebook
from trimtab.quantize.sub_blocks import Affine, Metric

KERNELS = [name for name in ("avx512", "avx2", "portable") if lib.find_kernel(name.encode())]  # the fastest first
FEWEST_ROWS_PER_THREAD = 512


def fit(weights: torch.Tensor, importance: torch.Tensor, block_type: BlockType) -> Affine:
    return _run(block_type, 0, weights=weights, importance=importance)


def quantize(
    weights: torch.Tensor, metric: Metric, block: Affine, block_type: BlockType, reach: int
) -> tuple[torch.Tensor, Affine]:
    values = weights.new_empty(weights.shape)
    tensors = metric._asdict() | {"block_scale": block.scale, "block_min": block.offset, "values": values}
    return values, _run(block_type, reach, weights=weights, **tensors)


def _run(block_type: BlockType, reach: int, weights: torch.Tensor, **others: torch.Tensor | None) -> Affine:
    """The tensors have the names of `SubBlock`'s fields."""
    matrices, _, rows = weights.shape
    found = Affine(weights.new_empty(matrices, 1, rows), weights.new_empty(matrices, 1, rows))
    tensors = others | found._asdict() | {"weights": weights}
    buffers = {
        name: ffi.from_buffer("float[]", tensor.float().contiguous().numpy())
        for name, tensor in tensors.items()
        if tensor is not None
    }
    c_type, _ = _c_type(block_type)
    work = ffi.new("SubBlock *", {"type": c_type, "matrices": matrices, "rows": rows, "reach": reach, **buffers})

    kernel = lib.find_kernel(KERNELS[0].encode())
    parts = max(1, min(torch.get_num_threads(), matrices * rows // FEWEST_ROWS_PER_THREAD))
    helpers = [_pool().submit(kernel, work, part, parts) for part in range(1, parts)]
    kernel(work, 0, parts)
    for helper in helpers:
        helper.result()
    return found


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())


@cache
def _c_type(block_type: BlockType) -> tuple[Any, list[Any]]:
    """Return the struct, and what it points to, which must live as long."""
    grid = block_type.grid
    fields: dict[str, Any] = {"inputs": block_type.sub_block, "width": grid.width}
    if block_type.levels:
        scales = block_type.levels
        fields |= {"scale_count": len(scales), "first_scale": scales.start, "scale_step": scales.step}

    levels: list[float] = []
    referents: list[Any] = []
    if isinstance(grid, Lattice):
        levels, tables = _lattice_tables(grid)
        fields["lattice"] = ffi.new("Lattice *", tables)
        referents = [tables, fields["lattice"]]
    else:
        fields |= {"lowest": grid.lowest, "highest": grid.highest, "step": grid.step}
    if isinstance(grid, NonLinear):
        levels = list(gguf.quants.IQ4_NL.kvalues)
    return ffi.new("Type *", fields | {"level_count": len(levels), "levels": levels}), referents


def _lattice_tables(grid: Lattice) -> tuple[list[float], dict[str, Any]]:
    """Return the magnitudes that occur in the codewords, and the fields of a `Lattice`."""
    words = codebook(grid.type, torch.device("cpu")).numpy()
    size = words.shape[1]
    levels, places = np.unique(words, return_inverse=True)
    half_levels, numbers = np.unique(places.reshape(-1, size // 2), axis=0, return_inverse=True)
    lefts, rights = np.unique(numbers.reshape(-1, 2), axis=0).T  # sorted by the left half
    return levels.tolist(), {
        "size": size,
        "parity": grid.parity,
        "rms": grid.rms,
        "halves": len(half_levels),
        "half_levels": ffi.new("uint8_t[]", half_levels.ravel().tolist()),
        "first_partner": ffi.new("int[]", lefts.searchsorted(np.arange(len(half_levels) + 1)).tolist()),
        "partners": ffi.new("uint8_t[]", rights.tolist()),
    }
