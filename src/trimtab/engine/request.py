"""Everything that decides an answer, besides the model; and the picking of its tokens, for a server or a verifier."""

from collections import Counter
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from trimtab.engine.grammar import Constraint, Grammars
from trimtab.engine.lossy_config import Data
from trimtab.engine.model import Floats
from trimtab.engine.sampling import Sampler
from trimtab.engine.transcript import Transcript
from trimtab.errors import InputError
from trimtab.text.calls import Call, Functions, split_calls
from trimtab.text.vocabulary import Vocabulary

TokenId = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=32)]


class GenerationRequest(Data):
    prompt_ids: list[TokenId] = Field(min_length=1)
    sampler: Sampler
    max_tokens: int | None = Field(default=None, ge=0)
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False
    presence_penalty: Penalty = 0  # the penalties count the answer's tokens, and not the prompt's
    frequency_penalty: Penalty = 0
    logit_bias: Bias = Field(default_factory=dict)
    grammar: str | None = None  # in llguidance's Lark
    functions: Functions = Field(default_factory=dict)  # those whose calls are taken out of the text
    most_calls: int | None = Field(default=None, ge=1)

    def transcript(self, vocabulary: Vocabulary, context: int) -> Transcript:
        ends = () if self.ignore_eos and not self.grammar else vocabulary.stop_ids
        return Transcript(vocabulary.spell, ends, self.stop, self.max_tokens, context - len(self.prompt_ids) + 1)


class Finish(NamedTuple):
    text: str
    calls: list[Call]
    reason: Literal["stop", "length", "tool_calls"]  # as OpenAI names them


def finish_of(order: GenerationRequest, transcript: Transcript) -> Finish:
    if transcript.ending not in ("end", "stop"):
        return Finish(transcript.text, [], "length")
    text, calls = split_calls(transcript.text, order.functions)
    return Finish(text, calls[: order.most_calls], "tool_calls" if calls else "stop")


class LogitsProcessor:
    """What an order does to the logits before its sampler sees them. It follows one answer, token by token."""

    def __init__(self, order: GenerationRequest, grammars: Grammars) -> None:
        if max([*order.prompt_ids, *order.logit_bias]) >= grammars.size:
            raise InputError(f"A token id is outside the model's {grammars.size:,}; use its own tokenizer.")
        self._order, self._counts = order, Counter[int]()
        self._constraint: Constraint | None = grammars.compile(order.grammar) if order.grammar else None
        self._bias: Floats | None = None
        if order.logit_bias or order.presence_penalty or order.frequency_penalty:
            self._bias = np.zeros(grammars.size, np.float32)
            self._bias[list(order.logit_bias)] = list(order.logit_bias.values())

    def steer(self, logits: Floats) -> Floats:
        if self._bias is not None:
            logits = logits + self._bias
        return np.where(self._constraint.allowed(), logits, -np.inf) if self._constraint else logits

    def follow(self, token: int) -> None:
        self._counts[token] += 1
        if self._bias is not None:
            self._bias[token] -= self._order.frequency_penalty + self._order.presence_penalty * (
                self._counts[token] == 1
            )
        if self._constraint:
            self._constraint.follow(token)
