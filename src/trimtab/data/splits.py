"""Splits records into train, validation and test (held out), a whole group at a time.

A group's split follows from its hash, so it is the same whatever the order, and whatever other records are added.
"""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from trimtab.data.files import Dataset
from trimtab.data.groups import grouped
from trimtab.data.records import Record, short_hash
from trimtab.errors import InputError
from trimtab.system.terminal import note

TEST_SHARE = 1 / 5
VALIDATION_SHARE = 1 / 8  # of what is not held out
FEWEST_GATE_GROUPS = 8  # on which a limit on the KL can pass
SPELLINGS = {
    **dict.fromkeys(("train", "training", "calibration"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout", "held"), "test"),
}


class Splits(NamedTuple):
    train: list[Record]
    validation: list[Record]
    test: list[Record]


def distinct(datasets: Sequence[Dataset]) -> list[Record]:
    """Return the datasets' distinct records, each with its group."""
    return grouped(record for dataset in datasets for record in dataset.records)


def groups_of(records: Iterable[Record]) -> set[str]:
    return {record.group for record in records}


def is_drawn(group: str, purpose: str, share: float) -> bool:
    """Say whether a group is among a share of all. Draws for different purposes are independent."""
    return _lot(group, purpose) < share


def draw(records: Sequence[Record], purpose: str, share: float, fewest: int = 1) -> set[str]:
    """Return the groups that are drawn: at least `fewest`, at most two in three, and none that is most of the data."""
    sizes = Counter(record.group for record in records)
    drawable = [group for group, size in sizes.items() if 2 * size <= len(records)]
    ranked = sorted(drawable, key=lambda group: _lot(group, purpose))
    count = sum(is_drawn(group, purpose, share) for group in ranked)
    return set(ranked[: min(max(count, fewest), 2 * len(sizes) // 3)])


def _lot(group: str, purpose: str) -> float:
    return int(short_hash(f"{purpose} {group}"), 16) / 2**64


def named_split(record: Record) -> str:
    """Return the split that the record's own field names, as in `test` or `train_sft`, or "" if it names none."""
    name = record.split.lower().replace("-", "_").partition("_")[0]
    if name and name not in SPELLINGS:
        cure = "use train, validation or test, or rename the field"
        raise InputError(f"{record.origin}: the split {record.split[:40]!r} is unknown; {cure}.")
    return SPELLINGS.get(name, "")


def split_records(data: Sequence[Dataset], holdout: Sequence[Dataset] = ()) -> Splits:
    """Split the groups 7:1:2. A record's `split` field is obeyed, and a holdout takes the place of the test draw."""
    rest, test = hold_out(data, holdout, TEST_SHARE, "test")
    if not test:
        rest, test = _hold_out_of_named(rest)
    validation_groups = groups_of(record for record in rest if named_split(record) == "validation")
    if not validation_groups:
        validation_groups = draw(rest, "validation", VALIDATION_SHARE)
    train = [record for record in rest if record.group not in validation_groups]
    validation = [record for record in rest if record.group in validation_groups]
    return Splits(train, validation, test)


def hold_out(
    data: Sequence[Dataset], holdout: Sequence[Dataset], share: float, purpose: str
) -> tuple[list[Record], list[Record]]:
    """Return the records that may be fitted on, and the held-out ones. No group is in both."""
    records = distinct([*holdout, *data])
    in_holdout = {record.key for dataset in holdout for record in dataset.records}
    names = {record.key: "test" if record.key in in_holdout else named_split(record) for record in records}
    named = [record for record in records if names[record.key]]
    tested = groups_of(record for record in named if names[record.key] == "test")
    fitted = groups_of(record for record in named if names[record.key] != "test")
    unnamed = [record for record in records if record.group not in tested and record.group not in fitted]
    drawn = set() if holdout else _draw_test(unnamed, purpose, share)

    rest = []
    test = []
    for record in records:
        name = names[record.key]
        if record.group in drawn or (name == "test" and record.group not in fitted):
            test.append(record)
        elif name != "test" and (name or record.group not in tested):
            rest.append(record)
    left_out = len(records) - len(rest) - len(test)
    if left_out:
        note(f"Leaving out {left_out:,} records that repeat or continue one on the other side of the split.")
    return rest, test


def _draw_test(records: Sequence[Record], purpose: str, share: float) -> set[str]:
    """Draw the held-out groups. Of few, up to a third are held out, so that a verdict has enough to rest on."""
    return draw(records, purpose, share, fewest=max(2, min(FEWEST_GATE_GROUPS, len(groups_of(records)) // 3)))


def _hold_out_of_named(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    """Hold some out of records that all name a split for training, as a data set's train part does."""
    drawn = _draw_test(records, "test", TEST_SHARE)
    if drawn:
        note("No record that the gate can use names the split test, so some of the others are held out for it.")
    test = [record for record in records if record.group in drawn]
    return [record for record in records if record.group not in drawn], test


def for_gate(datasets: Sequence[Dataset]) -> list[Record]:
    """Return the records to gate a finished model on: all, unless some name the split test and others do not."""
    records = distinct(datasets)
    if not any(named_split(record) == "test" for record in records):
        return records
    fitted = groups_of(record for record in records if named_split(record) in ("train", "validation"))
    unfitted = [record for record in records if record.group not in fitted]
    if len(unfitted) < len(records):
        note(f"Leaving out {len(records) - len(unfitted):,} records of the train and validation splits, or like those.")
    return unfitted


def can_set_aside(splits: Splits) -> bool:
    return min(len(groups_of(splits.train)), len(groups_of(splits.validation))) >= 2


def set_aside(splits: Splits) -> tuple[Splits, list[Record]]:
    """Return splits that do without the validation records, and those records, on which whole files can be judged."""
    drawn = draw(splits.train, "second validation", VALIDATION_SHARE)
    train = [record for record in splits.train if record.group not in drawn]
    validation = [record for record in splits.train if record.group in drawn]
    return Splits(train, validation, splits.test), splits.validation


def without_seen(records: Sequence[Record], seen: Container[str]) -> list[Record]:
    """Return the records of the groups of which no model saw any."""
    spoilt = groups_of(record for record in records if record.is_in(seen))
    return [record for record in records if record.group not in spoilt]
