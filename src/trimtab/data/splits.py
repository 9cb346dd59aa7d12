"""Deals records into three parts: to fit on, to choose settings on, and for the gate alone.

The deal depends on the records' content, not on their order, the budget or a seed.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from trimtab.data.files import Dataset
from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker, count_tokens, digest
from trimtab.errors import InputError
from trimtab.terminal import note

PATTERN = ("train", "test", "validation", "train", "test", "train", "train", "train", "train", "train")
VALIDATION_SHARE = 1 / 8
FEWEST_TOKENS = 128
FEWEST_GATE_RECORDS = 2  # a confidence interval needs two


class Splits(NamedTuple):
    train: list[Record]
    validation: list[Record]
    test: list[Record]


@dataclass(frozen=True)
class Calibration:
    train: list[Row]
    validation: list[Row]

    @property
    def rows(self) -> list[Row]:
        return self.train + self.validation

    @property
    def tokens(self) -> int:
        return count_tokens(self.rows)

    @property
    def digest(self) -> str:
        return digest(self.train) + digest(self.validation)

    @property
    def records(self) -> list[str]:
        return sorted({row.record for row in self.rows})


def distinct(datasets: Sequence[Dataset]) -> list[Record]:
    """One of each record, by domain and then in the order of their hashes."""
    by_key = {record.key: record for dataset in reversed(datasets) for record in dataset.records}
    return sorted(by_key.values(), key=lambda record: (record.domain, record.key))


def split_records(data: Sequence[Dataset], holdout: Sequence[Dataset] = ()) -> Splits:
    """Split the records 7:1:2. A holdout is the test split, and its records are kept out of the other two."""
    splits = Splits([], [], distinct(holdout))
    held_out = {record.key for record in splits.test}
    for number, record in enumerate(distinct(data)):
        name = PATTERN[number % len(PATTERN)]
        if record.key not in held_out:
            getattr(splits, "train" if holdout and name == "test" else name).append(record)
    return splits


def calibration_rows(splits: Splits, maker: RowMaker, tokens: int) -> Calibration:
    """The rows to fit on and to choose on, which share the budget of `tokens`."""
    validation = maker.take(splits.validation, int(tokens * VALIDATION_SHARE))
    if validation and not any(any(row.scored) for row in validation):  # the budget ended inside the first prompt
        validation = maker.take(splits.validation, 1, scored_only=True)
    calibration = Calibration(maker.take(splits.train, tokens - count_tokens(validation)), validation)
    if validation and not calibration.train and splits.train:
        raise InputError(f"--tokens {tokens} is used up by one record; raise it.")
    if not validation or not calibration.train or calibration.tokens < FEWEST_TOKENS:
        raise InputError(
            f"Too little text: {calibration.tokens} tokens are left to calibrate on; give --data at least "
            "5 different records, or 8 KB of text, that are not in --holdout."
        )
    if calibration.tokens < tokens:
        note(f"The data has {calibration.tokens:,} of the {tokens:,} tokens wanted; more text would lose less.")
    return calibration


def heldout_rows(records: Sequence[Record], seen: Set[str], maker: RowMaker, tokens: int) -> list[Row]:
    """Rows with about `tokens` scored tokens, from the records whose keys are not in `seen`."""
    unseen = [record for record in records if record.key not in seen]
    rows = maker.take(unseen, tokens, scored_only=True)
    if len(used := {row.record for row in rows}) < FEWEST_GATE_RECORDS:
        rows += maker.take([record for record in unseen if record.key not in used], 1, scored_only=True)
    if len({row.record for row in rows}) < FEWEST_GATE_RECORDS:
        raise InputError(
            f"Too little text: the gate needs {FEWEST_GATE_RECORDS} records that calibration never saw; "
            "add records or text to the data."
        )
    return rows


def prompt_rows(records: Sequence[Record], seen: Set[str], maker: RowMaker, count: int) -> list[Row]:
    """The first row of each of `count` records that are not in `seen`, and that leave half the context to answer in."""
    unseen = sorted((record for record in records if record.key not in seen), key=lambda record: record.key)
    firsts = (row for record in unseen for row in maker.take([record], 1, scored_only=True))
    rows = list(islice((row for row in firsts if row.scored.index(True) < maker.context // 2), count))
    if len(rows) < count:
        note(f"--generate {count}: only {len(rows)} held-out records are there to answer.")
    return rows
