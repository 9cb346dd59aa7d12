"""A question as a row of tokens: STATE state QUESTION instructions (OPEN option CLOSE)... DECIDE."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Generic, TypeVar

from pydantic import BaseModel, NonNegativeInt

from trimtab.decider.schema import DecisionRequest, as_text
from trimtab.errors import InputError

T = TypeVar("T")
SPECIAL_SHAPE = re.compile(r"<\|(\w+)\|>", re.ASCII)


class Delimiters(BaseModel, Generic[T]):
    state: T
    question: T
    option_start: T
    option_end: T
    decide: T

    @property
    def values(self) -> list[T]:
        return [value for _, value in self]


KEV_PAD = "<|endoftext|>"
KEV_TOKENS = Delimiters[str](
    state="<|fim_prefix|>",
    question="<|fim_middle|>",
    option_start="<|box_start|>",
    option_end="<|box_end|>",
    decide="<|fim_suffix|>",
)


class DecisionRow(BaseModel):
    key: str  # "<request id>/<question id>"
    ids: list[NonNegativeInt]
    decide: NonNegativeInt  # the places that the head reads
    opts: list[NonNegativeInt]


class LayoutSample(BaseModel):
    """How a decider reads some requests. A gate gives its candidate token ids, and would not see another tokenizer."""

    delimiters: Delimiters[int]
    texts: dict[str, list[int]]


def within(rows: Sequence[DecisionRow], tokens: int) -> list[DecisionRow]:
    """Return the first rows that have at most `tokens` tokens in all, and at least one row."""
    return list(rows[: max(1, sum(total <= tokens for total in accumulate(len(row.ids) for row in rows)))])


@dataclass(frozen=True)
class Layout:
    encode: Callable[[str], list[int]]  # it adds no token of its own
    ids: Delimiters[int]
    spellings: Delimiters[str]

    def rows(self, request: DecisionRequest) -> list[DecisionRow]:
        state = [self.ids.state, *self.text(as_text(request.state))]
        rows = []
        for name, question in request.questions.items():
            ids = [*state, self.ids.question, *self.text(as_text(question.instructions))]
            opts = []
            for option in question.options:
                ids += [self.ids.option_start, *self.text(option), self.ids.option_end]
                opts.append(len(ids) - 1)
            rows.append(
                DecisionRow(key=f"{request.id}/{name}", ids=[*ids, self.ids.decide], decide=len(ids), opts=opts)
            )
        return rows

    def all_rows(self, requests: Iterable[DecisionRequest]) -> list[DecisionRow]:
        return [row for request in requests for row in self.rows(request)]

    def sample(self, requests: Iterable[DecisionRequest]) -> LayoutSample:
        texts = set[str]()
        for request in requests:
            texts.add(as_text(request.state))
            for question in request.questions.values():
                texts.update([as_text(question.instructions), *question.options])
        return LayoutSample(delimiters=self.ids, texts={text: self.text(text) for text in sorted(texts)})

    def check(self, sample: LayoutSample) -> None:
        if sample.delimiters != self.ids or any(self.text(text) != ids for text, ids in sample.texts.items()):
            raise InputError(
                "The two deciders turn these requests into different tokens; "
                "name one that was made from the other, with its tokenizer and its head."
            )

    def state_length(self, row: DecisionRow) -> int:
        return row.ids.index(self.ids.question)

    def text(self, text: str) -> list[int]:
        """Encode a user's text with no delimiter in it. Kev breaks the bars of `<|name|>`; any other is spelt out."""
        ids = self.encode(SPECIAL_SHAPE.sub("<\u00a6\\1\u00a6>", text))
        return [piece for token in ids for piece in self._spelt.get(token, [token])]

    @cached_property
    def _spelt(self) -> dict[int, list[int]]:
        return {
            number: [token for letter in spelling for token in self.encode(letter) if token not in self.ids.values]
            for number, spelling in zip(self.ids.values, self.spellings.values, strict=True)
        }
