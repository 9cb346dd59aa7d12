"""Maps a checkpoint to a GGUF's keys and tensors."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from trimtab.errors import InputError
from trimtab.formats.gguf import digest
from trimtab.formats.gguf.convert.draft import DraftHead
from trimtab.formats.gguf.convert.limits import architecture_of
from trimtab.formats.gguf.convert.metadata import model_keys, size_label, unexpressed_window
from trimtab.formats.gguf.convert.rope import rope_tensors
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.tensors import Converter
from trimtab.formats.gguf.header import Gguf, Tensor
from trimtab.formats.gguf.names import PER_LAYER_EMBEDDING, is_routed
from trimtab.formats.gguf.presets import NEED_DATA, Preset, nearest_preset, preset_types, uncalibrated_type
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import deepstack_layers, standing_alone
from trimtab.models.families import engine_lacks
from trimtab.models.source import KEV_HEAD, Source
from trimtab.system.terminal import note_once
from trimtab.text.tokenizer import Tokenizer

CONFIG_KEY = "trimtab.transformers_config"  # of a file that is pruned, or that only transformers can gate
MXFP4 = "mxfp4"  # the method that a config names for gpt-oss's experts


def reject_kev_layout(source: Source) -> None:
    if (source.folder / KEV_HEAD).exists():
        raise InputError(f"{source.name} is in Kev's own layout, which makes no GGUF; use --to litert.")


def plain_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config of the language model alone, unquantized."""
    config = json.loads(checkpoint.config.to_json_string(use_diff=False))
    return standing_alone(config, deepstack_layers(checkpoint.skeleton))


class Conversion(TensorMap):
    """One checkpoint as a GGUF. Making it refuses, from the config alone, what cannot be converted."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        original: Checkpoint | None = None,
        tokens: list[int] | None = None,
        keeps_draft: bool = True,
    ) -> None:
        converter = Converter(checkpoint, architecture_of(checkpoint))
        super().__init__(converter, original, tokens, rope_tensors(checkpoint.config))
        self.mxfp4 = checkpoint.quantization.method == MXFP4 or checkpoint.source.config.get("expert_dtype") == "fp4"
        self.draft = DraftHead.of(converter, self._original) if keeps_draft else None
        if self.draft:
            self.shapes |= self.draft.shapes
        self._metadata = model_keys(checkpoint, self.architecture, self.shapes)

    @property
    def context(self) -> int:
        """The most tokens that the file takes, which a sliding window can make fewer than the checkpoint's."""
        return self._metadata[f"{self.architecture.name}.context_length"]

    @property
    def weights_read(self) -> dict[str, float]:
        """How many of each tensor's weights are multiplied to decode a token."""
        active = self.checkpoint.active_experts
        unread = [PER_LAYER_EMBEDDING]
        if not self.tied:
            unread.append(EMBEDDING)
        if self.draft:
            unread += self.draft.shapes
        return {
            name: 0 if name in unread else math.prod((active, *shape[1:]) if is_routed(name) else shape)
            for name, shape in self.shapes.items()
        }

    def header(self, types: Mapping[str, str], more_keys: Mapping[str, Any], preset: Preset | None = None) -> Gguf:
        """Return the keys and tensors that the file would hold. `more_keys` has the vocabulary."""
        preset = preset or nearest_preset(types, self.shapes, self.mxfp4)
        general = {
            "general.architecture": self.architecture.name,
            "general.type": "model",
            "general.name": self.checkpoint.source.public_name,
            "general.size_label": size_label(self.shapes),
            "general.file_type": gguf.LlamaFileType[f"MOSTLY_{preset.upper()}"].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        if engine_lacks(general | self._metadata):
            general[CONFIG_KEY] = json.dumps(plain_config(self.checkpoint))
        tensors = {name: Tensor(name, shape, types[name]) for name, shape in self.shapes.items()}
        keys = {**general, **self._metadata, **more_keys, digest.KEY: digest.blank_digest(len(tensors))}
        return Gguf(Path(self.checkpoint.source.name), keys, tensors)

    def preset_header(self, preset: Preset, more_keys: Mapping[str, Any]) -> Gguf:
        return self.header(self.preset_types(preset), more_keys, preset)

    def preset_types(self, preset: Preset) -> dict[str, str]:
        types = preset_types(preset, self.shapes, self.mxfp4)
        return types | self.draft_types() if preset in NEED_DATA else types

    def draft_types(self) -> dict[str, str]:
        """Return the draft head's types in a calibrated mix. Calibration never runs the head."""
        if not self.draft:
            return {}
        return {name: uncalibrated_type(name, shape) for name, shape in self.draft.shapes.items()}

    def agrees_with(self, file: Gguf) -> bool:
        """Say whether a file has these settings, as far as float32 holds them."""

        def is_same(wanted: Any, found: Any) -> bool:
            if isinstance(wanted, float) and isinstance(found, float):
                return math.isclose(wanted, found, rel_tol=1e-6)
            return bool(np.array_equal(wanted, found))

        shapes = {name: tensor.shape for name, tensor in file.tensors.items()} | self.shapes  # with any draft head
        keys = model_keys(self.checkpoint, self.architecture, shapes)
        return all(is_same(value, file.metadata.get(key)) for key, value in keys.items() if value != [])

    def note_losses(self) -> None:
        """Tell the user where the file falls short of the checkpoint."""
        span = unexpressed_window(self.checkpoint)
        if span:
            note_once(
                f"llama.cpp ignores this model's sliding window, so the file's context is limited to {span:,} tokens."
            )
        if isinstance(self._metadata.get("gemma3.attention.sliding_window_pattern"), list):
            note_once(
                "Its local layers are out of period, which current llama.cpp reads; b9222 would run the file wrongly."
            )
        if self.draft and not self.architecture.old_builds_skip_draft:
            note_once("With its draft head the file needs a current llama.cpp; --drop-mtp makes one that b9222 loads.")
        if self.architecture.compresses and not Tokenizer(self.checkpoint.source).chat_template:
            note_once("The model has no chat template; put llama.cpp's for it in its folder, as chat_template.jinja.")
