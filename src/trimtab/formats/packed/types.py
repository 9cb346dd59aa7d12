"""How a matrix is stored in safetensors: as a few tensors, each with a row for each of its rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from trimtab.formats.gguf.write.encoding import as_floats
from trimtab.formats.safetensors.quantized import fp4
from trimtab.formats.safetensors.writer import DTYPE_NAMES
from trimtab.layerwise.products import transposed
from trimtab.quantize.block_types import BlockType, QuantizedBlocks
from trimtab.quantize.gptq import Gptq, quantize
from trimtab.quantize.grids import Fp4, Fp8, Integers
from trimtab.quantize.output_side import Encoder

WEIGHT = ".weight"
PACKED = ".weight_packed"
SCALE = ".weight_scale"
SHAPE = ".weight_shape"
GLOBAL_SCALE = ".weight_global_scale"
SCALES = ".scales"
BIASES = ".biases"
# The squared error over the variance of Gaussian weights, by bits and then by group size.
SYMMETRIC_ERRORS = {
    4: {32: 0.0066, 64: 0.0081, 128: 0.0094},
    8: {32: 0.000027, 64: 0.000034, 128: 0.000041},
}
AFFINE_ERRORS = {
    2: {32: 0.089, 64: 0.106, 128: 0.117},
    3: {32: 0.021, 64: 0.027, 128: 0.033},
    4: {32: 0.0049, 64: 0.0066, 128: 0.0084},
    5: {32: 0.00117, 64: 0.00161, 128: 0.00208},
    6: {32: 0.00030, 64: 0.00041, 128: 0.00053},
    8: {32: 0.000033, 64: 0.000041, 128: 0.000051},
}
FP8_HEADROOM = 1.25  # of a row's scale, for error feedback. A float loses no precision by it

Tensors = Mapping[str, torch.Tensor]  # by the ending of the name on disk


class Part(NamedTuple):
    """What one row of a matrix has in one of its tensors."""

    dtype: torch.dtype
    numbers: int

    @property
    def nbytes(self) -> int:
        return self.numbers * self.dtype.itemsize


@dataclass(frozen=True)
class PackedType(ABC):
    dtype: torch.dtype  # the model's, which its scales have too

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def error(self) -> float:
        """The squared error over the variance of Gaussian weights, which the allocator weighs types by."""

    @abstractmethod
    def takes(self, inputs: int) -> bool: ...

    @abstractmethod
    def parts(self, inputs: int) -> dict[str, Part]:
        """Return the tensors by their endings, in the order in which an encoder joins a row's bytes."""

    @abstractmethod
    def encoder(self, hessians: torch.Tensor | None, scale_reach: int, global_scale: torch.Tensor | float) -> Encoder:
        """Only NVFP4 reads `global_scale`."""

    @abstractmethod
    def decode(self, tensors: Tensors) -> torch.Tensor: ...

    def constants(self, shape: tuple[int, ...]) -> Tensors:
        """Return the tensors that the matrix has one of."""
        return {}

    def scaled_together(self, inputs: int) -> int:
        """Return how many weights share a scale that takes any gain, or 0 where there is none."""
        return 0


@dataclass(frozen=True)
class Floats(PackedType):
    error = 0.0

    @property
    def name(self) -> str:
        return DTYPE_NAMES[self.dtype]

    def takes(self, inputs: int) -> bool:
        return True

    def parts(self, inputs: int) -> dict[str, Part]:
        return {WEIGHT: Part(self.dtype, inputs)}

    def encoder(self, hessians: torch.Tensor | None, scale_reach: int, global_scale: torch.Tensor | float) -> Encoder:
        return partial(as_floats, self.dtype)

    def decode(self, tensors: Tensors) -> torch.Tensor:
        return tensors[WEIGHT].float()


