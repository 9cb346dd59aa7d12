"""Everything besides the model that decides an answer. The scheduler and the verifier both follow it."""

import bisect
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator

from trimtab.engine.detokenizer import Detokenizer
from trimtab.engine.grammar import Constraint, Grammars
from trimtab.engine.lossy_config import Data
from trimtab.engine.model import Floats
from trimtab.engine.sampling import SamplingParams
from trimtab.engine.thinking import ThinkingConstraint
from trimtab.errors import InputError
from trimtab.text.calls import Call, Functions
from trimtab.text.chat import BaseTokenizer
from trimtab.text.chat_format import ChatFormat

TokenId = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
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
    echo: bool = False  # the reply's text starts with the prompt's
    repetition_penalty: RepetitionPenalty = 1
    chat_format: ChatFormat | None = None

    @field_validator("prompt_ids")
    @classmethod
    def _check_prompt(cls, ids: list[int]) -> list[int]:
        if not ids:
            raise InputError("The prompt has no tokens; give some text.")
        return ids

    def detokenizer(self, vocabulary: BaseTokenizer, context: int) -> Detokenizer:
        ends = () if self.ignore_eos and not self.grammar else vocabulary.stop_ids
        spell = self.chat_format.speller(vocabulary) if self.chat_format else vocabulary.spell
        return Detokenizer(spell, ends, self.stop, self.max_tokens, context - len(self.prompt_ids) + 1)

    def with_inline_reasoning(self) -> Self:
        """Return the same request, with its reasoning left in the answer's text. That changes no token."""
        inline = self.chat_format and self.chat_format.model_copy(update={"inline_reasoning": True})
        return self.model_copy(update={"chat_format": inline})


class Finish(NamedTuple):
    text: str
    calls: list[Call]
    reason: Literal["stop", "length", "tool_calls"]  # as OpenAI names them
    reasoning: str = ""


def finish_of(request: GenerationRequest, output: Detokenizer) -> Finish:
    has_ended = output.ending in ("end", "stop")
    reason: Literal["stop", "length"] = "stop" if has_ended else "length"
    if not request.chat_format:
        return Finish(output.text, [], reason)
    reasoning, text, calls = request.chat_format.parse(output.text, request.functions, "ended" if has_ended else "cut")
    return Finish(text, calls[: request.most_calls], "tool_calls" if calls else reason, reasoning)


def settled_of(request: GenerationRequest, output: Detokenizer) -> tuple[str, str]:
    """Return the start of an unfinished answer's reasoning and of its text, which nothing that follows can change."""
    format = request.chat_format
    return format.parse(output.text, request.functions, "growing")[:2] if format else ("", output.text)


def reasoning_tokens(request: GenerationRequest, output: Detokenizer, vocabulary: BaseTokenizer) -> int:
    """Return how many of an answer's tokens it took to write all of its reasoning."""
    format = request.chat_format
    if not format:
        return 0
    pieces = list(map(format.speller(vocabulary), output.token_ids))

    def reasoning_in(count: int) -> int:
        return len(format.parse(b"".join(pieces[:count]).decode(errors="replace"), {}, "growing").reasoning)

    return bisect.bisect_left(range(len(pieces)), len(finish_of(request, output).reasoning), key=reasoning_in)


class LogitsProcessor:
    """Applies a request's logit bias, penalties and grammar, and the model's suppressed tokens, token by token."""

    def __init__(self, request: GenerationRequest, grammars: Grammars) -> None:
        if max([*request.prompt_ids, *request.logit_bias]) >= grammars.size:
            raise InputError(f"A token id is outside the model's {grammars.size:,}; use its own tokenizer.")
        self._request = request
        self._seen = set[int]()
        suppressed = grammars.vocabulary.generation_defaults.suppress_tokens
        self._suppressed = [token for token in suppressed if token < grammars.size]
        grammar = grammars.compile(request.grammar) if request.grammar else None
        format = request.chat_format
        self._constraint: Constraint | ThinkingConstraint | None = grammar
        if format and (format.reasoning_budget is not None or (grammar and format.thoughts)):
            self._constraint = ThinkingConstraint(format, grammar, grammars.vocabulary, grammars.size)
        self._repetition = _Repetition(request, grammars.size) if request.repetition_penalty != 1 else None
        self._bias: Floats | None = None
        if request.logit_bias or request.presence_penalty or request.frequency_penalty:
            self._bias = _dense({} if self._repetition else request.logit_bias, grammars.size)

    def process(self, logits: Floats) -> Floats:
        if self._repetition:
            logits = self._repetition.process(logits)
        if self._bias is not None:
            logits = logits + self._bias
        if self._suppressed:
            logits = logits.copy()
            logits[self._suppressed] = -np.inf
        return np.where(self._constraint.allowed(), logits, -np.inf) if self._constraint else logits

    def advance(self, token: int) -> None:
        if self._repetition:
            self._repetition.seen[token] = True
        if self._bias is not None:
            presence = 0 if token in self._seen else self._request.presence_penalty
            self._bias[token] -= self._request.frequency_penalty + presence
            self._seen.add(token)
        if self._constraint:
            self._constraint.advance(token)


class _Repetition:
    """The penalty of CTRL (Keskar et al., 2019), as in transformers: it counts the prompt, and follows the bias."""

    def __init__(self, request: GenerationRequest, size: int) -> None:
        self._penalty = np.float32(request.repetition_penalty)
        self._bias = _dense(request.logit_bias, size)
        self.seen = np.zeros(size, np.bool_)
        self.seen[request.prompt_ids] = True

    def process(self, logits: Floats) -> Floats:
        logits = logits + self._bias
        repeated = logits[self.seen]
        logits[self.seen] = np.where(repeated < 0, repeated * self._penalty, repeated / self._penalty)
        return logits


def _dense(bias: Bias, size: int) -> Floats:
    values = np.zeros(size, np.float32)
    values[list(bias)] = list(bias.values())
    return values
