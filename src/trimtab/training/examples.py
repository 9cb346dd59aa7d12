"""What a model is trained on, and how that is put in batches with little padding."""

import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence

Target = TypeVar("Target")
Item = TypeVar("Item")
SORTED_BATCHES = 16  # examples are batched by length among this many batches
MICRO_BATCH_TOKENS = 2048  # with their padding


@dataclass(frozen=True)
class Example(Generic[Target]):
    ids: Sequence[int]
    target: Target
    terms: int = 1  # how many its loss is a sum of, such as its scored tokens


class OnDemand(Sequence[Item]):
    """A sequence that makes each item when it is asked for, so that examples can stay on disk."""

    def __init__(self, count: int, make: Callable[[int], Item]) -> None:
        self._places = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        places = self._places[index]
        return list(map(self._make, places)) if isinstance(places, range) else self._make(places)


def batches_of(
    examples: Sequence[Example[Target]], size: int, rng: random.Random, epochs: int = 1
) -> Sequence[list[Example[Target]]]:
    """Return each example once an epoch, in shuffled batches of `size` that are of similar length."""
    lengths = array("q", (len(example.ids) for example in examples))
    plan = [array("q", batch) for _ in range(epochs) for batch in _epoch(lengths, size, rng)]
    return OnDemand(len(plan), lambda step: [examples[place] for place in plan[step]])


def _epoch(lengths: Sequence[int], size: int, rng: random.Random) -> Iterator[list[int]]:
    places = list(range(len(lengths)))
    rng.shuffle(places)
    span = size * SORTED_BATCHES
    for first in range(0, len(places), span):
        some = sorted(places[first : first + span], key=lengths.__getitem__)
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
