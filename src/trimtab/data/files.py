"""Reads what `--data` names, from start to end, into a sample of its records."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from trimtab.data.json_files import Values, read_json, read_json_lines
from trimtab.data.lines import read_lines
from trimtab.data.passages import passages
from trimtab.data.records import ANY_COLUMNS, Columns, NotData, Record, parse_record
from trimtab.data.sample import python_sample
from trimtab.data.tables import read_delimited, read_hub, read_parquet
from trimtab.errors import InputError
from trimtab.paths import expanded, file_sha256
from trimtab.terminal import counted, note

SAMPLE_CHARACTERS = 32_000_000  # of each `--data`: some 8 million tokens
RECORD_OVERHEAD = 200  # what a record costs besides its text, in characters
MOST_FILE_DOMAINS = 12  # a folder with more files than this is one domain
READERS = {
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **{".json": read_json, ".parquet": read_parquet},
}


@dataclass(frozen=True)
class Dataset:
    """A dataset is what one `--data` names."""

    name: str
    records: list[Record]  # one of each, and past `SAMPLE_CHARACTERS` only those with the lowest hashes
    count: int  # of all that were read

    @property
    def sha256(self) -> str:
        """The hash of the file's bytes, or of the records' keys where the data is not one file."""
        if (path := expanded(self.name)).is_file():
            return file_sha256(path)
        return hashlib.sha256("".join(record.key for record in self.records).encode()).hexdigest()


def read_data(names: Sequence[str], columns: Columns = ANY_COLUMNS) -> list[Dataset]:
    basenames = [Path(name).resolve().name for name in names]
    datasets = []
    for name, basename in zip(names, basenames, strict=True):
        records = _read(name, basename if basenames.count(basename) == 1 else name, columns)
        datasets.append(sample(name, counted(records, f"Reading {name}")))
        if not datasets[-1].records:
            raise InputError(f"{name} holds no text; name a file or folder that does.")
    return datasets


def each_record(names: Sequence[str], columns: Columns = ANY_COLUMNS) -> Iterator[Record]:
    """Yield every record in order, with none kept in memory."""
    for name in names:
        yield from _read(name, name, columns)


def sample(name: str, records: Iterable[Record]) -> Dataset:
    """Keep the records with the lowest hashes: a fair draw from the whole, and the same whatever the order."""
    kept: dict[str, dict[str, Record]] = {}  # chats that differ only in their tools stay or go as one
    highest_first: list[tuple[int, str, int]] = []
    count, size, ceiling = 0, 0, "g"
    for count, record in enumerate(records, 1):  # noqa: B007 (the last count is used)
        if (key := record.content_key) >= ceiling:
            continue
        if key not in kept:
            size += (cost := record.characters + RECORD_OVERHEAD)
            heapq.heappush(highest_first, (-int(key, 16), key, cost))
        kept.setdefault(key, {}).setdefault(record.key, record)
        while size > SAMPLE_CHARACTERS:
            _, ceiling, cost = heapq.heappop(highest_first)
            size -= cost
            del kept[ceiling]
    return Dataset(name, [record for group in kept.values() for record in group.values()], count)


def _read(name: str, domain: str, columns: Columns) -> Iterator[Record]:
    path = expanded(name)
    if name == "sample:python":
        for kind, text in python_sample():
            yield from (Record(passage, kind, name) for passage in passages(text))
    elif path.is_dir():
        yield from _read_folder(path, domain, columns)
    elif path.exists():
        yield from _read_file(path, domain, columns)
    elif name.startswith("hf:"):
        yield from _parse(read_hub(name), name, columns)
    else:
        raise InputError(f"{name} does not exist; name a file, a folder, a dataset as hf:OWNER/NAME, or sample:python.")


def _read_folder(folder: Path, domain: str, columns: Columns) -> Iterator[Record]:
    inside = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = [file for file in inside if not any(part.startswith(".") for part in file.parts)]
    skipped = []
    for file in files:
        records = _read_file(folder / file, f"{domain}/{file}" if len(files) <= MOST_FILE_DOMAINS else domain, columns)
        try:
            first = next(records, None)
        except InputError as error:  # a picture, say, or a package.json. A file that goes wrong later is refused
            suffix = _reader_suffix(file)
            if READERS.get(suffix) is read_json_lines or not (isinstance(error, NotData) or suffix == ".json"):
                raise
            skipped.append(str(error))
            continue
        if first:
            yield from chain([first], records)
    if skipped:
        note("\n  ".join([f"{folder}: left out {len(skipped)} file(s) with no usable text, such as:", *skipped[:5]]))


def _read_file(path: Path, domain: str, columns: Columns) -> Iterator[Record]:
    if reader := READERS.get(_reader_suffix(path)):
        return _parse(reader(path, columns), domain, columns)
    return (Record(passage, domain, str(path)) for passage in passages(read_lines(path, whole=False)))


def _reader_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parse(values: Values, domain: str, columns: Columns) -> Iterator[Record]:
    empty, first_empty = 0, ""
    for origin, value in values:
        record = parse_record(value, domain, origin, columns)
        if isinstance(record.content, str) and not record.content.strip():
            empty, first_empty = empty + 1, first_empty or origin
        else:
            yield record
    if empty:
        note(f"Left out {empty:,} record(s) with no text, the first at {first_empty}.")
