"""Opens what a command was given. Everything that can be refused is refused here, before any long work."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from trimtab.data.files import Dataset
from trimtab.data.rows import RowMaker
from trimtab.errors import InputError
from trimtab.formats.gguf.source.opening import find_any_model
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import has_empty_tower
from trimtab.layerwise.devices import compute_dtype, find_device
from trimtab.layerwise.footprint import Footprint
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.vision.sight import Sight
from trimtab.text.tokenizer import Tokenizer

DTYPE_KEYS = ("dtype", "torch_dtype")
LAYER_HEADROOM = 2  # times a layer's working memory, for the states and the next layer beside it
OTHER_VOCABULARY = (
    "The two models have different vocabularies; name a candidate that was made from the original, with all its tokens."
)


@dataclass
class Model:
    checkpoint: Checkpoint
    device: torch.device
    sight: Sight | None = None  # where the data has images
    fp8_inputs: bool = False  # whether its FP8 matrices' inputs are rounded too, which only a gate wants

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.source)

    @property
    def row_maker(self) -> RowMaker:
        config = self.checkpoint.config
        return RowMaker(self.tokenizer, self.checkpoint.context, config.vocab_size, image_encoder=self.sight)

    @property
    def sees(self) -> bool:
        return bool(self.checkpoint.source.config.get("vision_config")) and not has_empty_tower(
            self.checkpoint.skeleton
        )

    def for_images_in(self, datasets: Iterable[Dataset]) -> "Model":
        """Return the model with its vision tower, if any record needs that."""
        if not any(record.images for dataset in datasets for record in dataset.records):
            return self
        return replace(self, sight=Sight(self.checkpoint, self.tokenizer, self.device))

    @property
    def expected_dtype(self) -> torch.dtype:
        """Return the precision that the layers will run in, going by the config, so with no download."""
        config = self.checkpoint.source.config
        declared = (part.get(key) for part in (config, config.get("text_config", {})) for key in DTYPE_KEYS)
        return compute_dtype(self.device, torch.bfloat16 if "bfloat16" in declared else torch.float32)

    @cached_property
    def layerwise(self) -> LayerwiseModel:
        """Return the model ready to run, which for a hub name can need a long download."""
        return LayerwiseModel(self.checkpoint, self.device, self.sight, self.fp8_inputs)


def open_model(name: str, device: str, *, loaded_whole: bool = False) -> Model:
    """`device` may be "auto", which takes a GPU with room to work on a layer, or for a model that is `loaded_whole`."""
    checkpoint = Checkpoint(find_any_model(name))
    if device != "auto" or not torch.cuda.is_available():
        return Model(checkpoint, find_device(device))
    needed = LAYER_HEADROOM * Footprint.of(checkpoint).working_bytes()
    if loaded_whole:
        needed += checkpoint.parameters * Model(checkpoint, torch.device("cuda")).expected_dtype.itemsize
    return Model(checkpoint, find_device(device, needed))


def check_vocabulary(original: Model, candidate: Model) -> None:
    first = (original.tokenizer.vocabulary, original.checkpoint.config.vocab_size)
    second = (candidate.tokenizer.vocabulary, candidate.checkpoint.config.vocab_size)
    if first != second:
        raise InputError(OTHER_VOCABULARY)
