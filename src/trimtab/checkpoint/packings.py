"""How quantized numbers lie in a tensor. Unpacked, every format has one byte, a *symbol*, for each weight."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # bit 3 is the sign


@dataclass(frozen=True)
class Packing:
    table: torch.Tensor  # each symbol's value
    nearest: Callable[[torch.Tensor], torch.Tensor]  # values within the table's range, to symbols
    unpack: Callable[[torch.Tensor, int], torch.Tensor]  # a stored tensor and its true column count, to symbols
    pack: Callable[[torch.Tensor], torch.Tensor]

    @property
    def limits(self) -> tuple[float, float]:
        finite = self.table[self.table.isfinite()]
        return float(finite.min()), float(finite.max())

    def values(self, symbols: torch.Tensor) -> torch.Tensor:
        return self.table.to(symbols.device).index_select(0, symbols.flatten().int()).view(symbols.shape)


@cache
def one_byte(dtype: torch.dtype) -> Packing:
    """FP8 and INT8."""
    return Packing(
        table=torch.arange(256).to(torch.uint8).view(dtype).float(),
        nearest=lambda values: (values if dtype.is_floating_point else values.round()).to(dtype).view(torch.uint8),
        unpack=lambda stored, _: stored.view(torch.uint8),
        pack=lambda symbols: symbols.view(dtype),
    )


@cache
def fp4(dtype: torch.dtype) -> Packing:
    """E2M1, two to a byte, the earlier in the low half."""

    def nearest(values: torch.Tensor) -> torch.Tensor:
        midpoints = (FP4_MAGNITUDES[1:] + FP4_MAGNITUDES[:-1]).to(values.device) / 2
        return torch.bucketize(values.abs(), midpoints, out_int32=True).to(torch.uint8) | values.signbit().byte() << 3

    def unpack(stored: torch.Tensor, _: int) -> torch.Tensor:
        pairs = stored.view(torch.uint8).flatten(1)
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)

    return Packing(
        table=torch.cat([FP4_MAGNITUDES, -FP4_MAGNITUDES]),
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
        table=torch.arange(-half, half).float(),
        nearest=lambda values: (values.round() + half).byte(),
        unpack=unpack,
        pack=lambda symbols: pack_to_int32((symbols.short() - half).to(torch.int8), bits),
    )
