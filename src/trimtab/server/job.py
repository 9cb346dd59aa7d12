"""One answer in the making. The scheduler's thread writes it, and a request's handler reads it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trimtab.engine.model import Floats
from trimtab.engine.request import GenerationRequest, LogitsProcessor
from trimtab.engine.transcript import Transcript


class Logprob(NamedTuple):
    """The model's own, before any steering or temperature."""

    token: int
    value: float
    likeliest: list[tuple[int, float]]


@dataclass(eq=False)
class Job:
    order: GenerationRequest
    steering: LogitsProcessor
    transcript: Transcript
    top_logprobs: int | None
    on_token: Callable[[], object] = lambda: None
    on_end: Callable[[], object] = lambda: None
    logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    states: Floats | None = None  # of all that was run, if the scheduler keeps them
    error: Exception | None = None
    is_abandoned: bool = False
    is_done: bool = False  # set last, when all the rest is in place

    def pick(self, logits: Floats, position: int) -> int:
        token = self.order.sampler.pick(self.steering.steer(logits), position)
        self.steering.follow(token)
        if self.top_logprobs is not None:
            self.logprobs.append(_logprob(logits, token, self.top_logprobs))
        self.transcript.add(token)
        self.on_token()
        return token


def _logprob(logits: Floats, token: int, count: int) -> Logprob:
    values = logits - logits.max()
    values -= np.log(np.exp(values).sum())
    likeliest = np.argpartition(-values, min(count, len(values) - 1))[:count].tolist() if count else []
    listed = sorted(((one, float(values[one])) for one in likeliest), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(token, float(values[token]), listed)
