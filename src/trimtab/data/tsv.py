"""Splits a TSV into cells. It may have quoting, as from Excel or pandas, or none, as from a database or a script."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from pathlib import Path

from trimtab.errors import InputError
from trimtab.system.terminal import note

TOP_LINES = 1000  # how far down a sign of no quoting is looked for
# Rows as RFC 4180 quotes them. The last may be cut short inside its quotes.
QUOTED_ROWS = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\n]*+)(?:[\t\n]|\Z))*+(?P<cut>"(?:[^"]|"")*+)?')

Rows = Iterator[tuple[int, list[str]]]  # each after the number of its last line


def quoted_rows(lines: Iterator[str], delimiter: str, number: int) -> Rows:
    """Split lines by CSV's rules. The first is the header, and is line `number` of its file."""
    header = next(lines)
    # Where the header has a space after its delimiters, so have the rows.
    spaced = f"{delimiter} " in header
    reader = csv.reader(chain([header], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    return ((number - 1 + reader.line_num, cells) for cells in reader)


def tsv_rows(lines: Iterator[str], delimiter: str, number: int, path: Path) -> Rows:
    """Do as `quoted_rows`, unless the file has no quoting. A quote that could be read either way is reported."""
    top = list(islice(lines, TOP_LINES))
    lines = chain(top, lines)
    if '"' in top[0]:
        return quoted_rows(lines, delimiter, number)
    if not _has_no_quoting(top):
        return _checked_rows(lines, delimiter, number, path, top[0])
    if any(line.startswith('"') or '\t"' in line for line in top):
        note(f"{path} has no quoting, so each line is a row, and its quotes are a part of the text.")
    return enumerate(csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE), number)


def _has_no_quoting(top: list[str]) -> bool:
    """Return whether each line is a whole row, and a quote stands where no writer that quotes would put one."""
    quoted = QUOTED_ROWS.fullmatch("".join(top))
    return _are_rows(top, top[0]) and (not quoted or bool(quoted["cut"] and len(top) < TOP_LINES))


def _checked_rows(lines: Iterator[str], delimiter: str, number: int, path: Path, header: str) -> Rows:
    """Refuse quotes that join lines which are each a whole row, unless the file is named as a CSV. Note the others."""
    lines, unparsed = tee(lines)
    has_noted = False
    is_csv = ".csv" in map(str.lower, path.suffixes)
    for last, cells in quoted_rows(lines, delimiter, number):
        own = list(islice(unparsed, last + 1 - number))
        if '"' in own[0] and _are_rows(own, header):
            if len(own) > 1 and not is_csv:
                raise InputError(
                    f"{path}, line {number}: it is ambiguous whether a quote here joins {len(own)} lines into one row; "
                    "if it does, put the header's names in quotes, and if not, quote the cell and double each \" in it."
                )
            if not has_noted and '"' not in "".join(cells):
                note(f"{path}, line {number}: the quotes around a cell are taken for quoting, and are not in its text.")
                has_noted = True
        yield last, cells
        number = last + 1


def _are_rows(lines: list[str], header: str) -> bool:
    return all(line.count("\t") == header.count("\t") for line in lines if line.strip())
