"""Generates tokens. They depend on the model, the sampler and the shortcuts, and never on drafting."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trimtab.engine.drafting import Drafter
from trimtab.engine.model import Engine
from trimtab.engine.sampling import Sampler
from trimtab.engine.setting import Setting
from trimtab.engine.shortcuts import Shortcuts


@dataclass
class Drafts:
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Decoder:
    engine: Engine
    shortcuts: Shortcuts | None = None
    drafter: Drafter | None = None

    @property
    def setting(self) -> Setting | None:
        return self.shortcuts.setting if self.shortcuts else None

    def decode(self, unread: Sequence[int], sampler: Sampler, counts: Drafts | None = None) -> Iterator[int]:
        """The tokens that follow the cache's and then these, which are run exactly, until the context is full."""
        engine, drafter, counts = self.engine, self.drafter, counts or Drafts()
        [logits] = engine.logits(engine.feed(unread)[-1:])
        picked = [sampler.pick(logits, len(engine))]
        yield from picked
        while room := engine.context - len(engine):
            started = time.perf_counter()
            draft = drafter.draft([*engine.tokens, picked[-1]], sampler, room - 1) if drafter else []
            picked = self._verify(picked[-1], draft, sampler)
            if drafter:
                drafter.learn(picked, time.perf_counter() - started)
            counts.drafted += len(draft)
            for token in picked[:-1]:
                counts.accepted += 1  # only now, since the reader may stop at any token
                yield token
            yield picked[-1]

    def _verify(self, last: int, draft: list[int], sampler: Sampler) -> list[int]:
        """The model's own picks, up to the first that differs from the draft, or one past its end."""
        engine, picked = self.engine, list[int]()
        position = len(engine)
        for logits in engine.logits(engine.feed([last, *draft], self.shortcuts), self.shortcuts):
            picked.append(sampler.pick(logits, position := position + 1))
            if picked != draft[: len(picked)]:
                break
        engine.rewind(position)
        return picked
