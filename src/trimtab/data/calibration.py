"""Takes each split's rows, within a budget of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from trimtab.data.prefixes import FEWEST_SHARED, Prefixes
from trimtab.data.records import Record
from trimtab.data.row_file import RowFile
from trimtab.data.rows import Row, RowMaker, count_tokens, digest, first_rows, total_length
from trimtab.data.splits import FEWEST_GATE_GROUPS, VALIDATION_SHARE, Splits
from trimtab.errors import InputError
from trimtab.system.private import SeenRecords
from trimtab.system.terminal import note
from trimtab.text.images import is_image_token
from trimtab.text.spans import common_prefix_length
from trimtab.values import FEWEST_TOKENS

FRAGMENT_SHARE = 1 / 8
FRAGMENT_TOKENS = 17
FRAGMENT_SCORED = 5  # its last tokens
FEWEST_RECORDS = 20  # below which a calibration gets a warning
ENOUGH_SHARE = 0.95  # of the budget. Ample data can miss a little of it, if a prefix is paid for that no row has
PREFIX_SAMPLE = 64  # records
COMMON_SHARE = 1 / 8  # of them, that have a prefix which is common
# The scored tokens that validate a run of training.
CHECKED_SHARE = 1 / 32
FEWEST_CHECKED = 1024
MOST_CHECKED = 16_384


class TrainingRows(NamedTuple):
    train: Sequence[Row]  # on disk
    validation: list[Row]

    def each(self) -> Iterator[Row]:
        return chain(self.train, self.validation)


@dataclass(frozen=True)
class Calibration:
    train: list[Row]
    validation: list[Row]

    @property
    def rows(self) -> list[Row]:
        return self.train + self.validation

    @cached_property
    def tokens(self) -> int:
        return count_tokens(self.validation + self.train)

    @property
    def digest(self) -> str:
        return digest(self.train) + digest(self.validation)

    @property
    def records(self) -> set[str]:
        return {row.record for row in self.rows if row.record}

    @property
    def keys(self) -> set[str]:
        return keys_of(self.rows)


def keys_of(rows: Iterable[Row]) -> set[str]:
    """Return the keys by which a gate knows the rows' records again: their own, and their groups'."""
    return {key for row in rows for key in (row.record, row.group) if key}


def calibration_rows(splits: Splits, maker: RowMaker, tokens: int) -> Calibration:
    """Return the train and validation rows, which share the budget of `tokens` and pay for a common prefix once."""
    common = _common_prefixes(splits.train, maker)
    prefix = count_tokens(common)
    budget = max(tokens, prefix + tokens // 2)  # however long the prefixes, half of the tokens are others
    validation = maker.take(splits.validation, int((budget - prefix) * VALIDATION_SHARE), after=common)
    validation = _with_an_answer(validation, splits.validation, maker)
    train = maker.take(splits.train, budget - count_tokens(common + validation), after=common + validation)
    train = _with_an_answer(train, splits.train, maker)
    calibration = Calibration(train, validation)
    if not validation or not train or calibration.tokens < FEWEST_TOKENS:
        raise InputError(
            f"Too little text: {calibration.tokens} tokens are left to calibrate on; give --data at least "
            "5 records, or 8 KB of text, that fit a sequence and are unlike each other and those that are held out."
        )
    _note_use(calibration, len(splits.train) + len(splits.validation), tokens)
    return calibration


def _common_prefixes(records: Sequence[Record], maker: RowMaker) -> list[Row]:
    """Return the prefixes that a good share of the records have, such as each of a few system prompts."""
    openings = sorted(map(maker.opening_ids, records[:PREFIX_SAMPLE]))
    sharers = max(2, int(len(openings) * COMMON_SHARE))
    pairs = zip(openings, openings[sharers - 1 :], strict=False)
    prefixes = {ids[: common_prefix_length(ids, other)] for ids, other in pairs}
    return [Row(ids, (False,) * len(ids)) for ids in sorted(prefixes) if len(ids) >= FEWEST_SHARED]


def _with_an_answer(rows: list[Row], records: Sequence[Record], maker: RowMaker) -> list[Row]:
    """Return the rows, or if their budget ended inside the first prompt, the whole first row."""
    return rows if any(any(row.scored) for row in rows) else maker.take(records, 1, scored_only=True, quietly=True)


def _note_use(calibration: Calibration, available: int, wanted: int) -> None:
    used = len(calibration.records)
    message = f"Calibrating on {calibration.tokens:,} tokens of {used:,} records, out of {available:,}."
    if calibration.tokens < ENOUGH_SHARE * wanted:
        message += f" The data has fewer than the {wanted:,} tokens wanted; more text would lose less."
    elif used < min(FEWEST_RECORDS, available):
        message += " So few records may not stand for the rest; raise --tokens."
    note(message)


def training_rows(
    splits: Splits, maker: RowMaker, tokens: int, seen_keys: Iterable[str], remainder: Iterable[Record] = ()
) -> TrainingRows:
    """Return up to `tokens` of train rows, and validation rows that are few enough to be measured often.

    A model loses far less on records that it was calibrated on, which teach it little and hide any gain. So those that
    it has `seen` come last in training, and validate only if there are no others. The `remainder` is read only if the
    split's own records leave room.
    """
    seen = SeenRecords(seen_keys)
    records = sorted(splits.train, key=lambda record: record.is_in(seen))
    unseen = [record for record in splits.validation if not record.is_in(seen)]
    taken = maker.take(records, tokens)
    further = _within(maker.each_row(remainder), tokens - total_length(taken))
    train = RowFile(row for row in chain(taken, further) if any(row.scored))
    share = int(sum(sum(row.scored) for row in taken) * CHECKED_SHARE)
    budget = min(max(share, FEWEST_CHECKED), MOST_CHECKED)
    validation = maker.take(unseen or splits.validation, budget, scored_only=True)
    if not (train and validation):
        raise InputError("Too little text to train on; give --data at least 5 different records, or raise --tokens.")
    return TrainingRows(train, validation)


def _within(rows: Iterator[Row], tokens: int) -> Iterator[Row]:
    while tokens > 0 and (row := next(rows, None)):
        yield row.head(tokens)
        tokens -= len(row.ids)


def with_fragments(calibration: Calibration, maker: RowMaker) -> Calibration:
    """Cut the last train rows into fragments, unless the model has a BOS token of its own.

    A model makes its attention sink from whatever token comes first. Rounded on a few long rows, or on chats that all
    open alike, it can forget how to make one from other tokens, and then a text that opens with one gives nonsense.
    The sink's own prediction is so unsteady that it would draw bits from all else, so no row scores it.
    """
    if maker.tokenizer.opening:
        return calibration
    whole = first_rows(calibration.train, int((1 - FRAGMENT_SHARE) * count_tokens(calibration.train)))
    scored = (False,) * (FRAGMENT_TOKENS - FRAGMENT_SCORED) + (True,) * FRAGMENT_SCORED
    prefixes = Prefixes(row.ids for row in whole + calibration.validation)
    fragments = []
    for row in calibration.train[len(whole) :]:
        for start in range(prefixes.add(row.ids), len(row.ids), FRAGMENT_TOKENS):
            ids = row.ids[start : start + FRAGMENT_TOKENS]
            if not any(map(is_image_token, ids)):
                fragments.append(replace(row, ids=ids, scored=scored[: len(ids)]))
    train = list(map(past_the_sink, whole)) + fragments
    return Calibration(train, list(map(past_the_sink, calibration.validation)))


def lightly_scored(row: Row) -> Row:
    """Return the row with only those tokens scored that its fragments would score."""
    unscored = FRAGMENT_TOKENS - FRAGMENT_SCORED
    scored = (is_scored and place % FRAGMENT_TOKENS >= unscored for place, is_scored in enumerate(row.scored))
    return replace(row, scored=tuple(scored))


def past_the_sink(row: Row) -> Row:
    """Return the row without the prediction that its first token makes."""
    return replace(row, scored=tuple(is_scored and place > 1 for place, is_scored in enumerate(row.scored)))


def heldout_rows(unseen: Sequence[Record], maker: RowMaker, tokens: int) -> list[Row]:
    """Return rows with about `tokens` scored tokens, or with more if a verdict needs more groups."""
    rows = maker.take(unseen, tokens, scored_only=True)
    used = {row.group for row in rows}
    for record in unseen:
        if len(used) >= FEWEST_GATE_GROUPS:
            break
        if record.group not in used:
            rows += maker.take([record], 1, scored_only=True, quietly=True)
            used = {row.group for row in rows}
    if len({row.record for row in rows}) < 2:
        raise InputError(
            "Too little text: the gate needs 2 records that fit a sequence and that calibration never saw; "
            "add records or text to the data, or raise any --sequence-length."
        )
    return rows
