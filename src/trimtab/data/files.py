"""Reads what `--data` names, from start to end, into a sample of its records."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from trimtab.data.api_logs import NotInTheLog
from trimtab.data.columns import ANY_COLUMNS, Columns
from trimtab.data.folders import list_files
from trimtab.data.images import COLUMNS as IMAGE_COLUMNS
from trimtab.data.images import ImageReader
from trimtab.data.json_files import Values, looks_like_json, read_json, read_json_lines
from trimtab.data.lines import PACKED, NotText, read_lines
from trimtab.data.parquet import read_parquet
from trimtab.data.passages import passages
from trimtab.data.records import NotData, Record
from trimtab.data.sample import python_sample
from trimtab.data.shapes import parse_record
from trimtab.data.tables import HEADER_LINES, looks_like_table, read_delimited, read_hub
from trimtab.data.workbooks import read_workbook
from trimtab.errors import InputError
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.paths import expanded
from trimtab.system.progress import counted
from trimtab.system.terminal import note

SAMPLE_CHARACTERS = 32_000_000  # of each `--data`: some 8 million tokens
RECORD_OVERHEAD = 200  # what a record costs besides its text, in characters
NO_CEILING = "g"  # above every hash
MOST_FILE_DOMAINS = 12  # a folder with more files than this is one domain
JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
NO_SUCH_IMAGE = "it names no file here, so give each image's path from the data's folder."
PROSE = (".txt", ".md")

Reader = Callable[[Path, Iterator[str], Columns], Values]
READERS: dict[str, Reader] = {
    **dict.fromkeys(JSON_LINES, read_json_lines),
    **dict.fromkeys(TABLES, read_delimited),
    ".json": read_json,
}
BINARY_READERS: dict[str, Callable[[Path, Columns], Values]] = {
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
}


class DataFormat(NamedTuple):
    """What the user said about the files: which columns to read, and the encoding of those that are not Unicode."""

    columns: Columns = ANY_COLUMNS
    encoding: str | None = None
    reads_images: bool = False  # for a model that sees


ANY_FORMAT = DataFormat()


@dataclass(frozen=True)
class Dataset:
    """A dataset is what one `--data` names."""

    name: str
    records: list[Record]  # one of each, and past `SAMPLE_CHARACTERS` only those with the lowest hashes
    count: int  # of all that were read
    is_whole: bool = True  # or a sample


def read_data(names: Sequence[str], data_format: DataFormat = ANY_FORMAT) -> list[Dataset]:
    basenames = [Path(name).resolve().name for name in names]
    datasets = []
    for name, basename in zip(names, basenames, strict=True):
        records = _read(name, basename if basenames.count(basename) == 1 else name, data_format)
        datasets.append(sample(name, counted(records, f"Reading {name}")))
        if not datasets[-1].records:
            raise InputError(f"{name} holds no text; name a file or folder that does.")
    return datasets


def each_record(names: Sequence[str], data_format: DataFormat = ANY_FORMAT) -> Iterator[Record]:
    """Yield every record in order, with none kept in memory."""
    for name in names:
        yield from _read(name, name, data_format)


def sample(name: str, records: Iterable[Record]) -> Dataset:
    """Keep the records with the lowest hashes: a fair draw from the whole, and the same whatever the order."""
    kept: dict[str, dict[str, Record]] = {}  # chats that differ only in their tools stay or go as one
    highest_first: list[tuple[int, str, int]] = []
    count = 0
    size = 0
    ceiling = NO_CEILING
    for count, record in enumerate(records, 1):  # noqa: B007 (the last count is used)
        key = record.content_key
        if key >= ceiling:
            continue
        if key not in kept:
            cost = record.characters + RECORD_OVERHEAD
            size += cost
            heapq.heappush(highest_first, (-int(key, 16), key, cost))
        kept.setdefault(key, {}).setdefault(record.key, record)
        while size > SAMPLE_CHARACTERS:
            _, ceiling, cost = heapq.heappop(highest_first)
            size -= cost
            del kept[ceiling]
    return Dataset(
        name, [record for group in kept.values() for record in group.values()], count, is_whole=ceiling == NO_CEILING
    )


def _read(name: str, domain: str, data_format: DataFormat) -> Iterator[Record]:
    path = expanded(name)
    if name == "sample:python":
        for number, (kind, text) in enumerate(python_sample(), 1):
            yield from _read_document(text, kind, f"{name}, text {number}")
    elif path.is_dir():
        yield from _read_folder(path, domain, data_format)
    elif path.exists():
        reject_lfs_pointer(path)
        yield from _read_file(path, domain, data_format)
    elif name.startswith("hf:"):
        yield from _parse(read_hub(name), name, data_format, Path())
    else:
        raise InputError(f"{name} does not exist; name a file, a folder, a dataset as hf:OWNER/NAME, or sample:python.")


def _read_folder(folder: Path, domain: str, data_format: DataFormat) -> Iterator[Record]:
    files, skipped = list_files(folder)
    for file in files:
        path = folder / file
        reject_lfs_pointer(path)
        records = _read_file(path, f"{domain}/{file}" if len(files) <= MOST_FILE_DOMAINS else domain, data_format)
        try:
            first = next(records, None)
        except InputError as error:  # a picture, say, or a package.json. A file that goes wrong later is refused
            if _is_meant_as_data(_reader_suffix(file), error):
                raise
            skipped.append(str(error))
            continue
        if first:
            yield from chain([first], records)
    if skipped:
        note("\n  ".join([f"{folder}: left out {len(skipped)} file(s) with no usable text, such as:", *skipped[:5]]))


def _is_meant_as_data(suffix: str, error: InputError) -> bool:
    """Return whether a folder's file that went wrong before its first record stops the run."""
    if isinstance(error, NotText):
        return suffix in (*READERS, *PROSE)
    return suffix in JSON_LINES or (suffix in (*TABLES, *BINARY_READERS) and not isinstance(error, NotData))


