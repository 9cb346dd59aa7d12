"""A quantized model in torch, in which what is still continuous can be trained: scales, norms, routers and biases.

Each is trained as a relative change, so that one learning rate suits them all. The matrices are `Spillable`, so those
that do not fit are streamed from the host's memory or the disk as each layer runs.
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from trimtab.formats.gguf.convert.restoring import assembled, by_parameter, is_stacked
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import Piece
from trimtab.formats.gguf.names import is_matrix
from trimtab.formats.gguf.write.tensor_file import TensorFile
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import compute_buffers, decoder_of, path_of
from trimtab.formats.safetensors.spill import Spillable
from trimtab.formats.safetensors.weight import CPU
from trimtab.system.progress import progress

RUN = 32  # weights in a row that share a scale, in every type


class BlockGains(nn.Module):
    """Gives a parameter with each block multiplied by 1 + its `change`. It can hold several of the file's tensors."""

    def __init__(self, values: torch.Tensor, pieces: Sequence[Piece], file: TensorFile, dtype: torch.dtype) -> None:
        super().__init__()
        self._values = Spillable(values)
        self._dtype = dtype
        self.spans = _spans(pieces, file)
        count = max((span.stop for span in self.spans.values()), default=0)
        self.change = nn.Parameter(torch.zeros(count))
        blocks = _whole(pieces, partial(self._block_numbers, file), torch.int32)
        self._blocks = Spillable(_one_per_run(blocks).to(values.device))

    def _block_numbers(self, file: TensorFile, piece: Piece) -> torch.Tensor:
        """Return the place in `change` of each of a piece's weights. One with no scale gets the place past its end."""
        size = math.prod(piece.shape[1:] if is_stacked(piece) else piece.shape)
        if piece.name not in self.spans:
            return torch.full((size,), len(self.change), dtype=torch.int32).view(-1, piece.shape[-1])
        run = file.scaled_together(piece.name)
        first = self.spans[piece.name].start + piece.expert * size // run
        own = torch.arange(first, first + size // run, dtype=torch.int32)
        return own.repeat_interleave(run).view(-1, piece.shape[-1])

    def forward(self, placeholder: torch.Tensor) -> torch.Tensor:
        blocks = self._blocks.get()
        runs = self._values.get().view(*blocks.shape[:-1], -1)
        change = nn.functional.pad(self.change, (0, 1)).index_select(0, blocks.flatten())  # 0 for no scale
        return _Scaled.apply(runs, change.view_as(blocks), self._dtype).view(self._values.shape)


def _spans(pieces: Sequence[Piece], file: TensorFile) -> dict[str, slice]:
    """Return where the gains of each tensor that has scales stand among all."""
    shapes = {piece.name: piece.shape for piece in pieces}
    spans = {}
    start = 0
    for name, shape in shapes.items():
        count = count_scales(file, name, shape)
        if count:
            spans[name] = slice(start, start + count)
            start += count
    return spans


def _one_per_run(blocks: torch.Tensor) -> torch.Tensor:
    """Return which block each run of weights is in. Where the file has a matrix transposed, a run is one weight."""
    runs = blocks.unflatten(-1, (-1, math.gcd(RUN, blocks.shape[-1])))
    firsts = runs[..., :1]
    return firsts.clone() if (runs == firsts).all() else blocks[..., None]


class _Scaled(torch.autograd.Function):
    """Gives runs x (1 + change). Autograd's own gradient would pass through float16, in which it is too small."""

    @staticmethod
    def forward(context: Any, runs: torch.Tensor, change: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if dtype == torch.float32:
            scaled = runs.float().mul_(1 + change)
        else:
            scaled = runs.addcmul(runs, change.to(runs.dtype)).to(dtype)
        context.save_for_backward(scaled, change)  # which the product that reads it holds anyway
        return scaled

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        scaled, change = context.saved_tensors
        return None, (scaled * gradient).sum(-1, keepdim=True) / (1 + change), None


class Shift(nn.Module):
    """Moves each number by its `change`, in units halfway between its own magnitude and the tensor's mean."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros_like(weight))

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight + self.change * (weight.abs() + weight.abs().mean()) / 2


class Student:
    def __init__(self, export: TensorMap, file: TensorFile, device: torch.device, dtype: torch.dtype) -> None:
        """Decode the file that `export` wrote. Its matrices multiply in `dtype`, and all else is float32."""
        checkpoint = export.checkpoint
        self._converter = export.converter
        self._file = file
        self._device = device
        self._dtype = dtype
        self.model: Any = deepcopy(checkpoint.skeleton)
        self._pieces = _pieces(export)
        self._gains = list[BlockGains]()
        decoder = decoder_of(self.model)
        head = self.model.get_output_embeddings()
        compute_buffers(decoder, decoder, CPU)
        for path, pieces in progress(list(self._pieces.items()), "Decoding the file's tensors"):
            self._load(path, pieces)
        if export.tied:
            table = self.model.get_input_embeddings().parametrizations.weight
            head.weight = table.original
            parametrize.register_parametrization(head, "weight", table[0], unsafe=True)
        decoder.to(device), head.to(device)  # a vision tower stays empty

    @torch.no_grad()
    def write(self, copy: TensorFile) -> None:
        """Change a copy of the file into the model as it is now."""
        for gains in self._gains:
            for name, span in gains.spans.items():
                copy.rescale(name, 1 + gains.change[span])
        for name, pieces in self._pieces.items():
            for piece in (piece for piece in pieces if not is_matrix(piece.name, piece.shape)):
                values = attrgetter(name)(self.model)
                weight = replace(piece.weight, widens=True)
                values = values[piece.expert] if is_stacked(piece) else values
                trained = piece._replace(weight=weight.with_values(values.T if weight.transposed else values))
                rows = self._converter.values(trained, CPU)
                copy.put_plain(piece.name, rows, piece.expert * len(rows))
        copy.finish()

    def _restored(self, piece: Piece) -> torch.Tensor:
        return self._converter.transformers_values(piece, self._file.read(piece))

    def _load(self, path: str, pieces: Sequence[Piece]) -> None:
        parent, _, name = path.rpartition(".")
        module = self.model.get_submodule(parent)
        if is_matrix(pieces[0].name, pieces[0].shape):
            # Weights that were already rounded to bfloat16 would round back to themselves after any small gain.
            matrix = _whole(pieces, self._restored, torch.float16).to(self._device)
            gains = BlockGains(matrix, pieces, self._file, self._dtype)
            values = torch.empty(0, dtype=self._dtype)
            self._gains.append(gains)
            change: nn.Module = gains
        else:
            values = _whole(pieces, self._restored, torch.float32)
            change = Shift(values)
        if isinstance(getattr(module, name), nn.Parameter):
            setattr(module, name, nn.Parameter(values, requires_grad=False))
            parametrize.register_parametrization(module, name, change, unsafe=True)
        else:  # a buffer, such as a router's selection bias, which has no gradient
            setattr(module, name, values if getattr(module, name).is_floating_point() else values.long())


def count_scales(file: TensorFile, name: str, shape: tuple[int, ...]) -> int:
    """Return how many gains a tensor takes."""
    run = file.scaled_together(name)
    return math.prod(shape) // run if run else 0


def held_bytes(checkpoint: Checkpoint) -> int:
    """Return what a student's matrices take, with their blocks' numbers. A transposed one has one for each weight."""
    run = 1 if checkpoint.family.transposed else RUN
    return checkpoint.parameters * torch.float16.itemsize + checkpoint.parameters // run * torch.int32.itemsize


def _pieces(export: TensorMap) -> dict[str, list[Piece]]:
    """Return the file's pieces of each of transformers' model's parameters and stored buffers, by its path."""
    checkpoint = export.checkpoint
    found = {path: [export.outer_piece(name)] for name, path in export.outer.items()}
    layers = path_of(checkpoint.skeleton, checkpoint.layers)
    for index in range(len(checkpoint.layers)):
        found |= {f"{layers}.{index}.{name}": own for name, own in by_parameter(export.layer_pieces(index)).items()}
    return found


def _whole(pieces: Sequence[Piece], values_of: Callable[[Piece], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    members = [values.to(dtype).contiguous() for values in assembled(pieces, values_of)]
    return torch.stack(members) if is_stacked(pieces[0]) else members[0]
