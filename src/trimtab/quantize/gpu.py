"""Does as `sub_blocks.py` on a GPU, in two launches of the kernels in `gpu_kernel.py`. Importing it needs Triton."""

from functools import cache
from typing import Any

import gguf
import torch
import triton

from trimtab.quantize.block_types import BlockType
from trimtab.quantize.gpu_kernel import fit_kernel, quantize_kernel
from trimtab.quantize.grids import OVERHANGS, Lattice, NonLinear, codebook
from trimtab.quantize.sub_blocks import Affine, Metric

ROWS = 32  # of a program's tile


def fit(weights: torch.Tensor, importance: torch.Tensor, block_type: BlockType) -> Affine:
    matrices, _, rows = weights.shape
    fitted = Affine(weights.new_empty(matrices, 1, rows), weights.new_empty(matrices, 1, rows))
    table, ends = _tables(block_type, weights.device)
    _launch(fit_kernel, block_type, weights, importance, *fitted, table, ends, rows)
    return fitted


def quantize(
    weights: torch.Tensor, metric: Metric, block: Affine, block_type: BlockType, reach: int
) -> tuple[torch.Tensor, Affine]:
    matrices, inputs, rows = weights.shape
    if metric.factor is None:
        identity = torch.eye(inputs, device=weights.device).expand(matrices, -1, -1)
        metric = Metric(metric.importance, identity, identity)
    chosen = fit(weights, metric.importance, block_type)
    values = weights.new_empty(weights.shape)
    table, _ = _tables(block_type, weights.device)
    _launch(quantize_kernel, block_type, weights, *metric, *block, *chosen, values, table, rows, reach)
    return values, chosen


def constants(kernel: Any, block_type: BlockType) -> dict[str, Any]:
    """Return the kernel's arguments that are fixed when it is compiled."""
    return {name: value for name, value in _constants(block_type).items() if name in kernel.arg_names}


def _launch(kernel: Any, block_type: BlockType, weights: torch.Tensor, *others: Any) -> None:
    matrices, _, rows = weights.shape
    arguments = [given.contiguous() if isinstance(given, torch.Tensor) else given for given in (weights, *others)]
    with torch.cuda.device_of(weights):
        kernel[triton.cdiv(rows, ROWS), matrices](*arguments, **constants(kernel, block_type))


@cache
def _constants(block_type: BlockType) -> dict[str, Any]:
    grid = block_type.grid
    levels = block_type.levels or range(0)
    table, ends = _tables(block_type, torch.device("cpu"))
    found = {"ROWS": ROWS, "INPUTS": block_type.sub_block, "WIDTH": grid.width, "ENDS": len(ends)}
    found |= {"LEVELS": len(levels), "FIRST_LEVEL": levels.start, "LEVEL_STEP": levels.step}
    found |= {"WORDS": len(table), "SIZE": table.shape[-1]}
    if isinstance(grid, Lattice):
        highest = float(table.max())
        return {**found, "GRID": "lattice", "LOWEST": 0, "HIGHEST": highest, "RMS": grid.rms, "PARITY": grid.parity}
    kind = "symmetric" if grid.lowest else "affine"
    if isinstance(grid, NonLinear):
        kind = "nonlinear"
    return {**found, "GRID": kind, "LOWEST": grid.lowest, "HIGHEST": grid.highest, "RMS": 0, "PARITY": False}


@cache
def _tables(block_type: BlockType, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the grid's codewords or uneven values, and the ends that a fit tries. A type may not read both."""
    grid = block_type.grid
    if isinstance(grid, Lattice):
        return codebook(grid.type, device), torch.zeros(1, device=device)
    values = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.float32, device=device)
    return values, torch.tensor(grid.ends if grid.lowest else OVERHANGS, dtype=torch.float32, device=device)
