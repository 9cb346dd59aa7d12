"""Takes the rows to calibrate on, within a budget of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from trimtab.data.prefixes import FEWEST_SHARED
from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker, count_tokens, digest
from trimtab.data.splits import VALIDATION_SHARE, Splits
from trimtab.errors import InputError
from trimtab.system.terminal import note
from trimtab.text.spans import common_prefix_length
from trimtab.values import FEWEST_TOKENS

FEWEST_RECORDS = 20  # below which a calibration gets a warning
ENOUGH_SHARE = 0.95  # of the budget. Ample data can miss a little of it, if a prefix is paid for that no row has
PREFIX_SAMPLE = 64  # records
COMMON_SHARE = 1 / 8  # of them, that have a prefix which is common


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
