"""Everything besides the model that decides an answer. The scheduler and the verifier both follow it."""

import operator
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, field_validator

from trimtab.engine.detokenizer import Detokenizer
from trimtab.engine.grammar import Grammars
from trimtab.engine.lossy_config import Data
from trimtab.engine.model import Floats
from trimtab.engine.sampling import SamplingParams
from trimtab.errors import InputError
from trimtab.text.calls import Call, Functions, split_calls
from trimtab.text.chat import BaseTokenizer

TokenId = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=32)]


class GenerationRequest(Data):
    prompt_ids: list[TokenId]
    sampler: SamplingParams = SamplingParams()  # greedy by default. Receipts store it under this name
    max_tokens: int | None = Field(default=None, ge=0)
    stop: list[str] = Field(default_factory=list)
    ignore_eos: bool = False
    presence_penalty: Penalty = 0  # the penalties count the answer's tokens, and not the prompt's
    frequency_penalty: Penalty = 0
    logit_bias: Bias = Field(default_factory=dict)
    grammar: str | None = None  # in llguidance's Lark
    functions: Functions = Field(default_factory=dict)  # those whose calls are taken out of the text
    most_calls: int | None = Field(default=None, ge=1)
    echo: bool = Field(default=False, exclude_if=operator.not_)  # the reply's text starts with the prompt's

    @field_validator("prompt_ids")
    @classmethod
    def _check_prompt(cls, ids: list[int]) -> list[int]:
        if not ids:
            raise InputError("The prompt has no tokens; give some text.")
        return ids

    def detokenizer(self, vocabulary: BaseTokenizer, context: int) -> Detokenizer:
        ends = () if self.ignore_eos and not self.grammar else vocabulary.stop_ids
        return Detokenizer(vocabulary.spell, ends, self.stop, self.max_tokens, context - len(self.prompt_ids) + 1)


class Finish(NamedTuple):
    text: str
    calls: list[Call]
    reason: Literal["stop", "length", "tool_calls"]  # as OpenAI names them


def finish_of(request: GenerationRequest, output: Detokenizer) -> Finish:
    if output.ending not in ("end", "stop"):
        return Finish(output.text, [], "length")
    text, calls = split_calls(output.text, request.functions)
    return Finish(text, calls[: request.most_calls], "tool_calls" if calls else "stop")


class LogitsProcessor:
    """Applies a request's logit bias, penalties and grammar to the logits of one answer, token by token."""

    def __init__(self, request: GenerationRequest, grammars: Grammars) -> None:
        if max([*request.prompt_ids, *request.logit_bias]) >= grammars.size:
            raise InputError(f"A token id is outside the model's {grammars.size:,}; use its own tokenizer.")
        self._request, self._seen = request, set[int]()
        self._constraint = grammars.compile(request.grammar) if request.grammar else None
        self._bias: Floats | None = None
        if request.logit_bias or request.presence_penalty or request.frequency_penalty:
            self._bias = np.zeros(grammars.size, np.float32)
            self._bias[list(request.logit_bias)] = list(request.logit_bias.values())

    def process(self, logits: Floats) -> Floats:
        if self._bias is not None:
            logits = logits + self._bias
        return np.where(self._constraint.allowed(), logits, -np.inf) if self._constraint else logits

    def advance(self, token: int) -> None:
        if self._bias is not None:
            presence = 0 if token in self._seen else self._request.presence_penalty
            self._bias[token] -= self._request.frequency_penalty + presence
            self._seen.add(token)
        if self._constraint:
            self._constraint.advance(token)
