"""Multiplies each block of a GGUF's tensor by a gain, in place and with the integer codes untouched."""

import numpy as np
import torch

from trimtab.formats.gguf.header import Tensor
from trimtab.formats.gguf.types import block_of
from trimtab.quantize.block_types import BLOCK_TYPES

# Where a block's half-precision `d` and any `m` stand among its 16-bit words. Other types start with `d` alone.
HALVES = {"Q2_K": slice(-2, None), **dict.fromkeys(("Q3_K", "Q6_K"), slice(-1, None))}
HALVES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(2))


def scaled_together(type: str) -> int:
    """Return how many weights take one gain. Floats have no blocks, and MXFP4's scales are powers of two."""
    return BLOCK_TYPES[type].block if type in BLOCK_TYPES else 0


def rescale(tensor: Tensor, gains: torch.Tensor) -> None:
    """`gains` has one number for each block, in the file's order."""
    words = np.memmap(tensor.path, np.float16, "r+", tensor.start, (len(gains), block_of(tensor.type).size // 2))
    words[:, HALVES.get(tensor.type, slice(1))] *= gains.float().cpu().numpy()[:, None]
    words.flush()
