"""A file's lines as text, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trimtab.data.records import MOST_RECORD_CHARACTERS, NotData, too_large
from trimtab.errors import InputError, reason
from trimtab.terminal import note

SNIFF_BYTES = 8192
GZIP = b"\x1f\x8b"
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of such bytes
WIDE_UTF8 = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has an accented letter here and there. Long runs of them mean some other alphabet.
OTHER_ALPHABET = re.compile(rb"[\xa1-\xff]{5}|(?:[\x81-\x84][\x9f-\xf1]){3}")
RESAVE = "save the file as UTF-8."


def read_lines(path: Path, *, whole: bool = True) -> Iterator[str]:
    """Lines that end in "\\n". One that is too long is refused, or if it need not be `whole`, comes in pieces."""
    number, kinds = 1, set[str]()
    try:
        with _open(path) as file:
            while line := file.readline(MOST_RECORD_CHARACTERS + 1):
                if whole and len(line.rstrip("\n")) > MOST_RECORD_CHARACTERS:
                    raise too_large(f"{path}, line {number}")
                yield line if line.isascii() else _mended(line, kinds, f"{path}, line {number}")
                number += line.endswith("\n")
    except UnicodeError as error:
        raise NotData(
            f"{path}, from line {number}: its wide characters are broken ({reason(error)}); {RESAVE}"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path}, from line {number}: the gzip data is damaged ({reason(error)}); restore it."
        ) from None
    if "legacy" in kinds:
        note(f"{path} is not UTF-8, and was read as Windows-1252.")


def _open(path: Path) -> IO[str]:
    raw = path.open("rb")
    if raw.peek(len(GZIP)).startswith(GZIP):
        raw.close()
        raw = io.BufferedReader(gzip.open(path), SNIFF_BYTES)  # noqa: SIM115
    try:
        encoding = _encoding(raw.peek(SNIFF_BYTES), path)
    except BaseException:
        raw.close()
        raise
    return io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")


def _encoding(start: bytes, path: Path) -> str:
    for mark, encoding in MARKS.items():
        if start.startswith(mark):
            return encoding
    if b"\0" not in start and not start.startswith(b"%PDF"):
        return "utf-8-sig"
    # With no mark, UTF-16 shows in the zero half of each Latin letter.
    for encoding, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 50:
            return encoding
    raise NotData(f"{path} is not a text file; unpack it, or save it as text, JSON Lines, CSV or Parquet.")


def _mended(line: str, kinds: set[str], origin: str) -> str:
    """The line, read again as Windows-1252 if it is not UTF-8. `kinds` remembers which the file has shown."""
    line = line.lstrip("\ufeff")  # files that were joined end to end have marks inside
    legacy = NOT_UTF8.search(line)
    kinds.update(["legacy"] if legacy else ["utf-8"] if WIDE_UTF8.search(line) else [])
    if legacy:
        raw = line.encode("utf-8", "surrogateescape")
        line = raw.decode("cp1252", "replace")
        if "\ufffd" in line or OTHER_ALPHABET.search(raw):
            raise NotData(f"{origin}: this is neither UTF-8 nor Windows-1252; {RESAVE}")
        if WIDE_UTF8.search(raw.decode("utf-8", "ignore")):
            kinds.add("utf-8")
    if len(kinds) > 1:
        raise NotData(f"{origin}: the file mixes UTF-8 with another encoding; {RESAVE}")
    return line
