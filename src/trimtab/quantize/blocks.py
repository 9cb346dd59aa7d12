"""Encodes float matrices as GGUF's standard block types."""

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from trimtab.layerwise.hessian import Hessian
from trimtab.quantize.gptq import find_codes, find_scales, signed_absmax

FLOATS = {"F32": torch.float32, "F16": torch.float16}


def encode(values: torch.Tensor, type: str, hessian: Hessian | None = None) -> NDArray[np.generic]:
    """Return `values`, [out, in], as GGUF stores them. With no `hessian`, Q4_0 and Q8_0 have llama-quantize's bytes."""
    if type in FLOATS:
        return values.to(FLOATS[type]).cpu().numpy()
    if type == "Q6_K":
        return _q6_k(values)
    if type not in ("Q4_0", "Q8_0"):
        raise ValueError(f"There is no encoder for the GGUF type {type}")
    if hessian is None:
        with np.errstate(all="ignore"):
            return gguf.quantize(values.contiguous().cpu().numpy(), gguf.GGMLQuantizationType[type])
    return _q4_0(values, hessian) if type == "Q4_0" else _q8_0(values, hessian)


def _q4_0(values: torch.Tensor, hessian: Hessian) -> NDArray[np.uint8]:
    scales = find_scales(values, 32, -8, hessian.importance).half()
    low, high = (find_codes(values, scales.float(), -8, hessian).reshape(-1, 32) + 8).view(torch.uint8).chunk(2, -1)
    return _side_by_side(scales.reshape(-1, 1), low | high << 4)


def _q8_0(values: torch.Tensor, hessian: Hessian) -> NDArray[np.uint8]:
    scales = (values.unflatten(1, (-1, 32)).abs().amax(-1) / 127).half()
    codes = find_codes(values, scales.float(), -128, hessian).reshape(-1, 32)
    return _side_by_side(scales.reshape(-1, 1), codes.clamp(min=-127))  # llama.cpp's kernels negate the codes


def _q6_k(values: torch.Tensor) -> NDArray[np.uint8]:
    """Encode blocks of 256: low nibbles, top two bits, an int8 scale for every 16 weights, and the scale of those."""
    scales = find_scales(values, 16, -32)
    outer = (signed_absmax(scales.unflatten(1, (-1, 16)))[..., 0] / -128).half()
    inner = find_codes(scales, outer.float(), -128)
    codes = (find_codes(values, inner * outer.float().repeat_interleave(16, 1), -32) + 32).view(torch.uint8)
    first, second = codes.view(-1, 2, 2, 64).unbind(2)
    tops = (codes.view(-1, 2, 4, 32) >> 4).unbind(2)
    low, high = first & 15 | second << 4, tops[0] | tops[1] << 2 | tops[2] << 4 | tops[3] << 6
    return _side_by_side(low.flatten(1), high.flatten(1), inner.view(-1, 16), outer.view(-1, 1))


def _side_by_side(*fields: torch.Tensor) -> NDArray[np.uint8]:
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1).cpu().numpy()
