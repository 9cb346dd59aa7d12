"""Maps a checkpoint to a GGUF's keys and tensors, and writes them where there is no calibration."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import torch

from trimtab.checkpoint.gguf_metadata import architecture_of, model_keys, rope_divisors, unexpressed_window
from trimtab.checkpoint.gguf_tensors import Converter, Piece
from trimtab.checkpoint.layer import Layer
from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.skeleton import path_of
from trimtab.checkpoint.weight import Weight
from trimtab.errors import InputError
from trimtab.gguf.header import Gguf, Tensor, is_gguf
from trimtab.gguf.presets import Preset, nearest_preset, preset_types
from trimtab.gguf.types import EMBEDDING, HEAD
from trimtab.models.source import KEV_HEAD, find_source
from trimtab.quantize.writer import GgufWriter
from trimtab.terminal import note, progress

FINAL_NORM, ROPE = "output_norm.weight", "rope_freqs.weight"


def check_is_checkpoint(model: str) -> None:
    if is_gguf(model):
        raise InputError(f"{model} is not a checkpoint; name the folder or the hub name that it came from.")
    if (find_source(model).folder / KEV_HEAD).exists():
        raise InputError(f"{model} is in Kev's own layout, which makes no GGUF; use --to litert.")


class Export:
    """One checkpoint's export to GGUF. Making it reads only the config, and refuses what cannot be exported."""

    def __init__(
        self, checkpoint: Checkpoint, original: Checkpoint | None = None, tokens: list[int] | None = None
    ) -> None:
        """For a cut that is never stored, `checkpoint` has its config, and `original` the weights of all tokens."""
        self._original, self.tokens = original or checkpoint, tokens
        self.checkpoint, self.architecture, config = checkpoint, architecture_of(checkpoint), checkpoint.config
        self.converter, skeleton = Converter(checkpoint, self.architecture), checkpoint.skeleton
        self._metadata = model_keys(checkpoint, self.architecture)
        modules = {EMBEDDING: skeleton.get_input_embeddings(), FINAL_NORM: skeleton.get_decoder().norm}
        tied = skeleton.get_output_embeddings().weight is modules[EMBEDDING].weight
        if not tied or self.architecture.name == "olmoe":  # llama.cpp's OLMoE needs a head of its own
            modules[HEAD] = skeleton.get_output_embeddings()
        self._outer = {name: f"{path_of(skeleton, module)}.weight" for name, module in modules.items()}
        self.shapes = {name: tuple(module.weight.shape) for name, module in modules.items()}
        if (divisors := rope_divisors(config)) is not None:
            self.shapes[ROPE] = tuple(divisors.shape)
        for index in range(len(checkpoint.layers)):
            self.shapes |= {one.name: one.shape for one in self.converter.pieces(index, checkpoint.meta_layer(index))}

    @property
    def tied(self) -> bool:
        return HEAD not in self.shapes

    @property
    def weights_read(self) -> dict[str, float]:
        """How many of each tensor's weights are multiplied to decode a token."""
        active = self._metadata.get(f"{self.architecture.name}.expert_used_count", 1)
        read = {
            name: float(math.prod(shape[-2:]) * (active if shape[2:] else 1)) for name, shape in self.shapes.items()
        }
        return read if self.tied else read | {EMBEDDING: 0}

    def header(self, types: Mapping[str, str], more_keys: Mapping[str, Any], preset: Preset | None = None) -> Gguf:
        """Return the keys and tensors that the file would hold. `more_keys` has the vocabulary."""
        general = {
            "general.architecture": self.architecture.name,
            "general.name": self.checkpoint.source.public_name,
            "general.file_type": gguf.LlamaFileType[
                f"MOSTLY_{(preset or nearest_preset(types, self.shapes)).upper()}"
            ].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        tensors = {name: Tensor(name, shape, types[name]) for name, shape in self.shapes.items()}
        return Gguf(Path(self.checkpoint.source.name), {**general, **self._metadata, **more_keys}, tensors)

    def preset_header(self, preset: Preset, more_keys: Mapping[str, Any]) -> Gguf:
        return self.header(preset_types(preset, self.shapes), more_keys, preset)

    def note_losses(self) -> None:
        """Tell the user where the file falls short of the checkpoint."""
        if not self.architecture.gemma and (span := unexpressed_window(self.checkpoint.config)):
            note(f"llama.cpp ignores this model's sliding window, so the file's context is limited to {span:,} tokens.")
        if "vision_config" in self.checkpoint.source.config:
            note("Only the text model is exported.")

    def write(self, writer: GgufWriter, device: torch.device) -> None:
        """Write every tensor with no calibration, one matrix at a time."""
        self.write_outer_vectors(writer, device)
        for name in (EMBEDDING, HEAD)[: 2 - self.tied]:
            for first, slab in self.outer_weight(name).slabs(device):
                writer.put_plain(name, slab, first)
        for index in progress(range(len(self.checkpoint.layers)), "Writing"):
            for piece in self.pieces(index, self.checkpoint.layer(index)):
                values = self.converter.values(piece, device)
                writer.put_plain(piece.name, values, piece.expert * len(values))

    def write_outer_vectors(self, writer: GgufWriter, device: torch.device) -> None:
        norm = self.outer_weight(FINAL_NORM)
        writer.put_plain(FINAL_NORM, self.converter.values(Piece(FINAL_NORM, norm.shape, "output_norm", norm), device))
        if (divisors := rope_divisors(self.checkpoint.config)) is not None:
            writer.put_plain(ROPE, divisors)

    def outer_weight(self, name: str) -> Weight:
        weight = self._original.outer_weight(self._outer[name])
        return weight.take(torch.tensor(self.tokens), 0) if self.tokens and name != FINAL_NORM else weight

    def pieces(self, place: int, layer: Layer) -> Iterator[Piece]:
        """Yield a layer's tensors, but not a bias that the checkpoint stores and its config does not use."""
        return (one for one in self.converter.pieces(place, layer) if one.name in self.shapes)
