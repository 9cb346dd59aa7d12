"""One quantized matrix in memory. Every format that is read is `(value of a symbol - zero) x scale x factor`.

There is one scale and one zero for each block, and one factor for the matrix. Blocks at the edges may be partial.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch

from trimtab.checkpoint.packings import Packing

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # scales stored as 2^(byte - 127)


@dataclass(frozen=True)
class Quantized:
    packing: Packing
    symbols: torch.Tensor  # [rows, columns]
    scales: torch.Tensor  # [row blocks, column blocks], in the type that they are stored in
    zeros: torch.Tensor  # [row blocks, column blocks], whole numbers in float32
    factor: float
    block: tuple[int, int]
    powers_of_two: bool

    def decode(self) -> torch.Tensor:
        blocks = self._to_blocks(self.packing.values(self.symbols))
        if self.zeros.any():
            blocks -= _per_block(self.zeros)
        return self._from_blocks(blocks.mul_(self._steps(self.scales)))

    def take(self, indices: torch.Tensor, axis: int) -> Self:
        """The given rows or columns. Each new block has its first member's scale, so only whole blocks are exact."""
        size = self.block[axis]
        blocks = indices[::size] // size
        return replace(
            self,
            symbols=self.symbols.index_select(axis, indices),
            scales=self.scales.index_select(axis, blocks),
            zeros=self.zeros.index_select(axis, blocks),
        )

    def with_room_for(self, values: torch.Tensor) -> Self:
        """The same symbols under a factor that is doubled until the highest scale that can be stored spans `values`."""
        reach = self.packing.limits[1] * torch.finfo(self.scales.dtype).max * self.factor
        excess = float(values.abs().max().nan_to_num(0, 0)) / reach
        return replace(self, factor=self.factor * 2 ** math.ceil(math.log2(excess))) if excess > 1.01 else self

    def encode(self, values: torch.Tensor) -> Self:
        """The nearest that this matrix's format, zeros and factor come to `values`.

        Each block takes the better of two scales. One just spans the values. The other best fits the present symbols
        to them, so that weights which a refit barely moved, or only rescaled, are not rounded a second time.
        """
        wanted, zeros, (low, high) = self._to_blocks(values), _per_block(self.zeros), self.packing.limits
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

    def _steps(self, scales: torch.Tensor) -> torch.Tensor:
        plain = (scales.view(torch.uint8).float() - 127).exp2() if scales.dtype in EXPONENTS else scales.float()
        return _per_block(plain * self.factor)

    def _stored(self, steps: torch.Tensor, up: torch.Tensor | bool) -> torch.Tensor:
        """Steps as scales of the stored type. A power of two is the nearest one, or with `up` the next."""
        dtype, scales = self.scales.dtype, (steps / self.factor).clamp(min=1e-30)
        if dtype in EXPONENTS or self.powers_of_two:
            exponents = torch.where(
                torch.as_tensor(up, device=steps.device), scales.log2().ceil(), scales.log2().round()
            )
            if dtype in EXPONENTS:
                return (exponents + 127).clamp(0, 254).byte().view(dtype)
            scales = exponents.exp2()
        limits = torch.finfo(dtype)
        return scales.clamp(limits.tiny * limits.eps, limits.max).to(dtype)

    def _to_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        """[row blocks, rows in one, column blocks, columns in one]."""
        (down, across), (height, width) = self.scales.shape, self.block
        if matrix.shape != (down * height, across * width):
            matrix = torch.nn.functional.pad(
                matrix, (0, across * width - matrix.shape[1], 0, down * height - len(matrix))
            )
        return matrix.reshape(down, height, across, width)

    def _from_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        rows, columns = self.symbols.shape
        return blocks.flatten(0, 1).flatten(1)[:rows, :columns].contiguous()


def _per_block(values: torch.Tensor) -> torch.Tensor:
    return values[:, None, :, None]
