"""Floats to GGUF's standard blocks."""

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from trimtab.quantize.gptq import Inputs, find_codes, find_scales

LOWEST_CODES = {"Q4_0": -8, "Q8_0": -128}


def encode(values: torch.Tensor, type: str, inputs: Inputs | None = None) -> NDArray[np.generic]:
    """Without `inputs`, Q4_0 and Q8_0 have the bytes that llama-quantize gives."""
    if type == "Q6_K":
        return _q6_k(values)
    if type not in LOWEST_CODES:
        return (values.half() if type == "F16" else values).cpu().numpy()
    if inputs is None:
        with np.errstate(all="ignore"):
            return gguf.quantize(values.contiguous().cpu().numpy(), gguf.GGMLQuantizationType[type])
    # Q8_0 leaves -128 unused, because llama.cpp's kernels negate its codes.
    scales = (
        find_scales(values, 32, -8, inputs.importance) if type == "Q4_0" else _largest(values, 32).abs() / 127
    ).half()
    codes = find_codes(values, scales.float(), LOWEST_CODES[type], inputs).reshape(-1, 32)
    if type == "Q4_0":
        low, high = (codes + 8).view(torch.uint8).chunk(2, -1)
        return _side_by_side(scales.reshape(-1, 1), low | high << 4)
    return _side_by_side(scales.reshape(-1, 1), codes.clamp(min=-127))


def _q6_k(values: torch.Tensor) -> NDArray[np.uint8]:
    """256 weights: their low nibbles, their top two bits, an int8 scale for every 16, and the scale of those."""
    scales = find_scales(values, 16, -32)
    outer = (_largest(scales, 16) / -128).half()
    inner = find_codes(scales, outer.float(), -128)
    codes = (find_codes(values, inner * outer.float().repeat_interleave(16, 1), -32) + 32).view(torch.uint8)
    first, second = codes.view(-1, 2, 2, 64).unbind(2)
    tops = (codes.view(-1, 2, 4, 32) >> 4).unbind(2)
    low, high = first & 15 | second << 4, tops[0] | tops[1] << 2 | tops[2] << 4 | tops[3] << 6
    return _side_by_side(low.flatten(1), high.flatten(1), inner.view(-1, 16), outer.view(-1, 1))


def _largest(values: torch.Tensor, block: int) -> torch.Tensor:
    """Each block's value of the greatest size, with its sign."""
    blocks = values.unflatten(1, (-1, block))
    return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))[..., 0]


def _side_by_side(*fields: torch.Tensor) -> NDArray[np.uint8]:
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1).cpu().numpy()
