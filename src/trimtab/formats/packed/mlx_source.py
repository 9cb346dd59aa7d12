"""Reads back a folder that was written for MLX, as a checkpoint whose weights are decoded when they are used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import torch

from trimtab.formats.gguf.convert.restoring import assembled, by_parameter, is_stacked
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.packed.folder import PackedFolder
from trimtab.formats.packed.layout import Layout, PlainConverter, float_type, model_dtype
from trimtab.formats.packed.mlx import Mlx
from trimtab.formats.packed.mlx_config import transformers_config
from trimtab.formats.safetensors.computed import Computed
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import path_of, standing_alone
from trimtab.models.shards import Header, unchecked_headers
from trimtab.models.source import Source


def read_back(folder: Path, original: Checkpoint, mlx: Mlx) -> Checkpoint:
    written = Source(str(folder), folder).config
    changed = {"config.json": standing_alone(transformers_config(written, original.config.model_type), 0)}
    shapes = Checkpoint(_Weightless(str(folder), folder, changed=changed))
    tensors = TensorMap(PlainConverter(shapes, mlx.converter_settings))
    slots = mlx.slots(tensors)
    stored = {name for shard in folder.glob("*.safetensors") for name in unchecked_headers(shard)}
    floats = {name: float_type(name, model_dtype(original)) for name in slots}
    layout = Layout(tensors, slots, {**floats, **mlx.types_in(written, slots, stored)})
    files = PackedFolder(folder, layout, mlx.group_of)
    return Checkpoint(_MlxSource(str(folder), folder, changed=changed, tensors=tensors, packed=files))


class _Weightless(Source):
    """The folder without its weights' files, which are of no use to transformers."""

    def has(self, file: str) -> bool:
        return ".safetensors" not in file and super().has(file)


@dataclass(frozen=True, kw_only=True)
class _MlxSource(_Weightless):
    tensors: TensorMap = field(compare=False)
    packed: PackedFolder = field(compare=False)

    @property
    def weight_files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    @cached_property
    def headers(self) -> dict[str, Header]:
        checkpoint = self.tensors.checkpoint
        pieces = {path: [self.tensors.outer_piece(name)] for name, path in self.tensors.outer.items()}
        prefix = path_of(checkpoint.skeleton, checkpoint.layers)
        for index in range(len(checkpoint.layers)):
            by_name = by_parameter(self.tensors.layer_pieces(index))
            pieces |= {f"{prefix}.{index}.{name}": own for name, own in by_name.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in checkpoint.skeleton.state_dict().items()}
        return {name: self._header(own, shapes[name]) for name, own in pieces.items()}

    def _header(self, pieces: Sequence[Piece], shape: tuple[int, ...]) -> Computed:
        experts = range(shape[0]) if is_stacked(pieces[0]) else [0]
        members = [partial(self._decoded, [piece for piece in pieces if piece.expert == expert]) for expert in experts]
        return Computed(self.folder, shape, "F32", 0, math.prod(shape) * torch.float32.itemsize, tuple(members))

    def _decoded(self, pieces: Sequence[Piece]) -> torch.Tensor:
        converter = self.tensors.converter
        [values] = assembled(pieces, lambda piece: converter.transformers_values(piece, self.packed.read(piece)))
        return values.contiguous()
