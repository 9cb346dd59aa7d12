"""Encodes float matrices as GGUF stores them, with no calibration."""

import gguf
import numpy as np
import torch

from trimtab.decider.litert.gptq import find_codes, find_scales, signed_absmax
from trimtab.formats.gguf.write.packing import pack
from trimtab.quantize.block_types import BLOCK_TYPES, QuantizedBlocks, check_half_range
from trimtab.quantize.gptq import quantize

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WEIGHTS_AT_ONCE = 1 << 19
MXFP4 = "MXFP4"
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def encode(name: str, values: torch.Tensor, type: str) -> torch.Tensor:
    """Return the bytes of `values`, [rows, inputs] or a vector. Q4_0 and Q8_0 have llama-quantize's own."""
    check_half_range(name, values)
    if type in FLOATS:
        return values.to(FLOATS[type]).contiguous().view(torch.uint8)
    if type in ("Q4_0", "Q8_0"):
        with np.errstate(all="ignore"):
            return torch.from_numpy(gguf.quantize(values.contiguous().cpu().numpy(), gguf.GGMLQuantizationType[type]))
    if type == MXFP4:
        return mxfp4(values)[1]
    if type not in BLOCK_TYPES:
        raise ValueError(f"There is no encoder for the GGUF type {type}")
    parts = values.split(max(1, WEIGHTS_AT_ONCE // values.shape[1]))
    return torch.cat(
        [pack(_q6_k(one) if type == "Q6_K" else quantize(one[None], BLOCK_TYPES[type]), type)[0] for one in parts]
    )


def mxfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the nearest MXFP4 values to [..., inputs], and their bytes. Values that came from MXFP4 do not change."""
    blocks = values.unflatten(-1, (-1, 32))
    levels = values.new_tensor(FP4_VALUES)
    exponents = (blocks.abs().amax(-1, keepdim=True) / 7).log2().ceil().clamp(min=-125)  # up to 7 rounds to 6
    codes = torch.bucketize((blocks.abs() / exponents.exp2()).contiguous(), (levels[1:] + levels[:-1]) / 2)
    low, high = (codes + 8 * (blocks < 0)).to(torch.uint8).chunk(2, -1)
    data = torch.cat([(exponents + 127).to(torch.uint8), low | high << 4], -1)
    return (levels[codes] * exponents.exp2()).copysign_(blocks).flatten(-2), data.flatten(-2)


def _q6_k(values: torch.Tensor) -> QuantizedBlocks:
    """Round as the head of a plain `q4_0` export always has been, whose bytes receipts depend on."""
    scales = find_scales(values, 16, -32)
    d = (signed_absmax(scales.unflatten(1, (-1, 16)))[..., 0] / -128).half().float()
    s = find_codes(scales, d, -128).float()
    codes = find_codes(values, s * d.repeat_interleave(16, 1), -32).float()
    return QuantizedBlocks(*(one.T[None] for one in (codes, s, 0 * s, d, 0 * d)))
