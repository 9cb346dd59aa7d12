"""Encodes records as rows of token ids, within a budget of tokens."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from trimtab.data.images import Image
from trimtab.data.passages import passages
from trimtab.data.prefixes import Prefixes
from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.system.terminal import note
from trimtab.text.chat import BaseTokenizer
from trimtab.text.images import ImageTexts, keys_in
from trimtab.text.template import Message

LONGEST_WINDOW = 2048  # of plain text
TURN_TOKENS = 2048  # past its first prompt, that a record gets before every other has had its turn
MOST_TOKENS_PER_SCORED = 16
LONGEST_EXAMPLE = 8192  # tokens of a text record that is trained on whole. A longer one is taken for a document


@dataclass(frozen=True)
class Row:
    ids: tuple[int, ...]
    scored: tuple[bool, ...]  # whether each token counts. The first has no prediction, so only SAEs count it
    domain: str = ""
    record: str = ""  # the key of the record that it came from
    group: str = ""  # that record's
    weight: float = field(default=1, repr=False)  # of its tokens in a calibration. It is no part of a digest

    def head(self, length: int) -> "Row":
        return replace(self, ids=self.ids[:length], scored=self.scored[:length])

    @property
    def predicting(self) -> tuple[bool, ...]:
        """A mask of the positions whose next token is scored."""
        return (*self.scored[1:], False)


class Turn(NamedTuple):
    """What a record offers of a row at one turn."""

    row: Row
    taken: int  # the tokens of it that the record's last turn gave


class ImageEncoder(Protocol):
    def texts(self, images: Iterable[Image]) -> ImageTexts: ...

    def numbered(self, ids: Sequence[int], images: Iterable[Image]) -> list[int]:
        """Return the ids with the images' own in place of the token that stands for any."""


