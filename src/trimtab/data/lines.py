"""Reads a user's file as lines of text. This is the one place where bytes are unpacked and decoded."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from xopen import xopen

from trimtab.data.records import MOST_RECORD_CHARACTERS, NotData, too_large
from trimtab.errors import reason
from trimtab.system.terminal import note

PACKED = (".gz", ".zst", ".bz2", ".xz")
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # it starts as UTF-16's does
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte that does not decode
RESTORE = "save it as UTF-8, .xlsx or Parquet, or if it is UTF-16, give --encoding utf-16-le."
RESAVE = "name its encoding with --encoding, such as cp1252 for a CSV from Excel, or save it as UTF-8."


class NotText(NotData):
    """A file that is binary, damaged or in another encoding. Only its name can tell which."""


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield lines that end in "\\n", and in pieces one that is too long. `encoding` is for a file not in Unicode."""
    number = 1
    for line in _decoded(path, encoding):
        if "\0" in line:
            raise NotText(f"{path}, line {number}: the file is damaged by NUL bytes; restore it.")
        if not line.isascii() and UNDECODED.search(line):
            raise NotText(f"{path}, line {number}: the text is not in {(encoding or 'utf-8').upper()}; {RESAVE}")
        yield line.lstrip("\ufeff")  # files that were joined end to end have byte-order marks inside
        number += line.endswith("\n")


def whole_lines(path: Path, lines: Iterator[str]) -> Iterator[str]:
    """Yield the lines, and refuse one that came in pieces."""
    for number, line in enumerate(lines, 1):
        if len(line.rstrip("\n")) > MOST_RECORD_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        yield line


def _decoded(path: Path, named: str | None) -> Iterator[str]:
    try:
        with xopen(path, "rb", threads=0) as unpacked:
            head = unpacked.peek(io.DEFAULT_BUFFER_SIZE)  # type: ignore[attr-defined]
            encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
            if named and not encoding and not _is_utf8(path):
                note(f"{path} is read as {named.upper()}.")
                encoding = named
            if b"\0" in head and not encoding:
                raise NotText(f"{path} is not text, or is damaged by NUL bytes; {RESTORE}")
            with io.TextIOWrapper(unpacked, encoding or "utf-8", "surrogateescape") as file:
                yield from iter(partial(file.readline, MOST_RECORD_CHARACTERS + 1), "")
    except NotText:
        raise
    except UnicodeError as error:
        raise NotText(f"{path}: its text is broken ({reason(error)}); {RESAVE}") from None
    except Exception as error:  # the libraries that unpack share no narrower base
        if isinstance(error, OSError) and error.errno:  # the system's own, such as a refusal
            raise
        raise NotText(f"{path}: its compression is damaged ({reason(error)}); restore it.") from None


def _is_utf8(path: Path) -> bool:
    """Say whether a file has UTF-8 beyond ASCII. `--encoding` is given for a whole run, and must not garble it."""
    if not path.is_file():  # a pipe can be read only once
        return False
    try:
        with xopen(path, threads=0) as file:
            return not all(block.isascii() for block in iter(partial(file.read, 1 << 20), ""))
    except UnicodeError:
        return False
