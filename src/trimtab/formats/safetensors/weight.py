"""One parameter as it is stored: a plain tensor, or a quantized one with its scales. Nothing is read until needed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch

from trimtab.errors import InputError
from trimtab.formats.safetensors.computed import Computed
from trimtab.formats.safetensors.quantization import Quantization
from trimtab.formats.safetensors.quantized import BitPacking, QuantizedMatrix, fp4, one_byte, packed_integers
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.transfers import upload

# The endings of the names on disk, by what the tensor is to its parameter.
CODES = (".weight", ".weight_packed", "_blocks", "")
SCALES = (".weight_scale_inv", ".weight_scale", ".scale", "_scale_inv", "_scales")
ZEROS = ".weight_zero_point"
SHAPE = ".weight_shape"
MULTIPLIER = ".weight_scale_2"
DIVISOR = ".weight_global_scale"
OF_INPUTS = (".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale")
COMPANIONS = (*SCALES, ZEROS, SHAPE, MULTIPLIER, DIVISOR, *OF_INPUTS)
PLAIN = (torch.float32, torch.bfloat16, torch.float16)
MX_BLOCK_BYTES = 16
SLAB_ROWS = 8192  # of an embedding or a head, which for a large vocabulary is gigabytes
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Weight:
    stem: str
    parts: Mapping[str, Stored]  # by the ending that follows the stem on disk
    settings: Quantization
    transposed: bool = False  # stored as [inputs, outputs]. The methods speak of [outputs, inputs] either way
    widens: bool = False  # new values are kept in float32, for a weight that will be rounded to another format

    @property
    def name(self) -> str:
        """Return the name that the parameter would have unquantized."""
        return f"{self.stem}.weight" if self._codes.startswith(".") else self.stem

    @property
    def codes(self) -> Stored:
        return self.parts[self._codes]

    @property
    def quantized(self) -> bool:
        return bool(self._scales)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stored_shape[::-1] if self.transposed else self._stored_shape

    def step(self, axis: int) -> int:
        """Return the length of the aligned runs in which rows or columns must be taken to keep their bytes."""
        axis = 1 - axis if self.transposed else axis
        return self._block[axis] if self.quantized and self._grid[axis] > 1 else 1

    def decode(self, dtype: torch.dtype | None = None, device: torch.device = CPU) -> torch.Tensor:
        if self.quantized:
            tensor = self._unpack(device).decode().to(dtype)
        else:
            tensor = upload(self.codes.read(), device).to(dtype=dtype, copy=True)
        return tensor.T if self.transposed else tensor

    def read(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Do as `decode`, but neither copy nor convert a plain tensor. The result must not be changed."""
        if self.quantized:
            return self.decode(dtype, device)
        tensor = upload(self.codes.read(), device)
        return tensor.T if self.transposed else tensor

    def on(self, device: torch.device) -> Self:
        """Return the weight with its stored bytes on the device, where decoding it again uploads nothing."""
        return replace(self, parts={ending: part.on(device) for ending, part in self.parts.items()})

    def slabs(self, device: torch.device) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield runs of rows in float32, each with the number of its first row."""
        for rows in torch.arange(self.shape[0], device=CPU).split(SLAB_ROWS):
            yield int(rows[0]), self.take(rows, 0).decode(torch.float32, device)

    def take(self, indices: torch.Tensor, axis: int) -> Self:
        """Select rows or columns. They are encoded again only if they break the blocks that share a scale."""
        step = self.step(axis)
        stored_axis = 1 - axis if self.transposed else axis
        if not self.quantized:
            codes = self.codes.read()
            return self._with({self._codes: codes.index_select(stored_axis, upload(indices, codes.device))})
        taken = self._pack(self._unpack(CPU).take(indices, stored_axis))
        if torch.equal(indices // step, (indices[::step] // step).repeat_interleave(step)[: len(indices)]):
            return taken
        return taken.with_values(self.decode().index_select(axis, indices))

    def with_values(self, values: torch.Tensor, *, alone: bool = False) -> Self:
        """Return the nearest to `values` that this weight's format comes.

        Runtimes fuse gate and up, and need NVFP4's global scale to be the same in both. So it may change only in a
        matrix that runs `alone`; in another, values past its reach are clipped.
        """
        values = values.T if self.transposed else values
        if self.widens:
            return replace(self, parts={self.name.removeprefix(self.stem): Stored.of(values.float())})
        if not self.quantized:
            return self._with({self._codes: values.to(self.codes.dtype)})
        matrix = self._unpack(values.device)
        global_scales = self.parts.keys() & {MULTIPLIER, DIVISOR}
        roomy = matrix.with_room_for(values) if alone and global_scales else matrix
        growth = {MULTIPLIER: roomy.factor / matrix.factor, DIVISOR: matrix.factor / roomy.factor}
        grown = self._with({ending: self.parts[ending].read() * growth[ending] for ending in global_scales})
        return grown._pack(roomy.encode(values.float()))

    @cached_property
    def _codes(self) -> str:
        return next(ending for ending in CODES if ending in self.parts)

    @cached_property
    def _scales(self) -> str:
        scales = (ending for ending in SCALES if ending in self.parts)
        return "" if self.codes.dtype in PLAIN else next(scales, "")

    @cached_property
    def _stored_shape(self) -> tuple[int, ...]:
        if SHAPE in self.parts:
            return tuple(self.parts[SHAPE].read().tolist())
        shape = self.codes.shape
        return (shape[0], 2 * math.prod(shape[1:])) if self.quantized and self._is_fp4 else shape

    @property
    def _is_fp4(self) -> bool:
        # DeepSeek stores its pairs as int8. Under compressed-tensors' name for a scale, int8 is what it says.
        return self.codes.dtype == torch.uint8 or (self.codes.dtype == torch.int8 and self._scales != ".weight_scale")

    @property
    def _packing(self) -> BitPacking:
        dtype = self.codes.dtype
        columns = self._stored_shape[1]
        if dtype.itemsize == 1:
            return fp4(dtype) if self._is_fp4 else one_byte(dtype)
        for bits in (4, 8):
            if dtype == torch.int32 and self.codes.shape[1] == math.ceil(columns * bits / 32):
                return packed_integers(bits)
        raise InputError(f"{self.name} is packed in a way that is not read; use a 4-bit or 8-bit release.")

    @property
    def _grid(self) -> tuple[int, int]:
        shape = self.parts[self._scales].shape
        rows, columns = shape[::2] if len(shape) == 4 else (*shape, 1, 1)[:2]  # ModelOpt has [rows, 1, columns, 1]
        return rows, columns

    @cached_property
    def _block(self) -> tuple[int, int]:
        sides = []
        for size, count, tile in zip(self._stored_shape, self._grid, self.settings.tile, strict=True):
            if count > 1 and math.ceil(size / tile) == count and self._grid[0] < self._stored_shape[0]:
                sides.append(tile)
            elif size % count == 0:
                sides.append(size // count)
            else:
                raise InputError(f"{self.name}'s scales do not fit its shape; restore the model or download it again.")
        return sides[0], sides[1]

    def _unpack(self, device: torch.device) -> QuantizedMatrix:
        packing = self._packing
        parts = {ending: upload(part.read(), device) for ending, part in self.parts.items()}
        zeros = parts.get(ZEROS, torch.zeros(self._grid, device=device))
        if zeros.dtype == torch.int32:  # packed down the rows
            zeros = packing.values(packing.unpack(zeros.T.contiguous(), self._grid[0]).T)
        return QuantizedMatrix(
            packing,
            symbols=packing.unpack(parts[self._codes], self._stored_shape[1]),
            scales=parts[self._scales].view(self._grid),
            zeros=zeros.float().view(self._grid),
            factor=float(parts.get(MULTIPLIER, 1)) / float(parts.get(DIVISOR, 1)),
            block=self._block,
            powers_of_two=self.settings.powers_of_two,
        )

    def _pack(self, matrix: QuantizedMatrix) -> Self:
        packing = matrix.packing
        rank = len(self.parts[self._scales].shape)
        rows, columns = matrix.scales.shape
        codes = packing.pack(matrix.symbols)
        tensors = {
            self._codes: codes.unflatten(1, (-1, MX_BLOCK_BYTES)) if len(self.codes.shape) == 3 else codes,
            self._scales: matrix.scales.view((rows, 1, columns, 1) if rank == 4 else (rows, columns)[:rank]),
        }
        if SHAPE in self.parts:
            tensors[SHAPE] = torch.tensor(matrix.symbols.shape, dtype=self.parts[SHAPE].dtype)
        zeros = self.parts.get(ZEROS)
        if zeros and zeros.dtype == torch.int32:
            tensors[ZEROS] = packing.pack(packing.nearest(matrix.zeros.T)).T
        elif zeros:
            tensors[ZEROS] = matrix.zeros.to(zeros.dtype).view(tensors[self._scales].shape)
        return self._with(tensors)

    def _with(self, tensors: Mapping[str, torch.Tensor]) -> Self:
        return replace(self, parts={**self.parts, **{ending: Stored.of(tensor) for ending, tensor in tensors.items()}})


def decoded_later(weight: Weight, dtype: torch.dtype) -> Stored:
    """Return the weight as a plain tensor, which is decoded only when it is read."""
    size = math.prod(weight.shape) * dtype.itemsize
    return Stored(dtype, weight.shape, (Computed(Path(), weight.shape, "", 0, size, (partial(weight.decode, dtype),)),))


def group(tensors: Mapping[str, Stored], settings: Quantization) -> list[Weight]:
    """Gather tensors, by their names on disk, into parameters."""
    parts: dict[str, dict[str, Stored]] = {}
    for name, tensor in tensors.items():
        ending = next(ending for ending in (*COMPANIONS, *CODES) if name.endswith(ending))
        stem = name.removesuffix(ending)
        if ending in COMPANIONS and not any(stem + codes in tensors for codes in CODES):
            stem = name
            ending = ""  # a parameter that only happens to be called "scale"
        parts.setdefault(stem, {})[ending] = tensor
    return [Weight(stem, members, settings) for stem, members in parts.items()]
