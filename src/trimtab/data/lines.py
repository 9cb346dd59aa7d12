"""Reads a user's file as lines of text. This is the one place where bytes are decoded."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO

from trimtab.data.records import MOST_RECORD_CHARACTERS, NotData, too_large
from trimtab.errors import reason
from trimtab.terminal import note

# Marks and byte structure tell these apart. A second code page would leave the choice to statistics.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
NOT_UNICODE = ("ascii", "cp1252")  # `--encoding` takes their place, so that it leaves a run's Unicode files alone
# Hidden from chardet, which takes a log in colour for binary, and believes a charset that a tag or comment declares.
MISLEADING = bytes.maketrans(bytes(range(1, 32)) + b"<#", b" " * 33)
UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte that does not decode
# Any bytes read as Windows-1252, but Western text has no long runs of accented letters.
OTHER_ALPHABET = re.compile(rb"[\xa1-\xff]{5}|(?:[\x81-\x84][\x9f-\xf1]){3}")
RESAVE = "name its encoding with --encoding, or save it as UTF-8."
RESTORE = "restore or unpack it, or save it as text, JSON Lines, CSV or Parquet."


class NotText(NotData):
    """A file that is binary or damaged. Only its name can tell which."""


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield lines that end in "\\n", and in pieces one that is too long. `encoding` is for a file not in Unicode."""
    number = 1
    try:
        with path.open("rb") as raw, _as_text(raw, path, encoding) as file:
            is_guess = file.encoding == "cp1252" and not encoding
            if is_guess:
                note(f"{path} is not UTF-8, and is read as Windows-1252. If it is in another, give --encoding.")
            elif file.encoding not in ("ascii", "utf-8", "utf-8-sig"):
                note(f"{path} is read as {file.encoding.upper()}.")
            while line := file.readline(MOST_RECORD_CHARACTERS + 1):
                if "\0" in line:
                    raise NotText(f"{path}, line {number}: the file is damaged by NUL bytes; restore it.")
                if not line.isascii() and (UNDECODED.search(line) or (is_guess and _is_not_western(line))):
                    raise NotData(f"{path}, line {number}: the file mixes encodings, or has an unknown one; {RESAVE}")
                yield line.lstrip("\ufeff")  # files that were joined end to end have byte-order marks inside
                number += line.endswith("\n")
    except UnicodeError as error:
        raise NotData(f"{path}, from line {number}: its text is broken ({reason(error)}); {RESAVE}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise NotText(f"{path}, from line {number}: its gzip is damaged ({reason(error)}); restore it.") from None


def whole_lines(path: Path, lines: Iterator[str]) -> Iterator[str]:
    """Yield the lines, and refuse one that came in pieces."""
    for number, line in enumerate(lines, 1):
        if len(line.rstrip("\n")) > MOST_RECORD_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        yield line


def _as_text(raw: io.BufferedReader, path: Path, encoding: str | None) -> io.TextIOWrapper:
    """Decode in the encoding that chardet finds in the first 8 kB, and the next blocks that are not all ASCII."""
    import chardet

    stored = raw if raw.seekable() else io.BytesIO(raw.read())
    is_gzip = stored.read(2) == b"\x1f\x8b"
    stored.seek(0)
    file: IO[bytes] = gzip.open(stored) if is_gzip else stored  # type: ignore[assignment]  # noqa: SIM115
    blocks = iter(partial(file.read, 8192), b"")
    head = next(blocks, b"")
    sample = b"".join([head, *islice(filterfalse(bytes.isascii, blocks), 8)]).translate(MISLEADING)
    file.seek(0)
    found = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    if not found or "\0" in head.decode(found, "ignore"):
        raise NotText(f"{path} is not a text file, or is damaged by NUL bytes; {RESTORE}")
    return io.TextIOWrapper(file, encoding if encoding and found in NOT_UNICODE else found, "surrogateescape")


def _is_not_western(line: str) -> bool:
    """Return whether a line that was read as Windows-1252 is in UTF-8, or in another alphabet."""
    raw = line.encode("cp1252")
    return bool(OTHER_ALPHABET.search(raw)) or not raw.decode("utf-8", "ignore").isascii()
