"""Which tokens go to which expert, an expert at a time or in tiles of several."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch

from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise.chunked import ChunkedTensor

PADDING_DEVICES = ("cuda",)  # a GPU spends its time on launches, where a CPU would spend it on the padding
FREE_PADDING = 32  # tokens
EVERY = slice(None)

Places = slice | torch.Tensor  # of some experts, in a stack


class ExpertTokens(NamedTuple):
    """The tokens of one chunk that go to one expert."""

    chunk: int
    tokens: torch.Tensor  # ascending
    slots: torch.Tensor  # which of its k choices this expert is, for each token
    gates: torch.Tensor  # [tokens, 1]


class Tile(NamedTuple):
    """The tokens of one chunk that go to a few experts, padded to one count for a batched product."""

    chunk: int
    numbers: list[int]  # of the experts, in the layer
    places: Places  # of the experts, among those that were asked for
    tokens: torch.Tensor  # [experts, count]
    gates: torch.Tensor  # [experts, count, 1], and 0 at the padding


class SortedTokens:
    """A chunk's choices, sorted by expert once, so that finding an expert's waits for no GPU."""

    def __init__(self, chunk: int, experts: torch.Tensor, gates: torch.Tensor, is_dense: bool = False) -> None:
        ascending, order = experts.flatten().sort(stable=True)
        self._chunk = chunk
        self._experts: list[int] = [0] * len(experts) if is_dense else ascending.tolist()
        self._tokens = order // experts.shape[1]
        self._slots = order % experts.shape[1]
        self._gates = gates.flatten()[order, None]

    def of(self, expert: int) -> ExpertTokens:
        span = self._span(expert)
        own = slice(span.start, span.stop)
        return ExpertTokens(self._chunk, self._tokens[own], self._slots[own], self._gates[own])

    def tiles(self, experts: range) -> Iterator[Tile]:
        counts = {expert: len(span) for expert in experts if (span := self._span(expert))}
        pads = self._tokens.device.type in PADDING_DEVICES
        for numbers in _of_like_counts(counts) if pads else ([expert] for expert in counts):
            if len(numbers) == 1:
                yield self._lone_tile(numbers[0], experts.start)
            else:
                yield self._padded_tile(numbers, experts.start)

    def _lone_tile(self, expert: int, first: int) -> Tile:
        routed = self.of(expert)
        place = expert - first
        return Tile(self._chunk, [expert], slice(place, place + 1), routed.tokens[None], routed.gates[None])

    def _padded_tile(self, numbers: list[int], first: int) -> Tile:
        device = self._tokens.device
        spans = list(map(self._span, numbers))
        table = [(expert - first, span.start, len(span)) for expert, span in zip(numbers, spans, strict=True)]
        places, starts, counts = upload(torch.tensor(table), device).T
        steps = torch.arange(max(map(len, spans)), device=device)
        is_own = steps < counts[:, None]
        choices = starts[:, None] + steps * is_own
        return Tile(self._chunk, numbers, places, self._tokens[choices], self._gates[choices] * is_own[..., None])

    def _span(self, expert: int) -> range:
        return range(bisect_left(self._experts, expert), bisect_right(self._experts, expert))


def _of_like_counts(counts: Mapping[int, int]) -> list[list[int]]:
    """Group the experts so that padding at most doubles any one's tokens."""
    groups: list[list[int]] = []
    for expert in sorted(counts, key=counts.__getitem__, reverse=True):
        if not groups or counts[groups[-1][0]] > 2 * counts[expert] + FREE_PADDING:
            groups.append([])
        groups[-1].append(expert)
    return groups


@dataclass(frozen=True)
class Routing:
    """Each token's experts and their gates. Every token of a dense MLP goes to expert 0, with a gate of 1."""

    experts: ChunkedTensor  # [tokens, k]
    gates: ChunkedTensor  # [tokens, k], float32
    is_dense: bool = False

    @classmethod
    def dense(cls, inputs: ChunkedTensor) -> Self:
        gates = inputs.like(torch.ones(chunk.shape[0], 1, device=chunk.device) for chunk in inputs.chunks)
        return cls(gates.map(lambda ones: torch.zeros_like(ones, dtype=torch.long)), gates, is_dense=True)

    def tokens_of(self, expert: int) -> Iterator[ExpertTokens]:
        return (by_expert.of(expert) for by_expert in self._sorted)

    def tiles(self, experts: range) -> Iterator[Tile]:
        return (tile for by_expert in self._sorted for tile in by_expert.tiles(experts))

    @cached_property
    def _sorted(self) -> list[SortedTokens]:
        pairs = zip(self.experts, self.gates, strict=True)
        return [SortedTokens(chunk, experts, gates, self.is_dense) for chunk, (experts, gates) in enumerate(pairs)]
