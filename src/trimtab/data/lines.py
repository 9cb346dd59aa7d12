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
from trimtab.errors import InputError, reason
from trimtab.terminal import note

# Marks and byte structure tell these apart. A second code page would leave the choice to statistics.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Hidden from chardet, which takes a log in colour for binary, and believes a charset that a tag or comment declares.
MISLEADING = bytes.maketrans(bytes(range(1, 32)) + b"<#", b" " * 33)
UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte that does not decode
# Any bytes read as Windows-1252, but Western text has no long runs of accented letters.
OTHER_ALPHABET = re.compile(rb"[\xa1-\xff]{5}|(?:[\x81-\x84][\x9f-\xf1]){3}")
RESAVE = "save the file as UTF-8."


def read_lines(path: Path, *, whole: bool = True) -> Iterator[str]:
    """Yield lines that end in "\\n". One that is too long is refused, or comes in pieces if it need not be `whole`."""
    number = 1
    try:
        with path.open("rb") as raw, _as_text(raw, path) as file:
            while line := file.readline(MOST_RECORD_CHARACTERS + 1):
                if whole and len(line.rstrip("\n")) > MOST_RECORD_CHARACTERS:
                    raise too_large(f"{path}, line {number}")
                if not line.isascii() and _is_garbled(line, file.encoding):
                    raise NotData(f"{path}, line {number}: the file mixes encodings, or has an unknown one; {RESAVE}")
                yield line.lstrip("\ufeff")  # files that were joined end to end have byte-order marks inside
                number += line.endswith("\n")
    except UnicodeError as error:
        raise NotData(f"{path}, from line {number}: its text is broken ({reason(error)}); {RESAVE}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}, from line {number}: its gzip is damaged ({reason(error)}); restore it.") from None
    if file.encoding == "cp1252":
        note(f"{path} is not UTF-8, and was read as Windows-1252.")


def _as_text(raw: io.BufferedReader, path: Path) -> io.TextIOWrapper:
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
    encoding = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    if not encoding or "\0" in head.decode(encoding, "ignore"):
        raise NotData(f"{path} is not a text file; unpack it, or save it as text, JSON Lines, CSV or Parquet.")
    return io.TextIOWrapper(file, encoding, "surrogateescape")


def _is_garbled(line: str, encoding: str) -> bool:
    """Return whether bytes did not decode, or were read as Windows-1252 though they are UTF-8 or another alphabet."""
    raw = line.encode(encoding, "surrogateescape") if encoding == "cp1252" else b""
    return bool(UNDECODED.search(line) or OTHER_ALPHABET.search(raw)) or not raw.decode("utf-8", "ignore").isascii()
