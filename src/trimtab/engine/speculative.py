"""Speculative decoding (Leviathan et al., 2023): drafts the next tokens, for one batch to verify.

The length of each draft follows from the acceptance rates and the times that have been measured so far.
"""

import bisect
import itertools
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from trimtab.engine.kv_cache import UNDOABLE
from trimtab.engine.model import Engine
from trimtab.engine.sampling import SamplingParams

LONGEST_DRAFT = UNDOABLE - 1
STRONGEST = 12  # evidence, past which more is not told apart
PRIOR_COST = 0.25  # in plain steps, until it is measured
# In guesses: what an unmeasured rate counts for, and how far back a rate looks.
FIRST_WEIGHT = 4
MEMORY = 48
PLAIN_EVERY = 32  # steps, so that costs are compared with a recent one
FIRST_PATIENCE = 16  # steps with no draft, after which it returns to its priors. It doubles each time


class Proposer(Protocol):
    is_free: bool  # so its guesses can be checked even when they are not drafted

    def propose(self, tokens: Sequence[int], sampler: SamplingParams) -> tuple[int, Iterator[int]]:
        """Return the evidence, as a count of matching tokens, and the guesses, which cost nothing until taken."""

    def forget_text(self) -> None:
        """Drop what would make it faster on a text that it has seen."""


class PromptLookup:
    """Proposes what followed the latest occurrence of the longest suffix. Tokens are characters, for `rfind`."""

    is_free = True

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._text = ""

    def propose(self, tokens: Sequence[int], sampler: SamplingParams) -> tuple[int, Iterator[int]]:
        known = len(self._tokens) if tokens[: len(self._tokens)] == self._tokens else 0
        self._tokens = list(tokens)
        self._text = self._text[:known] + "".join(map(chr, tokens[known:]))
        lengths = range(1, len(tokens))
        length = bisect.bisect(lengths, False, key=lambda length: self._find(length) < 0)
        if not length:
            return 0, iter(())
        return length, itertools.cycle(tokens[self._find(length) + length :][: LONGEST_DRAFT + 1])

    def forget_text(self) -> None:
        self._tokens = []

    def _find(self, length: int) -> int:
        return self._text.rfind(self._text[-length:], 0, -1)


class DraftModel:
    """A smaller model. It samples with the same draws as the model that it drafts for, so they agree more often."""

    is_free = False

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine = engine
        self._vocabulary = vocabulary

    def propose(self, tokens: Sequence[int], sampler: SamplingParams) -> tuple[int, Iterator[int]]:
        return STRONGEST, self._guesses(tokens, sampler)

    def forget_text(self) -> None:
        self._engine.cache.rewind(0)

    def _guesses(self, tokens: Sequence[int], sampler: SamplingParams) -> Iterator[int]:
        yield from continuation(self._engine, self._engine.cache.rewind_for(tokens), sampler, self._vocabulary)


def continuation(engine: Engine, unread: Sequence[int], sampler: SamplingParams, vocabulary: int) -> Iterator[int]:
    """Yield ids under `vocabulary` that follow the engine's own KV cache and `unread`, until the context is full."""
    known = len(engine.cache) + len(unread)
    while len(engine.cache) + len(unread) <= engine.context and max(unread) < engine.hparams.vocabulary:
        is_prompt = len(unread) > UNDOABLE
        guessed = len(engine.cache) + len(unread) - known
        [logits] = engine.logits(engine.feed(unread, undoable=UNDOABLE if is_prompt else min(guessed, UNDOABLE))[-1:])
        if is_prompt:
            engine.cache.checkpoint()
        unread = [sampler.sample(logits[:vocabulary], len(engine.cache))]
        yield unread[0]


class Drafter:
    """Chooses the draft length with the most expected tokens per second: (1 + p1 + p1 p2 + ...) / (1 + batch x cost).

    A batch is the draft and the token before it. That one counts too, because the first drafted token costs the most.
    """

    def __init__(self, proposer: Proposer) -> None:
        self._proposer = proposer
        # By evidence: how often a guess is right, given that those before it were.
        self._rates = list(map(_prior_rate, range(STRONGEST + 1)))
        self._weights = [FIRST_WEIGHT] * (STRONGEST + 1)
        self._plain_seconds = deque[float](maxlen=3)
        self._costs = deque([PRIOR_COST], maxlen=9)
        self._since_plain = PLAIN_EVERY
        self._since_draft = 0
        self._patience = FIRST_PATIENCE
        self._evidence = 0
        self._guesses = list[int]()
        self._length = 0

    def draft(self, tokens: Sequence[int], sampler: SamplingParams, room: int) -> list[int]:
        self._evidence, guesses = self._proposer.propose(tokens, sampler)
        length = min(room, self._best_length()) if self._since_plain < PLAIN_EVERY else 0
        self._guesses = list(itertools.islice(guesses, length + self._proposer.is_free))
        self._length = min(length, len(self._guesses))
        return self._guesses[: self._length]

    def forget_text(self) -> None:
        self._proposer.forget_text()

    def learn(self, sampled: Sequence[int], seconds: float) -> None:
        """Update the rates and costs from the tokens that the last draft's step gave, and the time that both took."""
        for place, (guess, token) in enumerate(zip(self._guesses, sampled, strict=False)):
            kind = self._kind(place)
            self._weights[kind] = min(self._weights[kind] + 1, MEMORY)
            self._rates[kind] += ((guess == token) - self._rates[kind]) / self._weights[kind]
        if self._length:
            self._costs.append(max(0, seconds / statistics.median(self._plain_seconds) - 1) / (self._length + 1))
            self._since_plain = self._since_plain + 1
            self._since_draft = 0
            return
        self._plain_seconds.append(seconds)
        self._since_draft = self._since_draft + 1
        self._since_plain = 0
        if self._since_draft == self._patience:  # or one bad spell would end drafting for good
            self._patience *= 2
            self._costs = deque([PRIOR_COST], self._costs.maxlen)
            self._rates[STRONGEST] = _prior_rate(STRONGEST)
            self._weights[STRONGEST] = FIRST_WEIGHT

    def _kind(self, place: int) -> int:
        return min(self._evidence + place, STRONGEST)

    def _best_length(self) -> int:
        cost = statistics.median_low(self._costs)
        reached = 1.0
        expected = 1.0
        speeds = [1.0]
        for place in range(LONGEST_DRAFT):
            reached *= self._rates[self._kind(place)]
            expected += reached
            speeds.append(expected / (1 + (place + 2) * cost))
        return speeds.index(max(speeds))


def _prior_rate(evidence: int) -> float:
    return evidence / (evidence + 4)
