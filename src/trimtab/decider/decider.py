"""A model with a pointer head, whatever runs it."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from pydantic import ValidationError

from trimtab.decider.head import Head, States
from trimtab.decider.layout import DecisionRow, Layout
from trimtab.decider.parity import RowOutcome
from trimtab.decider.schema import DecisionRequest, DecisionResponse, Probabilities, Usage, as_text
from trimtab.errors import InputError, TooLong, reason
from trimtab.system.progress import progress

MOST_STATE_TOKENS = 65_536
MOST_TOKENS = 2**24


class Backbone(Protocol):
    context: int
    hidden: int
    vocabulary: int

    def states(self, rows: Sequence[Sequence[int]], shared: int = 0) -> Iterable[States]:
        """Yield each row's [tokens, hidden] after the final norm. The `shared` first tokens' may be left out."""


class Decider:
    def __init__(self, name: str, backbone: Backbone, head: Head, encode: Callable[[str], list[int]]) -> None:
        settings = head.settings
        self.backbone = backbone
        self.head = head
        self.layout = Layout(encode, settings.delimiter_token_ids, settings.delimiter_tokens)
        ids = self.layout.ids.values
        if head.hidden != backbone.hidden or len(
            {row_ids for row_ids in ids if 0 <= row_ids < backbone.vocabulary}
        ) < len(ids):
            raise InputError(f"The head of {name} was made for another model; restore the model's own.")
        if settings.pad_token_id >= backbone.vocabulary:
            raise InputError(f"The head of {name} pads with a token that the model lacks; correct its pad_token_id.")

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Return the response to a request, both as JSON in Kev's schema."""
        try:
            return self.respond(DecisionRequest.model_validate(request)).model_dump()
        except ValidationError as error:
            raise InputError(f"The request is not valid ({reason(error)}); correct it.") from None

    def respond(self, request: DecisionRequest) -> DecisionResponse:
        started = time.perf_counter()
        answers = {}
        rows = self.rows(request)
        shared = self.layout.state_length(rows[0])
        states = self.backbone.states([row.ids for row in rows], shared)
        for (name, question), row, own in zip(request.questions.items(), rows, states, strict=True):
            answers[name] = question.answer(self._sound(self.head.outcome(row, own)))
        read = shared + sum(len(row.ids) - shared for row in rows)
        usage = Usage(input_tokens=read, output_tokens=len(self.layout.encode(json.dumps(answers))))
        latency = round(1000 * (time.perf_counter() - started), 1)
        return DecisionResponse(model=request.model, answers=answers, usage=usage, latency_ms=latency)

    def outcomes(self, rows: Sequence[DecisionRow], label: str) -> list[RowOutcome]:
        states = self.backbone.states([row.ids for row in self.checked(rows)])
        return [self.head.outcome(row, own) for row, own in zip(progress(rows, label), states, strict=True)]

    def probabilities(self, rows: Sequence[DecisionRow], label: str) -> list[Probabilities]:
        return list(map(self._sound, self.outcomes(rows, label)))

    def rows(self, request: DecisionRequest) -> Sequence[DecisionRow]:
        """Return a request's rows, or refuse it. The state is measured first, as each row holds a copy of it."""
        state = 1 + len(self.layout.text(as_text(request.state)))
        name = "The state" if request.id is None else f"The state of request {str(request.id)[:80]}"
        self._check_length(name, state, min(MOST_STATE_TOKENS, self.backbone.context))
        self._check_length(f"{name}, once for each question,", state * len(request.questions), MOST_TOKENS)
        return self.checked(self.layout.rows(request))

    def checked(self, rows: Sequence[DecisionRow]) -> Sequence[DecisionRow]:
        for row in rows:
            name = f"The question {row.key.removeprefix('None/')[:80]!r}"
            self._check_length(f"{name}, with its state,", len(row.ids), self.backbone.context)
            if max(row.ids) >= self.backbone.vocabulary:
                raise InputError(f"{name} has a token that the model has no embedding for; remove it from the text.")
        return rows

    @staticmethod
    def _check_length(what: str, tokens: int, most: int) -> None:
        if tokens > most:
            raise TooLong(f"{what} has {tokens:,} tokens, and this decider takes {most:,}; shorten it.")

    @staticmethod
    def _sound(outcome: RowOutcome) -> Probabilities:
        if outcome.is_broken:
            raise InputError("The model gives non-finite or all-zero states; check it with `trimtab gate`.")
        return np.array(outcome.probabilities)
