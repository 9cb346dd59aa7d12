"""Takes the rows to train on, within a budget of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from trimtab.data.records import Record
from trimtab.data.row_file import RowFile
from trimtab.data.rows import Row, RowMaker, total_length
from trimtab.data.splits import Splits
from trimtab.errors import InputError
from trimtab.system.private import SeenRecords

# The scored tokens that validate a run of training.
CHECKED_SHARE = 1 / 32
FEWEST_CHECKED = 1024
MOST_CHECKED = 16_384


class TrainingRows(NamedTuple):
    train: Sequence[Row]  # on disk
    validation: list[Row]

    def each(self) -> Iterator[Row]:
        return chain(self.train, self.validation)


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
