"""The state of one answer while it is generated. A scheduler writes it, and any thread may read it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trimtab.engine.confidence import Confidence, ConfidenceRule, confidence_of
from trimtab.engine.detokenizer import Detokenizer
from trimtab.engine.model import Floats
from trimtab.engine.request import GenerationRequest, LogitsProcessor
from trimtab.errors import InputError


class Logprob(NamedTuple):
    """A token's log probability under the model itself, before any logits processor or temperature."""

    token: int
    value: float
    likeliest: list[tuple[int, float]]


@dataclass(eq=False)
class Sequence:
    request: GenerationRequest
    processor: LogitsProcessor
    output: Detokenizer
    top_logprobs: int | None  # None keeps no `logprobs`
    rule: ConfidenceRule | None = None  # a route's, which may give the answer up
    cache_scope: object = None  # it shares a prefix only with sequences of the same scope
    logprobs: list[Logprob] = field(default_factory=list)
    confidences: list[Confidence] = field(default_factory=list)  # until the rule has decided
    is_kept: bool | None = True  # None until the rule has decided. Only a kept answer may be shown
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # of all its tokens but the first
    cached_tokens: int = 0  # the prompt's tokens that needed no prefill
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0
    states: Floats | None = None  # [tokens that were run, hidden], if the scheduler keeps them
    error: Exception | None = None
    is_aborted: bool = False  # a reader sets this to give the answer up
    is_finished: bool = False  # the scheduler sets this last, when all the rest is in place

    def __post_init__(self) -> None:
        if self.rule:
            self.is_kept = self.rule.keeps([], self.output.ending)

    @property
    def has_ended(self) -> bool:
        return bool(self.output.ending or self.error) or self.is_kept is False

    @property
    def scores_prompt(self) -> bool:
        return self.request.echo and self.top_logprobs is not None

    def score_prompt(self, logits: Floats) -> None:
        """Note how likely the prompt's next tokens were, given logits, [tokens, vocabulary], that follow the last."""
        for row, token in zip(logits, self.request.prompt_ids[1 + len(self.prompt_logprobs) :], strict=False):
            self.prompt_logprobs.append(_logprob(row, token, self.top_logprobs or 0))

    def sample(self, logits: Floats) -> None:
        """Append the token that these logits, [vocabulary], give. A failure ends this sequence and no other."""
        position = len(self.request.prompt_ids) + len(self.output.token_ids)
        try:
            token = self.request.sampler.sample(self.processor.process(logits), position)
        except InputError as error:
            self.error = error
            return
        self.processor.advance(token)
        if self.top_logprobs is not None:
            self.logprobs.append(_logprob(logits, token, self.top_logprobs))
        self.output.add(token)
        if self.is_kept is None:
            self.confidences.append(confidence_of(logits, token))
            self.is_kept = self.rule.keeps(self.confidences, self.output.ending) if self.rule else None


def _logprob(logits: Floats, token: int, count: int) -> Logprob:
    values = logits - logits.max()
    values -= np.log(np.exp(values).sum())
    likeliest = np.argpartition(-values, min(count, len(values) - 1))[:count].tolist() if count else []
    listed = sorted(
        ((candidate, float(values[candidate])) for candidate in likeliest), key=lambda pair: (-pair[1], pair[0])
    )
    return Logprob(token, float(values[token]), listed)
