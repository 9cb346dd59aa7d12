"""Opens what a command was given. Everything that can be refused is refused here, before any long work."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from trimtab.checkpoint.reader import Checkpoint
from trimtab.commands.options import CalibrationOptions
from trimtab.corpus.rows import RowMaker
from trimtab.errors import InputError
from trimtab.hub.source import find_model
from trimtab.stream.devices import find_device
from trimtab.stream.model import Stream
from trimtab.surgery.observations import Observations, load_observations
from trimtab.surgery.reap import is_torch_file, load_reap
from trimtab.surgery.shapes import Anatomy
from trimtab.text.tokenizer import Tokenizer

OTHER_VOCABULARY = "The two models have different vocabularies; name a candidate that was made from the original."
TOKENS_PER_NEURON = 8
FEWEST_DEFAULT_TOKENS = 16_384
MOST_DEFAULT_TOKENS = {"cpu": 32_768, "cuda": 131_072}
OBSERVING_STATES, REPAIRING_STATES = 6, 14  # how many copies of the states are alive at once, the journal's too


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
    def stream(self) -> Stream:
        """This needs the weights, which for a hub name can be a long download."""
        return Stream(self.checkpoint, self.device)


def open_model(name: str, device: str) -> Model:
    found = find_device(device)
    return Model(Checkpoint(find_model(name)), found)


def check_vocabulary(original: Model, candidate: Model) -> None:
    first, second = ((one.tokenizer.vocabulary, one.checkpoint.config.vocab_size) for one in (original, candidate))
    if first != second:
        raise InputError(OTHER_VOCABULARY)


def open_observations(path: Path, checkpoint: Checkpoint) -> Observations:
    if not path.is_file():
        raise InputError(f"--observations {path} is not a file; name one that `trimtab observe` or REAP wrote.")
    return load_reap(path, checkpoint) if is_torch_file(path) else load_observations(path, checkpoint.source)


def token_budget(options: CalibrationOptions, model: Model) -> int:
    """By default, enough for each MLP or expert to see several tokens per neuron, within the device's means."""
    full = Anatomy(model.checkpoint, protected=0).full
    wanted = TOKENS_PER_NEURON * full.neurons * full.experts // _experts_per_token(model.checkpoint)
    return options.tokens or min(max(wanted, FEWEST_DEFAULT_TOKENS), MOST_DEFAULT_TOKENS[model.device.type])


def working_bytes(checkpoint: Checkpoint, tokens: int, repair: bool) -> int:
    """An estimate of the disk that states take if all of them spill."""
    full, hidden = Anatomy(checkpoint, protected=0).full, checkpoint.config.hidden_size
    state = hidden * getattr(checkpoint.config, "hc_mult", 1)
    if not repair:
        return 4 * tokens * state * OBSERVING_STATES
    by_token = state * REPAIRING_STATES + 3 * full.neurons * _experts_per_token(checkpoint)
    return 4 * (tokens * by_token + 2 * full.experts * full.neurons * (full.neurons + hidden) + full.layers * hidden**2)


def _experts_per_token(checkpoint: Checkpoint) -> int:
    return getattr(checkpoint.config, "num_experts_per_tok", None) or 1
