"""How quantized numbers lie in a tensor. Unpacked, every format has one byte, a *symbol*, for each weight."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # bit 3 is the sign


@dataclass(frozen=True)
class Packing:
    limits: tuple[float, float]  # the lowest value and the highest
    values: Callable[[torch.Tensor], torch.Tensor]  # symbols to float32
    nearest: Callable[[torch.Tensor], torch.Tensor]  # values within the limits, to symbols
    unpack: Callable[[torch.Tensor, int], torch.Tensor]  # a stored tensor and its true column count, to symbols
    pack: Callable[[torch.Tensor], torch.Tensor]


@cache
def one_byte(dtype: torch.dtype) -> Packing:
    """FP8 and INT8."""
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return Packing(
        limits=(info.min, info.max),
        values=_e4m3_values if dtype == torch.float8_e4m3fn else lambda symbols: symbols.view(dtype).float(),
        nearest=lambda values: (values if dtype.is_floating_point else values.round()).to(dtype).view(torch.uint8),
        unpack=lambda stored, _: stored.view(torch.uint8),
        pack=lambda symbols: symbols.view(dtype),
    )


@cache
def fp4(dtype: torch.dtype) -> Packing:
    """E2M1, two to a byte, the earlier in the low half."""

    def values(symbols: torch.Tensor) -> torch.Tensor:
        """Moved into a float16's places, the bits are the value over 2^14."""
        bits = (symbols & 7 | (symbols & 8) << 3).short().mul_(512)
        return bits.view(torch.float16).float().mul_(2**14)

    def nearest(values: torch.Tensor) -> torch.Tensor:
        midpoints = (FP4_MAGNITUDES[1:] + FP4_MAGNITUDES[:-1]).to(values.device) / 2
        return torch.bucketize(values.abs(), midpoints, out_int32=True).to(torch.uint8) | values.signbit().byte() << 3

    def unpack(stored: torch.Tensor, _: int) -> torch.Tensor:
        pairs = stored.view(torch.uint8).flatten(1)
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)

    return Packing(
        limits=(-6, 6),
        values=values,
        nearest=nearest,
        unpack=unpack,
        pack=lambda symbols: (symbols[:, 0::2] | symbols[:, 1::2] << 4).view(dtype),
    )


@cache
def packed_integers(bits: int) -> Packing:
    """compressed-tensors' signed integers in 32-bit words."""
    # The library takes seconds to import, so only the models that need it wait for it.
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    half = 2 ** (bits - 1)

    def unpack(stored: torch.Tensor, columns: int) -> torch.Tensor:
        return (unpack_from_int32(stored, bits, torch.Size([len(stored), columns])).short() + half).byte()

    return Packing(
        limits=(-half, half - 1),
        values=lambda symbols: symbols.float().sub_(half),
        nearest=lambda values: (values.round() + half).byte(),
        unpack=unpack,
        pack=lambda symbols: pack_to_int32((symbols.short() - half).to(torch.int8), bits),
    )


def _e4m3_values(symbols: torch.Tensor) -> torch.Tensor:
    """Moved into a float16's places, the bits are the value over 256. A CPU does that ten times faster than a cast."""
    bits = symbols.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000)
    has_nan = (symbols & 0x7F).max() == 0x7F
    return symbols.view(torch.float8_e4m3fn).float() if has_nan else bits.view(torch.float16).float().mul_(256)