def _read_file(path: Path, domain: str, data_format: DataFormat) -> Iterator[Record]:
    columns = data_format.columns
    read_binary = BINARY_READERS.get(_reader_suffix(path))
    if read_binary:
        yield from _parse(read_binary(path, columns), domain, data_format, path.parent)
        return
    lines = read_lines(path, data_format.encoding)
    top = list(islice(lines, HEADER_LINES))
    lines = chain(top, lines)
    reader = _choose_reader(path, list(filter(str.strip, top)), columns)
    if reader:
        yield from _parse(reader(path, lines, columns), domain, data_format, path.parent)
    else:
        yield from _read_document(lines, domain, str(path))


def _read_document(text: str | Iterable[str], domain: str, origin: str) -> Iterator[Record]:
    for number, passage in enumerate(passages(text)):
        yield Record(passage, domain, origin, passage=number)


def _choose_reader(path: Path, top: list[str], columns: Columns) -> Reader | None:
    """Choose by the suffix, or else by the first lines, as for chats.txt, a pipe or Excel's text. Prose has none."""
    suffix = _reader_suffix(path)
    if suffix in JSON_LINES and top and top[0].strip() in ("[", "{"):  # indented JSON
        return read_json
    if suffix in READERS:
        return READERS[suffix]
    if looks_like_json(top, columns):
        note(f"{path} holds JSON, so it is read as records, and not as prose.")
        return read_json_lines if len(top) > 1 and top[0].rstrip().endswith(("}", "]")) else read_json
    if looks_like_table(top, columns):
        note(f"{path} holds a table, so it is read as records, and not as prose.")
        return read_delimited
    return None


def _reader_suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in PACKED else name.suffix


def _parse(values: Values, domain: str, data_format: DataFormat, folder: Path) -> Iterator[Record]:
    """Yield the records, and then say what was not read."""
    counts = Counter[str]()
    firsts: dict[str, str] = {}

    def tally(message: str, origin: str) -> None:
        counts[message] += 1
        firsts.setdefault(message, origin)

    for origin, value in values:
        images = ImageReader(folder) if data_format.reads_images else None
        try:
            record = parse_record(value, domain, origin, data_format.columns, images)
        except NotInTheLog:
            tally("Left out {} call(s) that continue turns which only the provider has, the first at {}.", origin)
            continue
        if isinstance(record.content, str) and not record.content.strip():
            tally("Left out {} record(s) with no text, the first at {}.", origin)
            continue
        for name in record.unread:
            cure = NO_SUCH_IMAGE if images and name in IMAGE_COLUMNS else "put it in the prompt if it belongs."
            tally(repr(name) + " is not read in {} record(s), the first at {}; " + cure, origin)
        yield record
    for message, count in counts.items():
        note(message.format(f"{count:,}", firsts[message]))
