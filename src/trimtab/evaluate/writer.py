"""Lets a model write more text of the user's kind: a record is cut at a random place, and the rest is sampled.

Draft n follows from n alone, so a larger budget finds the drafts of a smaller one in the cache.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from trimtab.data.prefixes import Prefixes
from trimtab.data.records import Record
from trimtab.data.rows import MOST_TOKENS_PER_SCORED, Row, RowMaker
from trimtab.evaluate.cache import cached_answers
from trimtab.evaluate.predictor import Generator, Prompt
from trimtab.text.spans import common_prefix_length
from trimtab.text.template import Message

SAMPLED_TOKENS = 256  # the most that follow a cut
NEW_QUESTIONS = 1 / 3  # of the chats, that are cut in the user's last turn and not in an answer
NEW_ANSWERS = 1 / 2  # of the other chats, that keep nothing of the answer, and so get one in the model's own style
STAND_INS = 3 / 4  # of a chat's drafts after its first, that stand in for missing records
QUESTION_SLACK = 32  # tokens that may be sampled for a new question, besides as many as the record's own has
FEWEST_DRAFTS = 16  # in a wave
# General text starts from one of these alone.
OPENINGS = (
    *("The", "A", "In", "It", "I", "We", "When", "If", "This", "How", "Why", "After", "Once", "Dear", "Chapter"),
    *("#", "def", "import", "//", "Le", "El", "Die", "Il", "我", "Это"),
)


class Draft(NamedTuple):
    """The tokens that are kept of a row, and the seed from which the rest is sampled."""

    head: Row
    seed: int
    most_tokens: int = SAMPLED_TOKENS
    question_start: int | None = None  # in the head, if that ends inside the user's turn
    example: str | None = None  # the key of a record whose answer shows the style to answer that question in
    shown: tuple[int, ...] = ()  # what the model reads, if that is more than the head

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return self.shown or self.head.ids


@dataclass(frozen=True)
class Writer:
    generator: Generator
    maker: RowMaker
    first_draft: int = 0

    def write_like(self, records: Sequence[Record], rows: Sequence[Row], tokens: int) -> list[Row]:
        """Return rows with about `tokens` new tokens, that are made from each of the records' `rows` in turn.

        Once all have had a turn, more answers to the same questions would add little. So most later drafts get a new
        question, and an answer in the style of the records' own.
        """
        by_key = {record.key: record for record in records}
        examples = [row.record for row in rows if _is_example(by_key[row.record])]

        def draft(number: int) -> Draft:
            row = rows[number % len(rows)]
            record = by_key[row.record]
            chance = random.Random(number)
            is_repeat = number - self.first_draft >= len(rows)
            if is_repeat and _takes_new_question(record) and chance.random() < STAND_INS:
                return self._stand_in(record, row, examples, chance)
            return self._cut(record, row, chance)

        def write(numbers: range) -> list[Row]:
            return self._continued(self._with_new_questions(list(map(draft, numbers)), by_key))

        return self._in_waves(write, rows, tokens)

    def write_general(self, tokens: int) -> list[Row]:
        def draft(number: int) -> Draft:
            ids = self.maker.tokenizer.encode_document(OPENINGS[number % len(OPENINGS)])
            return Draft(Row(tuple(ids), (False,) * len(ids)), number)

        return self._in_waves(lambda numbers: self._continued(list(map(draft, numbers))), (), tokens)

    @property
    def _context(self) -> int:
        return min(self.maker.context, self.generator.context)

    def _in_waves(self, write: Callable[[range], list[Row]], after: Sequence[Row], tokens: int) -> list[Row]:
        prefixes = Prefixes(row.ids for row in after)
        rows = []
        spent = 0
        drafts = 0
        while spent < tokens:
            each = spent / drafts if spent else SAMPLED_TOKENS
            wave = max(FEWEST_DRAFTS, math.ceil((tokens - spent) / each))
            written = write(range(self.first_draft + drafts, self.first_draft + drafts + wave))
            drafts += wave
            if not written:
                break
            for row in written:
                if spent >= tokens:
                    break
                new = len(row.ids) - prefixes.add(row.ids)
                spent += self._cost(row, new)
                if new:
                    rows.append(row)
        return rows

    def _cost(self, row: Row, new: int) -> int:
        """Training reads a row whole. Else one that adds little is charged for its length, so that time is bounded."""
        if self.maker.for_training:
            return len(row.ids)
        return max(new, math.ceil(len(row.ids) / MOST_TOKENS_PER_SCORED))

    def _cut(self, record: Record, row: Row, chance: random.Random) -> Draft:
        seed = chance.getrandbits(32)
        share = _kept_share(chance)
        if _takes_new_question(record) and chance.random() < NEW_QUESTIONS:
            return self._cut_in_question(record, row, share, seed)
        if _ends_in_question(record) and chance.random() < NEW_ANSWERS:
            return Draft(replace(row, ids=self.maker.prompt_ids(record, record.prompt)), seed)
        scored = [place for place, is_scored in enumerate(row.scored) if is_scored]
        return Draft(row.head(scored[int(share * len(scored))]), seed)

    def _stand_in(self, record: Record, row: Row, examples: Sequence[str], chance: random.Random) -> Draft:
        draft = self._cut_in_question(record, row, _kept_share(chance), chance.getrandbits(32))
        others = [key for key in examples if key != record.key]
        return draft._replace(example=chance.choice(others)) if others else draft

    def _cut_in_question(self, record: Record, row: Row, share: float, seed: int) -> Draft:
        ids, question = self._question(record)
        kept = question.start + math.ceil(share * len(question))
        most_tokens = min(len(question) + QUESTION_SLACK, SAMPLED_TOKENS)
        return Draft(replace(row, ids=ids[:kept]), seed, most_tokens, question.start)

    def _question(self, record: Record) -> tuple[tuple[int, ...], range]:
        """Return the ids of a chat's prompt, and where its last turn's text stands among them."""
        ids = self.maker.prompt_ids(record, record.prompt)
        other = self._asking(record, "…")
        closing = common_prefix_length(ids[::-1], other[::-1])
        return ids, range(common_prefix_length(ids, other), len(ids) - closing)

    def _asking(self, record: Record, question: str, example: Sequence[Message] = ()) -> tuple[int, ...]:
        *earlier, last = record.prompt
        return self.maker.prompt_ids(record, [*earlier, *example, last | {"content": question}])

    def _with_new_questions(self, drafts: list[Draft], by_key: dict[str, Record]) -> list[Draft]:
        """Finish the questions that were cut. Their drafts then end where an answer starts."""
        asking = [draft for draft in drafts if draft.question_start is not None]
        finished = {}
        for draft, (rest, _) in self._sampled(asking).items():
            record = by_key[draft.head.record]
            question = self._finished_question(record, draft.head.ids[draft.question_start :], rest)
            finished[draft] = Draft(replace(draft.head, ids=self._asking(record, question)), draft.seed)
            if draft.example:
                shown = self._asking(record, question, _last_exchange(by_key[draft.example]))
                if len(shown) + SAMPLED_TOKENS <= self._context:
                    finished[draft] = finished[draft]._replace(shown=shown)
        return [finished.get(draft, draft) for draft in drafts]

    def _finished_question(self, record: Record, kept: Sequence[int], sampled: Sequence[int]) -> str:
        """A model tends to go on and answer inside the user's turn. So that gets no more lines than the record's."""
        tokenizer = self.maker.tokenizer
        rest = takewhile(lambda token: not tokenizer.has_control_tokens(tokenizer.decode([token])), sampled)
        lines = tokenizer.decode([*kept, *rest]).split("\n")
        most_lines = record.prompt[-1]["content"].count("\n") + 1
        return "\n".join(lines[:most_lines])

    def _continued(self, drafts: Sequence[Draft]) -> list[Row]:
        """Return rows in which only what is sampled is scored, and the choice to stop."""
        end = sorted(self.maker.tokenizer.stop_ids)[:1]
        rows = []
        for draft, (rest, stopped) in self._sampled(drafts).items():
            head = draft.head
            new = (*rest, *end) if stopped else tuple(rest)
            rows.append(replace(head, ids=head.ids + new, scored=(False,) * len(head.ids) + (True,) * len(new)))
        return rows

    def _sampled(self, drafts: Sequence[Draft]) -> dict[Draft, tuple[list[int], bool]]:
        """Return the tokens that follow each draft that leaves room for any, and whether they came to an end."""
        prompts = {
            draft: Prompt(draft.prompt_ids, min(draft.most_tokens, self._context - len(draft.prompt_ids)), draft.seed)
            for draft in drafts
            if 0 < len(draft.prompt_ids) < self._context
        }
        completions = cached_answers(self.generator, list(prompts.values()), "the original", "Writing text")
        return {draft: (found.ids, found.stopped) for draft, found in zip(prompts, completions, strict=True)}


def _kept_share(chance: random.Random) -> float:
    return chance.random() ** 2  # an early cut leaves more that is new


def _ends_in_question(record: Record) -> bool:
    return bool(record.prompt) and record.prompt[-1]["role"] == "user"


def _takes_new_question(record: Record) -> bool:
    return _ends_in_question(record) and not record.images


def _is_example(record: Record) -> bool:
    """Say whether its last question and answer can stand in another chat. A call would need its result."""
    return _takes_new_question(record) and record.answer is not None and not record.answer.get("tool_calls")


def _last_exchange(record: Record) -> list[Message]:
    assert record.answer
    return [record.prompt[-1], record.answer]
