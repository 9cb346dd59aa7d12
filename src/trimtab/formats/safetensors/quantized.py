"""One quantized matrix in memory. Every format that is read is `(value of a symbol - zero) x scale x factor`.

A symbol is a weight's code, unpacked to one byte. There is one scale and one zero for each block, and one factor for
the matrix. Blocks at the edges may be partial.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import torch
from torch.nn.functional import pad

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # scales stored as 2^(byte - 127)
FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # bit 3 is the sign


@dataclass(frozen=True)
class BitPacking:
    limits: tuple[float, float]  # the lowest value and the highest
    values: Callable[[torch.Tensor], torch.Tensor]  # symbols to float32
    nearest: Callable[[torch.Tensor], torch.Tensor]  # values within the limits, to symbols
    unpack: Callable[[torch.Tensor, int], torch.Tensor]  # a stored tensor and its true column count, to symbols
    pack: Callable[[torch.Tensor], torch.Tensor]


@cache
def one_byte(dtype: torch.dtype) -> BitPacking:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return BitPacking(
        limits=(info.min, info.max),
        values=_e4m3_values if dtype == torch.float8_e4m3fn else lambda symbols: symbols.view(dtype).float(),
        nearest=lambda values: (values if dtype.is_floating_point else values.round()).to(dtype).view(torch.uint8),
        unpack=lambda stored, _: stored.view(torch.uint8),
        pack=lambda symbols: symbols.view(dtype),
    )


@cache
def fp4(dtype: torch.dtype) -> BitPacking:
    """Return the packing of E2M1: two to a byte, the earlier in the low half."""

    def values(symbols: torch.Tensor) -> torch.Tensor:
        """Decode by moving the bits into a float16's places, where they are the value over 2^14."""
        bits = (symbols & 7 | (symbols & 8) << 3).short().mul_(512)
        return bits.view(torch.float16).float().mul_(2**14)

    def nearest(values: torch.Tensor) -> torch.Tensor:
        midpoints = (FP4_MAGNITUDES[1:] + FP4_MAGNITUDES[:-1]).to(values.device) / 2
        return torch.bucketize(values.abs(), midpoints, out_int32=True).to(torch.uint8) | values.signbit().byte() << 3

    def unpack(stored: torch.Tensor, _: int) -> torch.Tensor:
        pairs = stored.view(torch.uint8).flatten(1)
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)

    return BitPacking(
        (-6, 6), values, nearest, unpack, lambda codes: (codes[:, 0::2] | codes[:, 1::2] << 4).view(dtype)
    )


@cache
def packed_integers(bits: int) -> BitPacking:
    """Return the packing of compressed-tensors' signed integers in 32-bit words."""
    # The library takes seconds to import, so only the models that need it wait for it.
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    half = 2 ** (bits - 1)

    def unpack(stored: torch.Tensor, columns: int) -> torch.Tensor:
        return (unpack_from_int32(stored, bits, torch.Size([len(stored), columns])).short() + half).byte()

    return BitPacking(
        limits=(-half, half - 1),
        values=lambda symbols: symbols.float().sub_(half),
        nearest=lambda values: (values.round() + half).byte(),
        unpack=unpack,
        pack=lambda symbols: pack_to_int32((symbols.short() - half).to(torch.int8), bits),
    )


def _e4m3_values(symbols: torch.Tensor) -> torch.Tensor:
    """Decode by moving the bits into a float16, where they are the value over 256: ten times a CPU cast's speed."""
    bits = symbols.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000)
    has_nan = (symbols & 0x7F).max() == 0x7F
    return symbols.view(torch.float8_e4m3fn).float() if has_nan else bits.view(torch.float16).float().mul_(256)


