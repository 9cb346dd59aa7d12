"""Encodes float matrices as GGUF stores them."""

from functools import partial

import gguf
import numpy as np
import torch

from trimtab.formats.gguf.write.packing import pack
from trimtab.quantize.block_types import BLOCK_TYPES, check_half_range
from trimtab.quantize.gptq import Gptq, quantize
from trimtab.quantize.output_side import Encoder

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WEIGHTS_AT_ONCE = 1 << 19
MXFP4 = "MXFP4"
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def encode(name: str, values: torch.Tensor, type: str) -> torch.Tensor:
    """Return the bytes of `values`, [rows, inputs] or a vector. Q4_0 and Q8_0 have llama-quantize's own."""
    if type == "I32":
        return values.int().contiguous().view(torch.uint8)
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
    return torch.cat([pack(quantize(part[None], BLOCK_TYPES[type]), type)[0] for part in parts])


def calibrated_encoder(type: str, hessians: torch.Tensor, scale_reach: int) -> Encoder:
    """Return what quantizes any rows of matrices that have these damped Hessians."""
    if type in FLOATS:
        return partial(as_floats, FLOATS[type])
    if type == MXFP4:
        return mxfp4
    gptq = Gptq(hessians, BLOCK_TYPES[type], scale_reach)

    def encode_rows(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        quantized = gptq.quantize(matrices)
        return quantized.decode(), pack(quantized, type)

    return encode_rows


def as_floats(dtype: torch.dtype, matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = matrices.to(dtype).contiguous()
    return values.float(), values.view(torch.uint8)


def mxfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the nearest MXFP4 values to [..., inputs], and their bytes. Values that came from MXFP4 do not change."""
    blocks = values.unflatten(-1, (-1, 32))
    levels = values.new_tensor(FP4_VALUES)
    exponents = (blocks.abs().amax(-1, keepdim=True) / 7).log2().ceil().clamp(min=-125)  # up to 7 rounds to 6
    codes = torch.bucketize((blocks.abs() / exponents.exp2()).contiguous(), (levels[1:] + levels[:-1]) / 2)
    low, high = (codes + 8 * (blocks < 0)).to(torch.uint8).chunk(2, -1)
    data = torch.cat([(exponents + 127).to(torch.uint8), low | high << 4], -1)
    return (levels[codes] * exponents.exp2()).copysign_(blocks).flatten(-2), data.flatten(-2)
