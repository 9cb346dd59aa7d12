"""A folder of quantized safetensors, which has its full size from the start and takes its rows in any order."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from trimtab.formats.gguf.convert.restoring import is_stacked
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.names import is_routed
from trimtab.formats.packed.layout import Layout, Slot
from trimtab.formats.packed.types import BIASES, GLOBAL_SCALE, SCALE, SCALES, WEIGHT, Floats, Nvfp4, PackedType
from trimtab.formats.safetensors.spill import mapped, raw_bytes
from trimtab.formats.safetensors.stored import DTYPES, Stored
from trimtab.formats.safetensors.writer import write_sharded
from trimtab.models.shards import Header, unchecked_headers
from trimtab.quantize.block_types import check_half_range
from trimtab.quantize.grids import Fp4, Fp8
from trimtab.quantize.output_side import Encoder
from trimtab.quantize.sequential import Matrices

ENTRY_BYTES = 192  # the most that a tensor takes in its file's header
# Of NVFP4's global scale, for a matrix that is fused with one that came before it. Its scales span 28,672 times.
GLOBAL_HEADROOM = 8


def slot_tensors(slot: Slot, type: PackedType) -> dict[str, Stored]:
    """Return a slot's tensors by name. Those with a row for each of its rows have no bytes yet."""
    tensors = {ending: Stored.of(constant) for ending, constant in type.constants(slot.shape).items()}
    for ending, part in type.parts(slot.shape[-1]).items():
        tensors[ending] = Stored(part.dtype, (*slot.shape[:-1], part.numbers), ())
    return {_named(slot, ending): tensor for ending, tensor in tensors.items()}


def file_bytes(tensors: Mapping[str, Stored]) -> int:
    """Return the most that the tensors add to a file."""
    return sum(tensor.nbytes + ENTRY_BYTES for tensor in tensors.values())


def create_folder(path: Path, layout: Layout, copied: Mapping[str, Stored], fill: Callable[[Path], None]) -> None:
    """Make room for the layout's tensors, beside those that are `copied`. `fill` adds the other files."""
    staged = path.with_suffix(".staged")
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir()
    tensors: dict[str, Stored] = {}
    for name, slots in layout.slots.items():
        for slot in slots:
            tensors |= slot_tensors(slot, layout.types[name])
    write_sharded({**tensors, **copied}, staged)
    fill(staged)
    staged.rename(path)


class PackedFolder:
    """A `TensorFile`. One that `discards` writes nothing."""

    def __init__(
        self, path: Path, layout: Layout, group_of: Callable[[str], str], is_new: bool = False, discards: bool = False
    ) -> None:
        self.path = path
        self.is_new = is_new
        self.types = {name: type.name for name, type in layout.types.items()}
        self._layout = layout
        self._group_of = group_of
        self._global_scales: dict[str, torch.Tensor] = {}  # by group
        self._headers: dict[str, Header] = {}
        for shard in () if discards else path.glob("*.safetensors"):
            self._headers |= unchecked_headers(shard)

    def encoder(self, tensors: Matrices, hessians: torch.Tensor, scale_reach: int) -> Encoder:
        [type] = {self._layout.types[name] for name in tensors}
        return type.encoder(hessians, scale_reach, self._global_scale(tensors) if isinstance(type, Nvfp4) else 1)

    def put(self, name: str, data: torch.Tensor, first_row: int = 0) -> None:
        if not self._headers:
            return
        type = self._layout.types[name]
        parts = type.parts(self._inputs(name))
        data = data.cpu()
        for slot, start, rows in self._spans(name, first_row, len(data)):
            for ending, own in zip(parts, data[rows].split([part.nbytes for part in parts.values()], 1), strict=True):
                self._write(_named(slot, ending), own, start * own.shape[1])
            if isinstance(type, Nvfp4):
                self._write(_named(slot, GLOBAL_SCALE), self._global_scales[self._group_of(name)], 0)

    def put_plain(self, name: str, values: torch.Tensor, first_row: int = 0) -> None:
        type = self._layout.types[name]
        if not isinstance(type, Floats) or type.dtype == torch.float16:
            check_half_range(name, values)
        _, data = type.encoder(None, 1, 1)(values[None])
        self.put(name, data[0], first_row)

    def read(self, piece: Piece) -> torch.Tensor:
        type = self._layout.types[piece.name]
        count = math.prod(piece.shape[1:-1] if is_stacked(piece) else piece.shape[:-1])
        [(slot, start, _)] = self._spans(piece.name, piece.expert * count, count)
        tensors = {ending: self._mapped(_named(slot, ending)) for ending in type.constants(slot.shape)}
        for ending, part in type.parts(piece.shape[-1]).items():
            tensors[ending] = self._mapped(_named(slot, ending)).view(-1, part.numbers)[start : start + count]
        return type.decode(tensors)

    def scaled_together(self, name: str) -> int:
        return self._layout.types[name].scaled_together(self._inputs(name))

    def rescale(self, name: str, gains: torch.Tensor) -> None:
        slots = self._layout.slots[name]
        endings = self._layout.types[name].parts(self._inputs(name)).keys() & {SCALE, SCALES, BIASES}
        for slot, own in zip(slots, gains.cpu().chunk(len(slots)), strict=True):
            for stored_name in (_named(slot, ending) for ending in endings):
                scales = self._mapped(stored_name).flatten()
                self._write(stored_name, (scales * own).to(scales.dtype), 0)

    def finish(self) -> None:
        """It has no checksum to seal."""

    def _global_scale(self, tensors: Matrices) -> torch.Tensor:
        """Fused matrices share one. Experts come with their gates and ups together, and each batch gets its own."""
        first = next(iter(tensors))
        groups = [self._group_of(name) for name in tensors]
        scale = None if is_routed(first) else self._global_scales.get(groups[0])
        if scale is None:
            largest = torch.stack([matrix.abs().amax() for matrix in tensors.values()]).amax()
            scale = (Fp4.highest * Fp8.highest / GLOBAL_HEADROOM / largest.clamp(min=1e-12)).view(1)
        self._global_scales |= dict.fromkeys(groups, scale)
        return scale

    def _inputs(self, name: str) -> int:
        return self._layout.tensors.shapes[name][-1]

    def _spans(self, name: str, first_row: int, count: int) -> Iterator[tuple[Slot, int, slice]]:
        """Yield each slot that some of a tensor's rows fall in, with the first row there, and which of them do."""
        slots = self._layout.slots[name]
        each = math.prod(self._layout.tensors.shapes[name][:-1]) // len(slots)
        for number in range(first_row // each, math.ceil((first_row + count) / each)):
            start = max(first_row, number * each)
            yield slots[number], start - number * each, slice(start - first_row, (number + 1) * each - first_row)

    def _mapped(self, stored_name: str) -> torch.Tensor:
        header = self._headers[stored_name]
        return mapped(header.file, header.start, DTYPES[header.dtype], header.shape)

    def _write(self, stored_name: str, data: torch.Tensor, offset: int) -> None:
        header = self._headers[stored_name]
        with header.file.open("r+b") as file:
            file.seek(header.start + offset)
            file.write(raw_bytes(data))


def _named(slot: Slot, ending: str) -> str:
    return slot.name if ending == WEIGHT else slot.name.removesuffix(WEIGHT) + ending