@dataclass(frozen=True)
class QuantizedMatrix:
    packing: BitPacking
    symbols: torch.Tensor  # [rows, columns]
    scales: torch.Tensor  # [row blocks, column blocks], in the type that they are stored in
    zeros: torch.Tensor  # [row blocks, column blocks], whole numbers in float32
    factor: float
    block: tuple[int, int]
    powers_of_two: bool  # the config says that scales are, which need not be true of every matrix

    def decode(self) -> torch.Tensor:
        blocks = self._to_blocks(self.packing.values(self.symbols))
        if self.zeros.any():
            blocks -= _per_block(self.zeros)
        return self._from_blocks(blocks.mul_(self._steps(self.scales)))

    def take(self, indices: torch.Tensor, axis: int) -> Self:
        """Select rows or columns. Each new block has its first member's scale, so only whole blocks are exact."""
        size = self.block[axis]
        blocks = indices[::size] // size
        scales = self.scales.index_select(axis, blocks)
        zeros = self.zeros.index_select(axis, blocks)
        return replace(self, symbols=self.symbols.index_select(axis, indices), scales=scales, zeros=zeros)

    def with_room_for(self, values: torch.Tensor) -> Self:
        """Keep the symbols, and double the factor until the highest scale that can be stored spans `values`."""
        reach = self.packing.limits[1] * torch.finfo(self.scales.dtype).max * self.factor
        excess = float(values.abs().max().nan_to_num(0, 0)) / reach
        return replace(self, factor=self.factor * 2 ** math.ceil(math.log2(excess))) if excess > 1.01 else self

    def encode(self, values: torch.Tensor) -> Self:
        """Return the nearest that this matrix's format, zeros and factor come to `values`.

        Each block takes the better of two scales. One just spans the values. The other best fits the present symbols
        to them, so that weights which a refit barely moved, or only rescaled, are not rounded a second time.
        """
        wanted = self._to_blocks(values)
        zeros = _per_block(self.zeros)
        low, high = self.packing.limits
        present = self._to_blocks(self.packing.values(self.symbols)) - zeros
        fitted = (wanted * present).sum((1, 3)) / present.square().sum((1, 3)).clamp(min=1e-30)
        spanning = torch.maximum(
            wanted.amax((1, 3)) / (high - self.zeros).clamp(min=1),
            wanted.amin((1, 3)) / (low - self.zeros).clamp(max=-1),
        )
        del present

        def rounded(scales: torch.Tensor) -> torch.Tensor:
            return self.packing.nearest((wanted / self._steps(scales)).add_(zeros).nan_to_num_().clamp_(low, high))

        def error(scales: torch.Tensor) -> torch.Tensor:
            decoded = self.packing.values(rounded(scales)).sub_(zeros).mul_(self._steps(scales))
            return decoded.sub_(wanted).square_().sum((1, 3))

        spanning_wins = error(self._stored(spanning, up=True)) < error(self._stored(fitted, up=False))
        exact = torch.where(spanning_wins, spanning, fitted)
        scales = self._stored(exact, up=spanning_wins)
        return replace(self, symbols=self._from_blocks(rounded(scales)), scales=scales)

    @cached_property
    def _widens_exponents(self) -> bool:
        """Whether the scales are powers of two kept in a wider type. NVFP4's are E4M3, whatever the config names."""
        if not self.powers_of_two or self.scales.itemsize == 1:
            return False
        return bool((self.scales.float().frexp().mantissa <= 0.5).all())

    def _steps(self, scales: torch.Tensor) -> torch.Tensor:
        plain = (scales.view(torch.uint8).float() - 127).exp2() if scales.dtype in EXPONENTS else scales.float()
        return _per_block(plain * self.factor)

    def _stored(self, steps: torch.Tensor, up: torch.Tensor | bool) -> torch.Tensor:
        """Convert steps to scales of the stored type. A power of two is the nearest one, or with `up` the next."""
        dtype = self.scales.dtype
        scales = (steps / self.factor).clamp(min=1e-30)
        if dtype in EXPONENTS or self._widens_exponents:
            upward = torch.as_tensor(up, device=steps.device)
            exponents = torch.where(upward, scales.log2().ceil(), scales.log2().round())
            if dtype in EXPONENTS:
                return (exponents + 127).clamp(0, 254).byte().view(dtype)
            scales = exponents.exp2()
        limits = torch.finfo(dtype)
        return scales.clamp(limits.tiny * limits.eps, limits.max).to(dtype)

    def _to_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        """Pad and reshape to [row blocks, rows in one, column blocks, columns in one]."""
        down, across = self.scales.shape
        height, width = self.block
        if matrix.shape != (down * height, across * width):
            matrix = pad(matrix, (0, across * width - matrix.shape[1], 0, down * height - len(matrix)))
        return matrix.reshape(down, height, across, width)

    def _from_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        rows, columns = self.symbols.shape
        return blocks.flatten(0, 1).flatten(1)[:rows, :columns].contiguous()


def _per_block(values: torch.Tensor) -> torch.Tensor:
    return values[:, None, :, None]