@dataclass(frozen=True)
class Quantized(PackedType):
    @property
    @abstractmethod
    def block_type(self) -> BlockType: ...

    @property
    def error(self) -> float:
        return self.block_type.error

    def takes(self, inputs: int) -> bool:
        return inputs % self.block_type.block == 0

    def encoder(self, hessians: torch.Tensor | None, scale_reach: int, global_scale: torch.Tensor | float) -> Encoder:
        gptq = None if hessians is None else Gptq(hessians, self.block_type, scale_reach)

        def encode_rows(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            factor = self._factor(matrices, global_scale)
            scaled = matrices * factor
            blocks = gptq.quantize(scaled) if gptq else quantize(scaled, self.block_type)
            tensors = self._pack(blocks, factor)
            data = torch.cat([tensors[ending].view(torch.uint8) for ending in self.parts(matrices.shape[-1])], -1)
            return self.decode(tensors), data

        return encode_rows

    def _factor(self, matrices: torch.Tensor, global_scale: torch.Tensor | float) -> torch.Tensor | float:
        """Return what the weights are multiplied by before they are quantized."""
        return 1

    @abstractmethod
    def _pack(self, blocks: QuantizedBlocks, factor: torch.Tensor | float) -> Tensors: ...


@dataclass(frozen=True)
class Grouped(Quantized):
    bits: int
    group: int

    @property
    def name(self) -> str:
        return f"W{self.bits}G{self.group}"

    def scaled_together(self, inputs: int) -> int:
        return self.group


@dataclass(frozen=True)
class Symmetric(Grouped):
    """compressed-tensors' `pack-quantized`. It has no zero points, which transformers does not read for experts."""

    @property
    def block_type(self) -> BlockType:
        return BlockType(Integers(-self._zero, self._zero - 1), SYMMETRIC_ERRORS[self.bits][self.group], self.group)

    @property
    def _zero(self) -> int:
        return 2 ** (self.bits - 1)

    def parts(self, inputs: int) -> dict[str, Part]:
        return {PACKED: Part(torch.int32, inputs * self.bits // 32), SCALE: Part(self.dtype, inputs // self.group)}

    def constants(self, shape: tuple[int, ...]) -> Tensors:
        return {SHAPE: torch.tensor(shape)}

    def decode(self, tensors: Tensors) -> torch.Tensor:
        return _scaled(unpack_bits(tensors[PACKED], self.bits) - self._zero, tensors[SCALE])

    def _pack(self, blocks: QuantizedBlocks, factor: torch.Tensor | float) -> Tensors:
        codes = _by_row(blocks.values + self._zero, torch.uint8)
        return {PACKED: pack_bits(codes, self.bits), SCALE: _by_row(blocks.block_scale, self.dtype)}


@dataclass(frozen=True)
class Affine(Grouped):
    """MLX's: a weight is scale x code + bias."""

    @property
    def block_type(self) -> BlockType:
        return BlockType(Integers(0, 2**self.bits - 1), AFFINE_ERRORS[self.bits][self.group], self.group)

    def parts(self, inputs: int) -> dict[str, Part]:
        groups = Part(self.dtype, inputs // self.group)
        return {WEIGHT: Part(torch.uint32, inputs * self.bits // 32), SCALES: groups, BIASES: groups}

    def decode(self, tensors: Tensors) -> torch.Tensor:
        values = _scaled(unpack_bits(tensors[WEIGHT], self.bits), tensors[SCALES])
        return values.add_(tensors[BIASES].repeat_interleave(self.group, -1))

    def _pack(self, blocks: QuantizedBlocks, factor: torch.Tensor | float) -> Tensors:
        """A bias makes up for its scale's rounding, at the group's mean code."""
        scales = blocks.block_scale.to(self.dtype)
        mean_codes = blocks.values.unflatten(1, (-1, self.group)).mean(2)
        biases = blocks.block_min + (blocks.block_scale - scales) * mean_codes
        return {
            WEIGHT: pack_bits(_by_row(blocks.values, torch.uint8), self.bits),
            SCALES: _by_row(scales, self.dtype),
            BIASES: _by_row(biases, self.dtype),
        }


@dataclass(frozen=True)
class RowFp8(Quantized):
    """compressed-tensors' `float-quantized`, with a scale for each row."""

    name = "FP8"
    block_type = BlockType(Fp8(), 0.0007, 32)

    def parts(self, inputs: int) -> dict[str, Part]:
        return {WEIGHT: Part(torch.float8_e4m3fn, inputs), SCALE: Part(self.dtype, 1)}

    def encoder(self, hessians: torch.Tensor | None, scale_reach: int, global_scale: torch.Tensor | float) -> Encoder:
        return super().encoder(hessians, 0, global_scale)

    def decode(self, tensors: Tensors) -> torch.Tensor:
        return _scaled(tensors[WEIGHT].float(), tensors[SCALE])

    def scaled_together(self, inputs: int) -> int:
        return inputs

    def _factor(self, matrices: torch.Tensor, global_scale: torch.Tensor | float) -> torch.Tensor:
        scales = matrices.abs().amax(-1, keepdim=True) * FP8_HEADROOM / Fp8.highest
        return 1 / scales.clamp_(min=torch.finfo(torch.float16).tiny).to(self.dtype).float()

    def _pack(self, blocks: QuantizedBlocks, factor: torch.Tensor | float) -> Tensors:
        return {WEIGHT: _by_row(blocks.values, torch.float8_e4m3fn), SCALE: torch.as_tensor(1 / factor).to(self.dtype)}


@dataclass(frozen=True)
class Nvfp4(Quantized):
    """compressed-tensors' `nvfp4-pack-quantized`: a weight is value x scale / global scale."""

    name = "NVFP4"
    block_type = BlockType(Fp4(), 0.0067, 16)

    def parts(self, inputs: int) -> dict[str, Part]:
        return {PACKED: Part(torch.uint8, inputs // 2), SCALE: Part(torch.float8_e4m3fn, inputs // 16)}

    def constants(self, shape: tuple[int, ...]) -> Tensors:
        return {GLOBAL_SCALE: torch.ones(1)}

    def decode(self, tensors: Tensors) -> torch.Tensor:
        codes = unpack_bits(tensors[PACKED], 4).byte()
        return _scaled(fp4(torch.uint8).values(codes), tensors[SCALE]) / tensors[GLOBAL_SCALE]

    def _factor(self, matrices: torch.Tensor, global_scale: torch.Tensor | float) -> torch.Tensor | float:
        return global_scale

    def _pack(self, blocks: QuantizedBlocks, factor: torch.Tensor | float) -> Tensors:
        return {
            PACKED: pack_bits(fp4(torch.uint8).nearest(_by_row(blocks.values, torch.float32)), 4),
            SCALE: _by_row(blocks.block_scale, torch.float8_e4m3fn),
            GLOBAL_SCALE: torch.as_tensor(factor),
        }


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the bytes of each row as one stream of bits, the lowest first."""
    shifts = bits * torch.arange(8, device=codes.device)
    words = (codes.unflatten(-1, (-1, 8)).long() << shifts).sum(-1, keepdim=True)
    return words.view(torch.uint8)[..., :bits].flatten(-2).contiguous()


def unpack_bits(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Undo `pack_bits`, to float32."""
    runs = packed.view(torch.uint8).unflatten(-1, (-1, bits))
    words = torch.nn.functional.pad(runs, (0, 8 - bits)).contiguous().view(torch.int64)
    shifts = bits * torch.arange(8, device=packed.device)
    return (words >> shifts & 2**bits - 1).flatten(-2).float()


def _by_row(by_input: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return transposed(by_input).to(dtype).contiguous()


def _scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)
