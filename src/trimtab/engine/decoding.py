"""Generates tokens. They depend on the model, the sampler and the shortcuts, and never on drafting or company."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trimtab.engine.cache import Cache
from trimtab.engine.drafting import Drafter
from trimtab.engine.lossy_config import LossyConfig
from trimtab.engine.model import Engine, Floats
from trimtab.engine.sampling import Sampler
from trimtab.engine.shortcuts import Shortcuts


@dataclass
class Drafts:
    drafted: int = 0
    accepted: int = 0


class Voice:
    """A sequence that is being continued. Its cache holds all of it but the last token that it picked."""

    def __init__(self, cache: Cache, sampler: Sampler) -> None:
        self.cache, self.sampler, self.last, self.is_done = cache, sampler, 0, False

    def pick(self, logits: Floats, position: int) -> int:
        self.last = self.sampler.pick(logits, position)
        return self.last


@dataclass(frozen=True)
class Decoder:
    engine: Engine
    shortcuts: Shortcuts | None = None
    drafter: Drafter | None = None

    @property
    def setting(self) -> LossyConfig | None:
        return self.shortcuts.setting if self.shortcuts else None

    def decode(self, unread: Sequence[int], sampler: Sampler, counts: Drafts | None = None) -> Iterator[int]:
        """The tokens that follow the cache's and then these, which are run exactly, until the context is full."""
        engine, counts = self.engine, counts or Drafts()
        voice = Voice(engine.cache, sampler)
        [logits] = engine.logits(engine.feed(unread)[-1:])
        yield voice.pick(logits, len(voice.cache))
        while len(voice.cache) < engine.context:
            *accepted, last = self.step_alone(voice, counts)
            for token in accepted:
                counts.accepted += 1  # only now, since the reader may stop at any token
                yield token
            yield last

    def step_together(self, voices: Sequence[Voice]) -> None:
        """A token for each. They already share the reading of the weights, so drafts would gain little."""
        states = self.engine.feed_each({voice.cache: [voice.last] for voice in voices}, self.shortcuts)
        for voice, logits in zip(voices, self.engine.logits(states, self.shortcuts), strict=True):
            voice.pick(logits, len(voice.cache))

    def step_alone(self, voice: Voice, counts: Drafts) -> list[int]:
        """The model's own picks, up to the first that differs from a draft, or one past its end."""
        engine, drafter, cache, picked = self.engine, self.drafter, voice.cache, list[int]()
        started, position = time.perf_counter(), len(cache)
        room = engine.context - position - 1
        draft = drafter.draft([*cache.tokens, voice.last], voice.sampler, room) if drafter else []
        for logits in engine.logits(engine.feed_each({cache: [voice.last, *draft]}, self.shortcuts), self.shortcuts):
            picked.append(voice.pick(logits, position := position + 1))
            if voice.is_done or picked != draft[: len(picked)]:
                break
        cache.rewind(position)
        if drafter:
            drafter.learn(picked, time.perf_counter() - started)
        counts.drafted += len(draft)
        return picked
