"""Streams a checkpoint into a GGUF: the header first, then one matrix at a time into its place."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.skeleton import path_of
from trimtab.errors import InputError
from trimtab.hub.gguf_file import ALIGNMENT, Gguf, Tensor, read_gguf
from trimtab.hub.gguf_types import EMBEDDING, HEAD, Quant, stored_bytes, type_under
from trimtab.targets.calibration import Calibrator
from trimtab.targets.gguf_blocks import encode
from trimtab.targets.gguf_metadata import model_keys, rope_divisors, target_of
from trimtab.targets.gguf_tensors import Converter, Piece
from trimtab.targets.gguf_vocabulary import vocabulary_keys
from trimtab.targets.rounding import Inputs
from trimtab.terminal import progress

FINAL_NORM, ROPE = "output_norm.weight", "rope_freqs.weight"
SLAB_ROWS = 8192
LARGEST_HALF = 65504


class Export:
    """Making one reads only the config and the tokenizer, and refuses what cannot be exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.target, config = checkpoint, target_of(checkpoint), checkpoint.config
        self._converter, skeleton = Converter(checkpoint, self.target), checkpoint.skeleton
        self._metadata = model_keys(checkpoint, self.target) | vocabulary_keys(checkpoint.source, config.vocab_size)
        modules = {EMBEDDING: skeleton.get_input_embeddings(), FINAL_NORM: skeleton.get_decoder().norm}
        # llama.cpp's OLMoE needs a head of its own.
        if (
            skeleton.get_output_embeddings().weight is not modules[EMBEDDING].weight
            or self.target.architecture == "olmoe"
        ):
            modules[HEAD] = skeleton.get_output_embeddings()
        self._outer = {name: f"{path_of(skeleton, module)}.weight" for name, module in modules.items()}
        self._shapes = {name: tuple(module.weight.shape) for name, module in modules.items()}
        if (divisors := rope_divisors(config)) is not None:
            self._shapes[ROPE] = tuple(divisors.shape)
        for index in range(len(checkpoint.layers)):
            self._shapes |= {one.name: one.shape for one in self._converter.pieces(index, checkpoint.blueprint(index))}

    def header(self, quant: Quant) -> Gguf:
        """What the file would hold."""
        general = {
            "general.architecture": self.target.architecture,
            "general.name": self.checkpoint.source.public_name,
            "general.file_type": gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        tied = HEAD not in self._shapes
        tensors = {
            name: Tensor(name, shape, type_under(quant, name, shape, tied)) for name, shape in self._shapes.items()
        }
        return Gguf(Path(self.checkpoint.source.name), general | self._metadata, tensors)

    def write(
        self, path: Path, quant: Quant, notes: Mapping[str, Any], calibrator: Calibrator | None, device: torch.device
    ) -> None:
        self.checkpoint.check()
        _write_header(path, self.header(quant), notes)
        tensors = read_gguf(path).tensors
        with path.open("r+b") as file:

            def put(name: str, first_row: int, values: torch.Tensor, inputs: Inputs | None = None) -> None:
                tensor = tensors[name]
                if not all(abs(extreme) <= LARGEST_HALF for extreme in values.aminmax()):
                    raise InputError(f"{name} has values that are not finite in half precision; restore the model.")
                file.seek(tensor.start + stored_bytes(tensor.type, first_row * tensor.shape[-1]))
                file.write(encode(values, tensor.type, inputs).tobytes())

            for name, first_row, values in self._outer_values(device):
                put(name, first_row, values)
            for index in progress(range(len(self.checkpoint.layers)), "Rounding" if calibrator else "Writing"):
                lookup = calibrator and calibrator.run_layer(index)
                for piece in self._converter.pieces(index, self.checkpoint.layer(index)):
                    if piece.name in tensors:  # a stored bias that the config does not use is not
                        values, rounds = self._converter.values(piece, device), tensors[piece.name].type.startswith("Q")
                        inputs = lookup(piece.role, piece.expert) if lookup and rounds else None
                        put(piece.name, piece.expert * len(values), values, inputs)

    def _outer_values(self, device: torch.device) -> Iterator[tuple[str, int, torch.Tensor]]:
        for name, stock_name in self._outer.items():
            weight = self.checkpoint.outer_weight(stock_name)
            assert weight, "the checkpoint was checked"
            if name == FINAL_NORM:
                yield (
                    name,
                    0,
                    self._converter.values(Piece(name, weight.shape, "output_norm", weight, slice(None)), device),
                )
                continue
            for rows in torch.arange(weight.shape[0]).split(SLAB_ROWS):
                yield name, int(rows[0]), weight.take(rows, 0).decode(torch.float32, device)
        if (divisors := rope_divisors(self.checkpoint.config)) is not None:
            yield ROPE, 0, divisors


def file_bytes(header: Gguf) -> int:
    """Of its tensors."""
    return sum(tensor.size + -tensor.size % ALIGNMENT for tensor in header.tensors.values())


def _write_header(path: Path, header: Gguf, notes: Mapping[str, Any]) -> None:
    metadata = {**header.metadata, **notes}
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
