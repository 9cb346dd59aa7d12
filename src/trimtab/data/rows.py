"""Encodes records as rows of token ids, within a budget of tokens."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

from trimtab.data.passages import passages
from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.text.chat import BaseTokenizer
from trimtab.text.template import Message

LONGEST_ROW = 2048
MOST_TOKENS_PER_SCORED = 16


@dataclass(frozen=True)
class Row:
    ids: tuple[int, ...]
    scored: tuple[bool, ...]  # whether each token counts. The first has no prediction, so only SAEs count it
    domain: str = ""
    record: str = ""  # the key of the record that it came from
    group: str = ""  # that record's

    def size(self, scored_only: bool) -> int:
        """Return the tokens that the row takes of a budget. A long prompt is not free, so that memory is bounded."""
        return max(sum(self.scored), len(self.ids) // MOST_TOKENS_PER_SCORED) if scored_only else len(self.ids)

    def head(self, length: int) -> "Row":
        return replace(self, ids=self.ids[:length], scored=self.scored[:length])

    @property
    def predicting(self) -> tuple[bool, ...]:
        """A mask of the positions whose next token is scored."""
        return (*self.scored[1:], False)


@dataclass(frozen=True)
class RowMaker:
    tokenizer: BaseTokenizer
    context: int  # the most tokens that the model takes
    vocabulary: int  # the rows of its embedding, which a tokenizer may exceed with tokens for images
    complete: Callable[[Iterable[Record]], Iterable[Record]] = iter  # gives records their `own_answer` when needed

    def take(self, records: Iterable[Record], budget: int, *, scored_only: bool = False) -> list[Row]:
        """Return rows of at most `budget` tokens in all, shared evenly among domains while each lasts.

        With `scored_only`, only scored tokens count, and the last row is left whole.
        """
        by_domain = defaultdict(list)
        for record in records:
            by_domain[record.domain].append(record)
        supply = {domain: self._rows(members) for domain, members in by_domain.items()}
        spent = dict.fromkeys(supply, 0)
        rows = []
        while supply and (room := budget - sum(spent.values())) > 0:
            domain = min(supply, key=spent.__getitem__)
            if (row := next(supply[domain], None)) is None:
                del supply[domain]
                continue
            rows.append(row if scored_only else row.head(room))
            spent[domain] += row.size(scored_only)
        return rows

    def windows(self, record: Record, ids: list[int], scored: list[bool]) -> Iterator[Row]:
        self._check_ids(record, ids)
        for window_ids, window_scored in windows(ids, scored, min(self.context, LONGEST_ROW)):
            yield Row(window_ids, window_scored, record.domain, record.key, record.group or record.key)

    def _check_ids(self, record: Record, ids: list[int]) -> None:
        if (highest := max(ids, default=0)) >= self.vocabulary:
            raise InputError(
                f"{record.origin}: the model has no embedding for the token {self.tokenizer.decode([highest])!r}; "
                "remove it from the text, or restore the model's own tokenizer."
            )

    def prompt_ids(self, record: Record, turns: Sequence[Message]) -> tuple[int, ...]:
        """Return the ids that ask for an answer to some of a record's turns. With no template, they are paragraphs."""
        with _naming(record):
            ids = BaseTokenizer.encode_prompt(self.tokenizer, turns, record.tools)
        self._check_ids(record, ids)
        return tuple(ids)

    def _rows(self, records: Iterable[Record]) -> Iterator[Row]:
        """Yield a row from each record in turn, so that one long record cannot take the whole budget."""
        turn: Iterable[Iterator[Row]] = map(self._record_rows, self.complete(records))
        while turn:
            unfinished = []
            for rows in turn:
                if (row := next(rows, None)) is not None:
                    unfinished.append(rows)
                    yield row
            turn = unfinished

    def _record_rows(self, record: Record) -> Iterator[Row]:
        for ids, scored in self._encode(record):
            yield from self.windows(record, ids, scored)

    def _encode(self, record: Record) -> Iterator[tuple[list[int], list[bool]]]:
        if isinstance(record.content, str):
            for ids in map(self.tokenizer.encode, passages(record.content)):
                yield ids, [True] * len(ids)
            return
        turns = record.content
        if record.own_answer is not None:
            turns = [*record.prompt, Message(role="assistant", content=record.own_answer)]
        with _naming(record):
            encoded = self.tokenizer.encode_chat(turns, record.tools)
        yield encoded


@contextmanager
def _naming(record: Record) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{record.origin}: {error}") from None


def windows(ids: Sequence[int], scored: list[bool], length: int) -> Iterator[tuple[tuple[int, ...], tuple[bool, ...]]]:
    """Yield windows that score each scored token once. Each keeps the first token, and half a window of context."""
    done = 1
    while any(scored[done:]):
        first = scored.index(True, done)
        start = max(0, min(len(ids) - length, first - length // 2))
        done = start + length
        yield (ids[0], *ids[start + 1 : done]), (False,) * (first - start) + tuple(scored[first:done])


def count_tokens(rows: Iterable[Row]) -> int:
    return sum(len(row.ids) for row in rows)


def digest(rows: Iterable[Row]) -> str:
    hashed = hashlib.sha256()
    for row in rows:
        hashed.update(repr(row).encode())
    return hashed.hexdigest()


def first_rows(rows: Sequence[Row], tokens: int, *, scored_only: bool = False) -> list[Row]:
    """Return the fewest leading rows that hold `tokens` tokens, or all of them."""
    before = accumulate((row.size(scored_only) for row in rows), initial=0)
    return [row for row, count in zip(rows, before, strict=False) if count < tokens]
