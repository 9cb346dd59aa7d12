"""Streams a checkpoint into a GGUF: the header first, then one matrix at a time into its place."""

from collections.abc import Iterator, Mapping
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from trimtab.checkpoint.gguf_metadata import architecture_of, model_keys, rope_divisors, unexpressed_window
from trimtab.checkpoint.gguf_tensors import Converter, Piece
from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.skeleton import path_of
from trimtab.errors import InputError
from trimtab.gguf.header import ALIGNMENT, Gguf, Tensor, is_gguf, read_gguf
from trimtab.gguf.types import EMBEDDING, HEAD, Quant, type_under
from trimtab.layerwise.hessian import Hessian, LayerHessians
from trimtab.models.source import KEV_HEAD, find_source
from trimtab.quantize.blocks import encode
from trimtab.quantize.gptq import check_half_range
from trimtab.terminal import note, progress

FINAL_NORM, ROPE = "output_norm.weight", "rope_freqs.weight"
Rows = tuple[str, int, torch.Tensor, Hessian | None]  # a tensor's name, the first row's number, the rows, their Hessian


def check_is_checkpoint(model: str) -> None:
    if is_gguf(model):
        raise InputError(f"{model} is not a checkpoint; name the folder or the hub name that it came from.")
    if (find_source(model).folder / KEV_HEAD).exists():
        raise InputError(f"{model} is in Kev's own layout, which makes no GGUF; use --to litert.")


class Export:
    """One checkpoint's export to GGUF. Making it reads only the config, and refuses what cannot be exported."""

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
        """Return the keys and tensors that the file would hold. `more_keys` has the vocabulary."""
        general = {
            "general.architecture": self.architecture.name,
            "general.name": self.checkpoint.source.public_name,
            "general.file_type": gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        tied = HEAD not in self._shapes
        tensors = {name: Tensor(name, one, type_under(quant, name, one, tied)) for name, one in self._shapes.items()}
        return Gguf(Path(self.checkpoint.source.name), {**general, **self._metadata, **more_keys}, tensors)

    def note_losses(self, header: Gguf, quant: Quant) -> None:
        """Tell the user where the file falls short of the checkpoint or of `quant`."""
        if not self.architecture.gemma and (span := unexpressed_window(self.checkpoint.config)):
            note(f"llama.cpp ignores this model's sliding window, so the file's context is limited to {span:,} tokens.")
        if "vision_config" in self.checkpoint.source.config:
            note("Only the text model is exported.")
        wide = [one for one in header.tensors.values() if one.type == "F16"]
        if wide and quant != "f16":
            note(f"{len(wide)} tensors stay F16, because rows of {wide[0].shape[-1]} are not a multiple of 32.")

    def write(self, path: Path, header: Gguf, hessians: LayerHessians | None, device: torch.device) -> None:
        self.checkpoint.check()
        _write_header(path, header)
        tensors, all_rows = read_gguf(path).tensors, chain(self._outer_rows(device), self._layer_rows(hessians, device))
        with path.open("r+b") as file:
            for name, first, values, hessian in all_rows:
                check_half_range(name, values)
                file.seek(tensors[name].rows(first, 0).start)
                file.write(encode(values, tensors[name].type, hessian).tobytes())

    def _outer_rows(self, device: torch.device) -> Iterator[Rows]:
        for name, stock_name in self._outer.items():
            weight = self.checkpoint.outer_weight(stock_name)
            if name == FINAL_NORM:
                yield name, 0, self._converter.values(Piece(name, weight.shape, "output_norm", weight), device), None
            else:
                yield from ((name, first, slab, None) for first, slab in weight.slabs(device))
        if (divisors := rope_divisors(self.checkpoint.config)) is not None:
            yield ROPE, 0, divisors, None

    def _layer_rows(self, hessians: LayerHessians | None, device: torch.device) -> Iterator[Rows]:
        for index in progress(range(len(self.checkpoint.layers)), "Rounding" if hessians else "Writing"):
            layer = self.checkpoint.layer(index)
            # A checkpoint may store a bias that its config does not use.
            pieces = (piece for piece in self._converter.pieces(index, layer) if piece.name in self._shapes)
            by_expert = hessians.run_layer(index) if hessians else ({} for _ in layer.mlps)
            for by_role, (expert, group) in zip(by_expert, groupby(pieces, lambda one: one.expert), strict=True):
                for piece in group:
                    values = self._converter.values(piece, device)
                    yield piece.name, expert * len(values), values, by_role.get(piece.role)


def file_bytes(header: Gguf) -> int:
    """Return the bytes that the header's tensors take in the file."""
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
