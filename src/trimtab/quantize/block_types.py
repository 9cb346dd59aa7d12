"""ggml's block types as arithmetic: a weight is `block_scale x sub_scale x value + block_min x sub_min`.

A block's scale and min are in half precision, and its sub-blocks' are small integers. In the types with blocks of 32 or
64 there is one sub-block, whose scale and min are 1. `formats/gguf/write/packing.py` has the bytes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from trimtab.errors import InputError
from trimtab.layerwise.products import transposed
from trimtab.quantize.grids import Fp4, Fp8, Integers, Lattice, NonLinear

ODD = range(1, 32, 2)
LARGEST_HALF = 65504


@dataclass(frozen=True)
class BlockType:
    grid: Integers | Lattice
    error: float  # the squared error over the variance of Gaussian weights, which the allocator weighs types by
    sub_block: int = 32
    levels: range | None = None  # of a sub-block's scale, and of any min. None where a block is one sub-block
    stored_times: int = 1  # the file holds a block's scale times this

    @property
    def block(self) -> int:
        return 256 if self.levels else self.sub_block

    @property
    def holds_floats(self) -> bool:
        """Say whether its values are FP4 or FP8, whose scales are not in half precision."""
        return isinstance(self.grid, Fp4 | Fp8)


BLOCK_TYPES = {
    "IQ2_XXS": BlockType(Lattice("IQ2_XXS", parity=True, rms=25.5), 0.110, 32, ODD, stored_times=8),
    "IQ2_XS": BlockType(Lattice("IQ2_XS", parity=True, rms=25.5), 0.084, 16, ODD, stored_times=8),
    "IQ2_S": BlockType(Lattice("IQ2_S", parity=False, rms=25.5), 0.058, 16, ODD, stored_times=8),
    "Q2_0": BlockType(Integers(-1, 2), 0.125, 64),
    "Q2_K": BlockType(Integers(0, 3), 0.068, 16, range(16)),
    "IQ3_XXS": BlockType(Lattice("IQ3_XXS", parity=True, rms=29.5), 0.033, 32, ODD, stored_times=4),
    "IQ3_S": BlockType(Lattice("IQ3_S", parity=False, rms=6.8), 0.0177, 32, ODD),
    "Q3_K": BlockType(Integers(-4, 3), 0.0205, 16, range(-32, 32)),
    "IQ4_XS": BlockType(NonLinear(), 0.0055, 32, range(-32, 32)),
    "IQ4_NL": BlockType(NonLinear(), 0.0054),
    "Q4_0": BlockType(Integers(-8, 7), 0.0065),
    "Q4_K": BlockType(Integers(0, 15), 0.0050, 32, range(64)),
    "Q4_1": BlockType(Integers(0, 15), 0.0049),
    "Q5_0": BlockType(Integers(-16, 15), 0.0016),
    "Q5_K": BlockType(Integers(0, 31), 0.00123, 32, range(64)),
    "Q5_1": BlockType(Integers(0, 31), 0.00115),
    "Q6_K": BlockType(Integers(-32, 31), 0.00030, 16, range(-128, 128)),
    "Q8_0": BlockType(Integers(-127, 127), 0.000025),  # llama.cpp's kernels negate the values, so -128 is left out
}


class QuantizedBlocks(NamedTuple):
    """Holds quantized matrices as float32 tensors, each [matrices, inputs or sub-blocks or blocks, rows]."""

    values: torch.Tensor
    sub_scales: torch.Tensor
    sub_mins: torch.Tensor
    block_scale: torch.Tensor
    block_min: torch.Tensor

    def decode(self) -> torch.Tensor:
        """Return the weights, [matrices, rows, inputs]."""
        scales = spread(self.block_scale, self.sub_scales)
        offsets = spread(self.block_min, self.sub_mins)
        by_sub_block = self.values.unflatten(1, (scales.shape[1], -1))
        return transposed(torch.addcmul(offsets[:, :, None], by_sub_block, scales[:, :, None]).flatten(1, 2))


def spread(outer: torch.Tensor, inner: torch.Tensor) -> torch.Tensor:
    """Multiply each run of `inner`'s second axis by the entry of `outer` that it falls under."""
    return (inner.unflatten(1, (outer.shape[1], -1)) * outer[:, :, None]).flatten(1, 2)


def extremes(values: torch.Tensor) -> torch.Tensor:
    return torch.stack(values.aminmax())


def check_half_range(name: str, values: torch.Tensor) -> None:
    if not extremes(values).abs().max() <= LARGEST_HALF:
        raise InputError(f"{name} has values that are not finite in half precision; restore the model.")
