"""Streams a checkpoint into a GGUF: the header first, then one matrix at a time into its place."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from trimtab.checkpoint.gguf_metadata import architecture_of, model_keys, rope_divisors
from trimtab.checkpoint.gguf_tensors import Converter, Piece
from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.skeleton import path_of
from trimtab.errors import InputError
from trimtab.gguf.header import ALIGNMENT, Gguf, Tensor, read_gguf
from trimtab.gguf.types import EMBEDDING, HEAD, Quant, type_under
from trimtab.quantize.blocks import encode
from trimtab.quantize.calibration import Calibrator
from trimtab.quantize.gptq import Inputs
from trimtab.terminal import progress

FINAL_NORM, ROPE = "output_norm.weight", "rope_freqs.weight"
SLAB_ROWS = 8192
LARGEST_HALF = 65504


class Rows(NamedTuple):
    """Some of a tensor's, ready to be rounded."""

    name: str
    first: int
    values: torch.Tensor
    inputs: Inputs | None = None


class Export:
    """Making one reads only the config, and refuses what cannot be exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.architecture, config = checkpoint, architecture_of(checkpoint), checkpoint.config
        self._converter, skeleton = Converter(checkpoint, self.architecture), checkpoint.skeleton
        self._metadata = model_keys(checkpoint, self.architecture)
        modules = {EMBEDDING: skeleton.get_input_embeddings(), FINAL_NORM: skeleton.get_decoder().norm}
        tied = skeleton.get_output_embeddings().weight is modules[EMBEDDING].weight
        if not tied or self.architecture.name == "olmoe":  # llama.cpp's OLMoE needs a head of its own
            modules[HEAD] = skeleton.get_output_embeddings()
        self._outer = {name: f"{path_of(skeleton, module)}.weight" for name, module in modules.items()}
        self._shapes = {name: tuple(module.weight.shape) for name, module in modules.items()}
        if (divisors := rope_divisors(config)) is not None:
            self._shapes[ROPE] = tuple(divisors.shape)
        for index in range(len(checkpoint.layers)):
            self._shapes |= {one.name: one.shape for one in self._converter.pieces(index, checkpoint.meta_layer(index))}

    def header(self, quant: Quant, more_keys: Mapping[str, Any]) -> Gguf:
        """What the file would hold. `more_keys` has the vocabulary."""
        general = {
            "general.architecture": self.architecture.name,
            "general.name": self.checkpoint.source.public_name,
            "general.file_type": gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        tied = HEAD not in self._shapes
        tensors = {
            name: Tensor(name, shape, type_under(quant, name, shape, tied)) for name, shape in self._shapes.items()
        }
        return Gguf(Path(self.checkpoint.source.name), {**general, **self._metadata, **more_keys}, tensors)

    def write(self, path: Path, header: Gguf, calibrator: Calibrator | None, device: torch.device) -> None:
        self.checkpoint.check()
        _write_header(path, header)
        tensors = read_gguf(path).tensors
        with path.open("r+b") as file:
            for rows in itertools.chain(self._outer_rows(device), self._layer_rows(calibrator, device)):
                tensor = tensors[rows.name]
                if not all(abs(extreme) <= LARGEST_HALF for extreme in rows.values.aminmax()):
                    raise InputError(
                        f"{rows.name} has values that are not finite in half precision; restore the model."
                    )
                file.seek(tensor.rows(rows.first, 0).start)
                file.write(encode(rows.values, tensor.type, rows.inputs).tobytes())

    def _outer_rows(self, device: torch.device) -> Iterator[Rows]:
        for name, stock_name in self._outer.items():
            weight = self.checkpoint.outer_weight(stock_name)
            assert weight, "the checkpoint was checked"
            if name == FINAL_NORM:
                yield Rows(name, 0, self._converter.values(Piece(name, weight.shape, "output_norm", weight), device))
            else:
                for slab in torch.arange(weight.shape[0]).split(SLAB_ROWS):
                    yield Rows(name, int(slab[0]), weight.take(slab, 0).decode(torch.float32, device))
        if (divisors := rope_divisors(self.checkpoint.config)) is not None:
            yield Rows(ROPE, 0, divisors)

    def _layer_rows(self, calibrator: Calibrator | None, device: torch.device) -> Iterator[Rows]:
        for index in progress(range(len(self.checkpoint.layers)), "Rounding" if calibrator else "Writing"):
            layer = self.checkpoint.layer(index)
            # A checkpoint may store a bias that its config does not use.
            pieces = (piece for piece in self._converter.pieces(index, layer) if piece.name in self._shapes)
            measured = calibrator.run_layer(index) if calibrator else ({} for _ in layer.mlps)
            for inputs, (expert, group) in zip(
                measured, itertools.groupby(pieces, lambda one: one.expert), strict=True
            ):
                for piece in group:
                    values = self._converter.values(piece, device)
                    yield Rows(piece.name, expert * len(values), values, inputs.get(piece.role))


def file_bytes(header: Gguf) -> int:
    """Of its tensors."""
    return sum(tensor.size + -tensor.size % ALIGNMENT for tensor in header.tensors.values())


def _write_header(path: Path, header: Gguf) -> None:
    metadata = dict(header.metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if value != []:  # the library refuses an empty array
            writer.add_key_value(key, value, kind)
    for tensor in header.tensors.values():
        stored = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        end = file.seek(0, 2)
        file.truncate(end + -end % ALIGNMENT + file_bytes(header))
