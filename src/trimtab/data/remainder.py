"""Reads the records of large files that their samples left out, for training, which uses all."""

from collections.abc import Iterable, Iterator, Sequence

from trimtab.data import files
from trimtab.data.files import DataFormat, Dataset, each_record
from trimtab.data.groups import grouped
from trimtab.data.records import Record
from trimtab.data.splits import Splits, groups_of, named_split
from trimtab.errors import InputError
from trimtab.system.paths import expanded
from trimtab.system.progress import counted
from trimtab.system.terminal import note

PART_SHARE = 1 / 2  # of a sample's size, that is compared with the held-out records at a time


def beyond_samples(data: Sequence[Dataset], data_format: DataFormat, splits: Splits) -> Iterator[Record]:
    """Return the other records, once each, but for those that would give away a validation or a test record."""
    sampled = [dataset for dataset in data if not dataset.is_whole]
    for dataset in sampled:
        if expanded(dataset.name).is_fifo():
            raise InputError(f"{dataset.name} is a pipe, and so large that it must be read twice; save it as a file.")
    records = counted(each_record([dataset.name for dataset in sampled], data_format), "Reading the rest")
    known = {record.key for dataset in data for record in dataset.records}
    return _unlike(_new(records, known), splits.validation + splits.test) if sampled else iter(())


def _new(records: Iterable[Record], known: set[str]) -> Iterator[Record]:
    for record in records:
        if record.key not in known:
            known.add(record.key)
            yield record


def _unlike(records: Iterator[Record], held_out: Sequence[Record]) -> Iterator[Record]:
    held_keys = {record.key for record in held_out}
    left_out = 0
    while part := _next_part(records):
        members = grouped([*held_out, *part])
        held_groups = groups_of(
            record for record in members if record.key in held_keys or named_split(record) in ("validation", "test")
        )
        kept = [record for record in members if record.group not in held_groups]
        left_out += len(part) - len(kept)
        yield from kept
    if left_out:
        note(f"Leaving out {left_out:,} more records that are held out, or repeat or continue one that is.")


def _next_part(records: Iterator[Record]) -> list[Record]:
    part = []
    size = 0
    for record in records:
        part.append(record)
        size += record.characters + files.RECORD_OVERHEAD
        if size > PART_SHARE * files.SAMPLE_CHARACTERS:
            break
    return part
