"""Splits data into train, validation and test (held-out), and takes each split's rows.

A split depends on hashes of the content, never on its order. Stored models and caches rely on the rules here: if a
record moved to another split, their gates would score text that they were calibrated on.
"""

import hashlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple, TypeVar

from trimtab.data.files import Dataset
from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker, count_tokens, digest, first_rows
from trimtab.errors import InputError
from trimtab.terminal import note

PATTERN = ("train", "test", "validation", "train", "test", "train", "train", "train", "train", "train")
STREAM_PATTERN = ("validation", "test", *["train"] * 8)
SPELLINGS = {"training": "train", "testing": "test"} | dict.fromkeys(("valid", "val", "dev"), "validation")
VALIDATION_SHARE = 1 / 8
FRAGMENT_SHARE, FRAGMENT_TOKENS = 1 / 8, 17
FRAGMENT_SCORED = 5  # its last tokens. The sink's own prediction is so unsteady that it would draw bits from all else
FEWEST_TOKENS = 128
CHECKED_SHARE, FEWEST_CHECKED, MOST_CHECKED = 1 / 32, 1024, 16_384  # the scored tokens that validate a run of training
FEWEST_GATE_RECORDS = 2  # a confidence interval needs two

T = TypeVar("T")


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


def _groups(datasets: Sequence[Dataset]) -> list[list[Record]]:
    """Return the distinct records by domain and then by hash. Chats that differ only in their tools are one group."""
    found: dict[str, dict[str, Record]] = {}
    for record in (record for dataset in datasets for record in dataset.records):
        found.setdefault(record.content_key, {}).setdefault(record.key, record)
    order = sorted((next(iter(group.values())).domain, key) for key, group in found.items())
    return [sorted(found[key].values(), key=lambda record: record.key) for _, key in order]


def distinct(datasets: Sequence[Dataset]) -> list[Record]:
    return [record for group in _groups(datasets) for record in group]


def split_records(data: Sequence[Dataset], holdout: Sequence[Dataset] = ()) -> Splits:
    """Split the records 7:1:2. A holdout is the test split, and its records are kept out of the other two."""
    splits = Splits([], [], distinct(holdout))
    held_out = {record.content_key for record in splits.test}
    for group, name in zip(_groups(data), cycle(PATTERN)):
        if group[0].content_key not in held_out:
            getattr(splits, "train" if holdout and name == "test" else name).extend(group)
    return splits


def set_aside(splits: Splits) -> tuple[Splits, list[Record]]:
    """Return splits that do without the validation records, and those records, on which whole files can be judged."""
    every = round(1 / VALIDATION_SHARE)
    train = [record for number, record in enumerate(splits.train) if number % every]
    return Splits(train, splits.train[::every], splits.test), splits.validation


def named_split(record: Record) -> str:
    """Return the split that the record's own field names, or "" if it names none."""
    name = SPELLINGS.get(record.split.lower(), record.split.lower())
    if name and name not in Splits._fields:
        raise InputError(f"{record.origin}: the split {record.split[:40]!r} is unknown; use train, validation or test.")
    return name


def streamed_split(record: Record, seed: int, has_validation: bool) -> str:
    """Return a record's split without seeing the others: the one that it names, or else one drawn 8:1:1.

    Unless the data names validation records, a tenth of those that it names as train become them.
    """
    number = int.from_bytes(hashlib.sha256(f"{seed} {record.content_key}".encode()).digest())
    drawn, named = STREAM_PATTERN[number % len(STREAM_PATTERN)], named_split(record)
    return drawn if not named or (named == "train" and drawn == "validation" and not has_validation) else named


def hold_out(items: Sequence[T], key: Callable[[T], str], share: float) -> tuple[list[T], list[T]]:
    """Return the items that stay, and those with the lowest `share` of the keys, which is at least one key."""
    keys = sorted(set(map(key, items)))
    held_out = set(keys[: max(1, round(share * len(keys)))])
    return [one for one in items if key(one) not in held_out], [one for one in items if key(one) in held_out]


def calibration_rows(splits: Splits, maker: RowMaker, tokens: int) -> Calibration:
    """Return the train and validation rows, which share the budget of `tokens`."""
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


def training_rows(splits: Splits, maker: RowMaker, tokens: int, seen: Container[str]) -> Calibration:
    """Return up to `tokens` of train rows, and validation rows that are few enough to be measured often.

    A model loses far less on records that it was calibrated on, which teach it little and hide any gain. So those that
    it has `seen` come last in training, and validate only if there are no others.
    """
    records = sorted(splits.train, key=lambda record: record.is_in(seen))
    unseen = [record for record in splits.validation if not record.is_in(seen)]
    train = [row for row in maker.take(records, tokens) if any(row.scored)]
    share = int(sum(sum(row.scored) for row in train) * CHECKED_SHARE)
    budget = min(max(share, FEWEST_CHECKED), MOST_CHECKED)
    validation = maker.take(unseen or splits.validation, budget, scored_only=True)
    if not (train and validation):
        raise InputError("Too little text to train on; give --data at least 5 different records, or raise --tokens.")
    return Calibration(train, validation)


def with_fragments(calibration: Calibration, maker: RowMaker) -> Calibration:
    """Cut the last train rows into fragments, unless the model has an opening token of its own.

    A model makes its attention sink from whatever token comes first. Rounded on a few long rows, or on chats that all
    open alike, it can forget how to make one from other tokens, and then a text that opens with one gives nonsense.
    """
    if maker.tokenizer.encode(""):
        return calibration
    whole = first_rows(calibration.train, int((1 - FRAGMENT_SHARE) * count_tokens(calibration.train)))
    scored = (False,) * (FRAGMENT_TOKENS - FRAGMENT_SCORED) + (True,) * FRAGMENT_SCORED
    fragments = [
        replace(row, ids=(ids := row.ids[start : start + FRAGMENT_TOKENS]), scored=scored[: len(ids)])
        for row in calibration.train[len(whole) :]
        for start in range(0, len(row.ids), FRAGMENT_TOKENS)
    ]
    return Calibration(whole + fragments, calibration.validation)


def heldout_rows(unseen: Sequence[Record], maker: RowMaker, tokens: int) -> list[Row]:
    """Return rows with about `tokens` scored tokens, from records that no calibration saw."""
    rows = maker.take(unseen, tokens, scored_only=True)
    if len(used := {row.record for row in rows}) < FEWEST_GATE_RECORDS:
        rows += maker.take([record for record in unseen if record.key not in used], 1, scored_only=True)
    if len({row.record for row in rows}) < FEWEST_GATE_RECORDS:
        raise InputError(
            f"Too little text: the gate needs {FEWEST_GATE_RECORDS} records that calibration never saw; "
            "add records or text to the data."
        )
    return rows
