"""Runs a decider's model in transformers. In float32, this is the oracle."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from trimtab.decider.head import States
from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import auto_class, decoder_of
from trimtab.formats.safetensors.whole_model import load_whole_model
from trimtab.layerwise.batches import similar_lengths
from trimtab.layerwise.devices import free_bytes
from trimtab.layerwise.products import linear
from trimtab.training.examples import padded

SORTED_ROWS = 128  # taken at a time, and batched by length


def check_loadable(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    name = checkpoint.source.name
    needed = checkpoint.parameters * dtype.itemsize
    if checkpoint.quantization.method:
        raise InputError(f"{name} is quantized, and a decider is loaded whole; name an unquantized release.")
    free = free_bytes(device)
    if needed > free:
        raise InputError(
            f"{name} needs {needed / 1e9:.1f} GB when loaded whole, and {free / 1e9:.1f} GB is free; "
            "shrink it first, or use a device with more."
        )


def load_whole(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    check_loadable(checkpoint, device, dtype)
    checkpoint.check()
    return load_whole_model(checkpoint, dtype).to(device).requires_grad_(False)


def load_unchecked(folder: Path, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    disable_progress_bar()
    loader = auto_class(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=dtype).to(device).requires_grad_(False)


class _QuickProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return (linear if function is torch.nn.functional.linear else function)(*arguments, **named or {})


class TransformersBackbone:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.decoder = decoder_of(model)
        config = model.config.get_text_config()
        self.context: int = config.max_position_embeddings
        self.hidden: int = config.hidden_size
        self.vocabulary: int = config.vocab_size

    def forward(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        return self.decoder(input_ids=padded(rows, self.model.device), use_cache=False).last_hidden_state

    def states(self, rows: Sequence[Sequence[int]], shared: int = 0) -> Iterator[States]:
        if shared and len(rows) > 1:
            prefix = padded([rows[0][:shared]], self.model.device)
            cache = self.decoder(input_ids=prefix, use_cache=True).past_key_values
            for row in rows:
                own = padded([row[shared:]], self.model.device)
                output = self.decoder(input_ids=own, cache=copy.deepcopy(cache), use_cache=True)
                yield output.last_hidden_state[0].float().cpu().numpy()
            return
        for first in range(0, len(rows), SORTED_ROWS):
            some = rows[first : first + SORTED_ROWS]
            found = dict[int, States]()
            for members in similar_lengths(list(map(len, some))):
                with _QuickProducts():
                    states = self.forward([some[member] for member in members]).float().cpu().numpy()
                found |= {member: own[: len(some[member])] for member, own in zip(members, states, strict=True)}
            yield from (found[member] for member in range(len(some)))
