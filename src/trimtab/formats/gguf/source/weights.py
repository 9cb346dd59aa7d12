"""A GGUF's tensors under transformers' names. Each is decoded when it is read, so nothing is copied to disk."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.draft import DraftHead
from trimtab.formats.gguf.convert.restoring import assembled, by_parameter, decoded, is_stacked
from trimtab.formats.gguf.convert.rope import rope_tensors
from trimtab.formats.gguf.convert.tensors import Converter, Piece
from trimtab.formats.gguf.header import Gguf, Tensor
from trimtab.formats.gguf.names import is_matrix, split_name
from trimtab.formats.safetensors.computed import Computed
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import path_of
from trimtab.formats.safetensors.stored import DTYPES
from trimtab.models.shards import Header

# The roles that newer converters merge, with their parts in the order of their rows.
MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
COPIES = re.compile(r"nextn\.(embed_tokens|shared_head_head)")  # of the model's own tables, in a draft head
SHARED_KV = re.compile(r"attn_(k|v|k_norm)\.")  # which a layer that shares another's may store all the same


class Unlike(InputError):
    """The file is not the model that its keys were taken to describe."""


def weight_headers(file: Gguf, checkpoint: Checkpoint) -> dict[str, Header]:
    """`checkpoint` has the file's config, and no weights."""
    conversion = Conversion(checkpoint, keeps_draft=False)
    converter = conversion.converter
    prefix = path_of(checkpoint.skeleton, checkpoint.layers)
    pieces = {path: [conversion.outer_piece(name)] for name, path in conversion.outer.items()}
    for index in range(len(checkpoint.layers)):
        own = by_parameter(converter.pieces(index, checkpoint.meta_layer(index, buffers=True)))
        pieces |= {f"{prefix}.{index}.{name}": parts for name, parts in own.items()}
    layout = conversion.architecture.draft
    if layout and f"blk.{len(checkpoint.layers)}.nextn.eh_proj.weight" in file.tensors:
        pieces |= DraftHead(converter, checkpoint, layout).by_stored_name(prefix)

    shapes = {piece.name: piece.shape for parts in pieces.values() for piece in parts}
    _check_rope(file, checkpoint)
    tensors = _Tensors(file, shapes)
    _check_all_used(tensors.unused - rope_tensors(checkpoint.config).keys(), checkpoint)
    return {name: _header(tensors, converter, parts) for name, parts in pieces.items()}


class _Tensors:
    """Finds the bytes of each piece, which may be some rows of a merged tensor."""

    def __init__(self, file: Gguf, shapes: dict[str, tuple[int, ...]]) -> None:
        self.file = file
        self._places: dict[str, tuple[Tensor, int]] = {}  # the tensor, as a matrix or a stack, and the first row
        for name, tensor in file.tensors.items():
            role = split_name(name).role
            parts = [name] if name in shapes else [name.replace(role, part) for part in MERGED.get(role, [role])]
            if shapes.keys() >= set(parts):
                self._place(tensor, {part: shapes[part] for part in parts})
        missing = shapes.keys() - self._places.keys()
        if missing:
            raise Unlike(f"it has no {min(missing)} of {list(shapes[min(missing)])}")
        self.unused = file.tensors.keys() - {tensor.name for tensor, _ in self._places.values()}

    def _place(self, tensor: Tensor, shapes: dict[str, tuple[int, ...]]) -> None:
        if math.prod(tensor.shape) != sum(map(math.prod, shapes.values())):
            return
        first = 0
        for name, shape in shapes.items():
            self._places[name] = (tensor if len(shapes) > 1 else replace(tensor, shape=shape), first)
            first += math.prod(shape[-2:-1])

    def of(self, piece: Piece) -> Tensor:
        tensor, first = self._places[piece.name]
        if is_stacked(piece):
            return tensor.rows(piece.expert * math.prod(tensor.shape[1:-1]) + first, math.prod(piece.shape[1:-1]))
        return tensor if tensor.shape == piece.shape else tensor.rows(first, piece.shape[0])


def _header(tensors: _Tensors, converter: Converter, pieces: Sequence[Piece]) -> Computed:
    tensor = tensors.of(pieces[0])
    dtype = _dtype(tensor, pieces[0])
    weight = pieces[0].weight
    shape = weight.shape[::-1] if weight.transposed else weight.shape
    by_expert: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_expert.setdefault(piece.expert, []).append(piece)
    if is_stacked(pieces[0]):
        shape = (len(by_expert), *shape)
    members = tuple(partial(_values, tensors, converter, own, DTYPES[dtype]) for own in by_expert.values())
    return Computed(tensor.path, shape, dtype, tensor.start, math.prod(shape) * DTYPES[dtype].itemsize, members)


def _dtype(tensor: Tensor, piece: Piece) -> str:
    """BF16 holds MXFP4 exactly. It adds about a tenth to Q8_0's squared error, and layers can then run in it."""
    if tensor.type in DTYPES:
        return tensor.type if is_matrix(piece.name, piece.shape) else "F32"
    return "BF16"


def _values(tensors: _Tensors, converter: Converter, pieces: Sequence[Piece], dtype: torch.dtype) -> torch.Tensor:
    [values] = assembled(pieces, lambda piece: converter.transformers_values(piece, decoded(tensors.of(piece))))
    return values.to(dtype).contiguous()


def _check_rope(file: Gguf, checkpoint: Checkpoint) -> None:
    for name, expected in rope_tensors(checkpoint.config).items():
        found = decoded(file.tensors[name])
        if found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-4):
            raise Unlike(f"its {name} is of no known kind of rotary scaling")


def _check_all_used(unused: Iterable[str], checkpoint: Checkpoint) -> None:
    shares_kv = getattr(checkpoint.config, "num_kv_shared_layers", 0)
    for name in sorted(unused):
        if not (COPIES.search(name) or (shares_kv and SHARED_KV.search(name))):
            raise Unlike(f"transformers' model has no place for its {name}")