@dataclass(frozen=True)
class RowMaker:
    tokenizer: BaseTokenizer
    context: int  # the most tokens of a row
    vocabulary: int  # the rows of the embedding, which a tokenizer may exceed with tokens for images
    complete: Callable[[Iterable[Record]], Iterable[Record]] = iter  # gives records their `own_answer` when needed
    window: int = LONGEST_WINDOW
    for_training: bool = False  # answers are shown as they are when they come last, and texts end with the end token
    image_encoder: ImageEncoder | None = None

    def within(self, length: int | None) -> "RowMaker":
        return replace(self, context=min(self.context, length or self.context))

    def take(
        self,
        records: Iterable[Record],
        budget: int,
        *,
        scored_only: bool = False,
        after: Sequence[Row] = (),
        quietly: bool = False,
    ) -> list[Row]:
        """Return rows of at most `budget` tokens in all, shared evenly among domains while each lasts.

        A prefix that one shares with another, or with a row in `after`, is charged once, except in training, whose
        steps read it each time. With `scored_only`, only scored tokens count, and the last row is left whole.
        """
        by_domain = defaultdict(list)
        for record in records:
            by_domain[record.domain].append(record)
        overlong = Counter[str]()
        supply = {domain: self._turns(members, overlong) for domain, members in by_domain.items()}
        spent = dict.fromkeys(supply, 0)
        prefixes = Prefixes(row.ids for row in after)
        rows: list[Row] = []
        latest: dict[str, int] = {}  # the place of each record's last row
        while supply and sum(spent.values()) < budget:
            room = budget - sum(spent.values())
            domain = min(supply, key=spent.__getitem__)
            turn = next(supply[domain], None)
            if turn is None:
                del supply[domain]
                continue
            shared = turn.taken if self.for_training else prefixes.add(turn.row.ids)
            spent[domain] += _cost(turn.row, shared, turn.taken, scored_only)
            row = turn.row if scored_only else turn.row.head(shared + room)
            if turn.taken:
                rows[latest[row.record]] = row
            else:
                latest[row.record] = len(rows)
                rows.append(row)
        if not quietly:
            self._note_overlong(overlong)
        return rows

    def each_row(self, records: Iterable[Record]) -> Iterator[Row]:
        """Yield all the records' rows, with none kept in memory."""
        overlong = Counter[str]()
        for record in self.complete(records):
            yield from self._rows(record, overlong)
        self._note_overlong(overlong)

    def windows(self, record: Record, ids: list[int], scored: list[bool]) -> Iterator[Row]:
        self._check_ids(record, ids)
        for window_ids, window_scored in windows(ids, scored, min(self.context, self.window)):
            yield _row_of(record, window_ids, window_scored)

    def prompt_ids(self, record: Record, turns: Sequence[Message]) -> tuple[int, ...]:
        """Return the ids that ask for an answer to some of a record's turns. With no template, they are paragraphs."""
        with _naming(record):
            ids = BaseTokenizer.encode_prompt(self._tokenizer_for(record), turns, record.tools)
        ids = self._with_images(ids, record, turns)
        self._check_ids(record, ids)
        return tuple(ids)

    def opening_ids(self, record: Record) -> tuple[int, ...]:
        """Return the ids that may be the same in many records: a chat's prompt, or a chat that the user rendered."""
        if not isinstance(record.content, str):
            return self.prompt_ids(record, record.prompt)[: self.context] if record.prompt else ()
        is_chat = self.tokenizer.has_control_tokens(record.content)
        return tuple(self.tokenizer.encode_document(record.content)[: self.context]) if is_chat else ()

    def _turns(self, records: Iterable[Record], overlong: Counter[str]) -> Iterator[Turn]:
        """Yield from each record in turn, so that one long record cannot take the whole budget."""
        waiting: Iterable[Iterator[Turn]] = (self._record_turns(record, overlong) for record in self.complete(records))
        while waiting:
            unfinished = []
            for turns in waiting:
                turn = next(turns, None)
                if turn is not None:
                    unfinished.append(turns)
                    yield turn
            waiting = unfinished

    def _record_turns(self, record: Record, overlong: Counter[str]) -> Iterator[Turn]:
        """Yield each of a record's rows in ever longer heads."""
        for row in self._rows(record, overlong):
            taken = 0
            while taken < len(row.ids):
                head = row.head((taken or row.scored.index(True)) + TURN_TOKENS)
                yield Turn(head, taken)
                taken = len(head.ids)

    def _rows(self, record: Record, overlong: Counter[str]) -> Iterator[Row]:
        if isinstance(record.content, str):
            yield from self._text_rows(record, record.content, overlong)
            return
        turns = record.content
        if record.own_answer is not None:
            turns = [*record.prompt, Message(role="assistant", content=record.own_answer)]
        with _naming(record):
            tokenizer = self._tokenizer_for(record)
            if self.for_training:
                encoded = tokenizer.encode_each_answer(turns, record.tools)
            else:
                encoded = [tokenizer.encode_chat(turns, record.tools)]
        encoded = [(self._with_images(ids, record, turns), scored) for ids, scored in encoded]

        # A row loses its end, and never its start, so that no answer is scored without its question.
        rows = []
        for ids, scored in encoded:
            self._check_ids(record, ids)
            rows.append(_row_of(record, ids, [False, *scored[1:]]).head(self.context))
        rows = [row for row in rows if any(row.scored)]
        if any(any(scored[self.context :]) for _, scored in encoded):
            overlong["cut" if rows else "left out"] += 1
        yield from rows

    def _text_rows(self, record: Record, text: str, overlong: Counter[str]) -> Iterator[Row]:
        """Yield a text's passages. A rendered chat, or an example to train on, may hold a question, and stays whole."""
        is_chat = record.passage is None and self.tokenizer.has_control_tokens(text)
        ends = self.for_training and record.passage is None
        if is_chat or ends:
            ids = self.tokenizer.encode_document(text, ends)
            if is_chat or len(ids) <= min(self.context, LONGEST_EXAMPLE):
                self._check_ids(record, ids)
                overlong.update(["cut"] if len(ids) > self.context else [])
                if len(ids) > 1:
                    yield _row_of(record, ids, [False] + [True] * (len(ids) - 1)).head(self.context)
                return
        parts = list(passages(text))
        for number, part in enumerate(parts, 1):
            ids = self.tokenizer.encode_document(part, ends and number == len(parts))
            yield from self.windows(record, ids, [True] * len(ids))

    def _tokenizer_for(self, record: Record) -> BaseTokenizer:
        if record.images and self.image_encoder:
            return self.tokenizer.showing(self.image_encoder.texts(record.images.values()))
        return self.tokenizer

    def _with_images(self, ids: list[int], record: Record, turns: Sequence[Message]) -> list[int]:
        if record.images and self.image_encoder:
            return self.image_encoder.numbered(ids, (record.images[key] for key in keys_in(turns, record.images)))
        return ids

    def _note_overlong(self, overlong: Counter[str]) -> None:
        if overlong:
            note(
                f"Sequences hold {self.context:,} tokens, so {overlong['cut']:,} records lose their end, and "
                f"{overlong['left out']:,} whose prompts fill them are left out."
            )

    def _check_ids(self, record: Record, ids: list[int]) -> None:
        highest = max(ids, default=0)
        if highest >= self.vocabulary:
            raise InputError(
                f"{record.origin}: the model has no embedding for the token {self.tokenizer.decode([highest])!r}; "
                "remove it from the text, or restore the model's own tokenizer."
            )


def _row_of(record: Record, ids: Sequence[int], scored: Sequence[bool]) -> Row:
    return Row(tuple(ids), tuple(scored), record.domain, record.key, record.group or record.key)


def _cost(row: Row, shared: int, taken: int, scored_only: bool) -> int:
    """Return what a row takes of a budget. Among scored tokens, a long prompt is not free, so that time is bounded."""
    own = len(row.ids) - shared
    return max(sum(row.scored[taken:]), own // MOST_TOKENS_PER_SCORED) if scored_only else own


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
    """Return the rows' tokens, with a shared prefix counted once."""
    prefixes = Prefixes()
    return sum(len(row.ids) - prefixes.add(row.ids) for row in rows)


def total_length(rows: Iterable[Row]) -> int:
    return sum(len(row.ids) for row in rows)


def digest(rows: Iterable[Row]) -> str:
    hashed = hashlib.sha256()
    for row in rows:
        hashed.update(repr(row).encode())
    return hashed.hexdigest()


def first_rows(rows: Iterable[Row], tokens: int, *, scored_only: bool = False) -> list[Row]:
    """Return the fewest leading rows that hold `tokens` tokens, or all of them."""
    prefixes = Prefixes()
    taken = []
    for row in rows:
        if tokens <= 0:
            break
        tokens -= _cost(row, prefixes.add(row.ids), 0, scored_only)
        taken.append(row)
    return taken
