"""Reads what `--data` names into records: text files, JSON Lines, folders and the built-in sample."""

import codecs
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trimtab.corpus.records import Record, parse_record
from trimtab.corpus.sample import python_sample
from trimtab.errors import InputError, reason
from trimtab.terminal import note

PASSAGE_CHARACTERS = 1600
SNIFF_BYTES = 8192
MOST_FILE_DOMAINS = 12  # a folder with more files than this is one domain
JSON_LINES = {".jsonl", ".ndjson"}
# Read as text, these would calibrate on their punctuation.
TABLES = {".json", ".csv", ".tsv", ".parquet"}


@dataclass(frozen=True)
class Dataset:
    """What one `--data` held."""

    name: str
    records: list[Record]

    @property
    def sha256(self) -> str:
        """Of the file's bytes, or of the records' keys where the data is not one file."""
        if (path := Path(self.name).expanduser()).is_file():
            return file_sha256(path)
        return hashlib.sha256("".join(record.key for record in self.records).encode()).hexdigest()


class NotText(InputError):
    """A kind of file that is refused when named, and passed over with a note inside a folder."""


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_data(names: Sequence[str]) -> list[Dataset]:
    basenames = [Path(name).resolve().name for name in names]
    datasets = []
    for name, basename in zip(names, basenames, strict=True):
        records = list(_read(name, domain=basename if basenames.count(basename) == 1 else name))
        if not records:
            raise InputError(f"{name} holds no text; name a file or folder that does.")
        datasets.append(Dataset(name, records))
    return datasets


def passages(text: str) -> Iterator[str]:
    """Consecutive pieces of the text, ending at a line's end, or else a word's, wherever one is near."""
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARACTERS
        if end < len(text):
            near = start + PASSAGE_CHARACTERS // 2
            end = text.rfind("\n", near, end) + 1 or max(text.rfind(" ", near, end), 0) or end
        if text[start:end].strip():
            yield text[start:end]
        start = end


def _read(name: str, domain: str) -> Iterator[Record]:
    path = Path(name).expanduser()
    if name == "sample:python":
        for kind, text in python_sample():
            yield from (Record(passage, kind, name) for passage in passages(text))
    elif path.is_dir():
        yield from _read_folder(path, domain)
    elif path.exists():
        yield from _read_file(path, domain)
    else:
        raise InputError(f"{name} does not exist; name a text file, a .jsonl file, a folder or sample:python.")


def _read_folder(folder: Path, domain: str) -> Iterator[Record]:
    inside = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = [file for file in inside if not any(part.startswith(".") for part in file.parts)]
    skipped = []
    for file in files:
        try:
            yield from _read_file(folder / file, f"{domain}/{file}" if len(files) <= MOST_FILE_DOMAINS else domain)
        except NotText:
            skipped.append(str(file))
    if skipped:
        note(f"{folder}: left out {len(skipped)} files that are tables or not UTF-8 text: {', '.join(skipped[:5])}")


def _read_file(path: Path, domain: str) -> Iterator[Record]:
    if path.suffix.lower() in TABLES:
        raise NotText(f"{path}: {path.suffix} files are not read; save one JSON record a line in a .jsonl file.")
    text = _decode(path)
    if path.suffix.lower() not in JSON_LINES:
        yield from (Record(passage, domain, str(path)) for passage in passages(text))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        origin = f"{path}, line {number}"
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin}: not valid JSON ({reason(error)}); put one whole record on a line.") from None
        yield parse_record(fields, domain, origin)


def _decode(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(SNIFF_BYTES)
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not wide and b"\0" in raw:
            raise NotText(f"{path} is not a text file; unpack it, or save it as UTF-8 text or JSON Lines.")
        raw += file.read()
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise NotText(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
