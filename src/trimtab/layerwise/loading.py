"""Opens what a command was given. Everything that can be refused is refused here, before any long work."""

from dataclasses import dataclass
from functools import cached_property

import torch

from trimtab.data.rows import RowMaker
from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.devices import find_device
from trimtab.layerwise.model import LayerwiseModel
from trimtab.models.source import find_model
from trimtab.text.tokenizer import Tokenizer

OTHER_VOCABULARY = (
    "The two models have different vocabularies; name a candidate that was made from the original, with all its tokens."
)


@dataclass
class Model:
    checkpoint: Checkpoint
    device: torch.device

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.source)

    @property
    def row_maker(self) -> RowMaker:
        config = self.checkpoint.config
        return RowMaker(self.tokenizer, config.max_position_embeddings, config.vocab_size)

    @cached_property
    def layerwise(self) -> LayerwiseModel:
        """Return the model ready to run, which for a hub name can need a long download."""
        return LayerwiseModel(self.checkpoint, self.device)


def open_model(name: str, device: str) -> Model:
    return Model(device=find_device(device), checkpoint=Checkpoint(find_model(name)))


def check_vocabulary(original: Model, candidate: Model) -> None:
    first = (original.tokenizer.vocabulary, original.checkpoint.config.vocab_size)
    second = (candidate.tokenizer.vocabulary, candidate.checkpoint.config.vocab_size)
    if first != second:
        raise InputError(OTHER_VOCABULARY)
