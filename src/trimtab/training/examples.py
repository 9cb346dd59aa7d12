"""What a model is trained on, and how that is put in batches with little padding."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence

Target = TypeVar("Target")
SORTED_BATCHES = 16  # examples are batched by length among this many batches
MICRO_BATCH_TOKENS = 2048  # with their padding


@dataclass(frozen=True)
class Example(Generic[Target]):
    ids: Sequence[int]
    target: Target
    terms: int = 1  # how many its loss is a sum of, such as its scored tokens


def epoch(examples: Sequence[Example[Target]], size: int, rng: random.Random) -> Iterator[list[Example[Target]]]:
    """Yield each example once, in shuffled batches of `size` that are of similar length."""
    rng.shuffle(shuffled := list(examples))
    for first in range(0, len(shuffled), span := size * SORTED_BATCHES):
        some = sorted(shuffled[first : first + span], key=lambda example: len(example.ids))
        batches = [some[start : start + size] for start in range(0, len(some), size)]
        yield from rng.sample(batches, len(batches))


def micro_batches(examples: Sequence[Example[Target]]) -> list[list[Example[Target]]]:
    """Split examples into parts that go through the model at once."""
    parts = list[list[Example[Target]]]()
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        if not parts or len(parts[-1][0].ids) * (len(parts[-1]) + 1) > MICRO_BATCH_TOKENS:
            parts.append([])
        parts[-1].append(example)
    return parts


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Return [rows, longest], padded on the right, where no real token attends to it."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)
