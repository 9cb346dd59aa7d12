"""Opens what a command was given. Everything that can be refused is refused here, before any long work."""

from dataclasses import dataclass
from functools import cached_property

import torch

from trimtab.checkpoint.reader import Checkpoint
from trimtab.commands.options import CalibrationOptions
from trimtab.corpus.rows import RowMaker
from trimtab.errors import InputError
from trimtab.hub.source import find_model
from trimtab.stream.devices import find_device
from trimtab.stream.model import Stream
from trimtab.surgery.shapes import Anatomy
from trimtab.text.tokenizer import Tokenizer

TOKENS_PER_NEURON = 8
FEWEST_DEFAULT_TOKENS = 16_384
MOST_DEFAULT_TOKENS = {"cpu": 32_768, "cuda": 131_072}


@dataclass
class Model:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    device: torch.device

    @property
    def row_maker(self) -> RowMaker:
        return RowMaker(self.tokenizer, self.checkpoint.config.max_position_embeddings)

    @cached_property
    def stream(self) -> Stream:
        """This needs the weights, which for a hub name can be a long download."""
        return Stream(self.checkpoint, self.device)


def open_model(name: str, device: str) -> Model:
    found = find_device(device)
    checkpoint = Checkpoint(find_model(name))
    tokenizer = Tokenizer(checkpoint.source)
    if max(tokenizer.vocabulary.values()) >= checkpoint.config.vocab_size:
        raise InputError(f"{name}'s tokenizer has more tokens than its embedding; restore the model's own tokenizer.")
    return Model(checkpoint, tokenizer, found)


def token_budget(options: CalibrationOptions, model: Model) -> int:
    """By default, enough for each MLP or expert to see several tokens per neuron, within the device's means."""
    anatomy = Anatomy(model.checkpoint, protected=0)
    wanted = TOKENS_PER_NEURON * anatomy.full.neurons * anatomy.full.experts // anatomy.least.experts
    return options.tokens or min(max(wanted, FEWEST_DEFAULT_TOKENS), MOST_DEFAULT_TOKENS[model.device.type])
