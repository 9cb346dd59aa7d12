"""Reads the rows of CSV and TSV files, and of hub datasets.

The header's names choose the delimiter. `csv.Sniffer` and CleverCSV go by the cells, where prose misleads them.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from trimtab.data.columns import ANY_COLUMNS, Columns, known_names, plain
from trimtab.data.json_files import Values
from trimtab.data.lines import whole_lines
from trimtab.data.parquet import without_filling
from trimtab.data.records import MOST_RECORD_CHARACTERS, NotData, too_large
from trimtab.data.tsv import quoted_rows, tsv_rows
from trimtab.errors import InputError, needs_extra, reason
from trimtab.system.terminal import note

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"
HEADER_LINES = 20  # how far down the header is looked for
MOST_HUB_ROWS = 1_000_000
HUB_NAME = re.compile(r"hf:(?P<path>[^:@]+)(?::(?P<name>[^:@]+))?(?:@(?P<split>[^:@]+))?")

Rows = Iterator[tuple[str, list[str]]]  # each row's cells after its origin


def looks_like_table(top: list[str], columns: Columns) -> bool:
    """Return whether a file's first lines have a header with a record's names, and prose could not pass for it."""

    def has_names(place: int, delimiter: str) -> bool:
        names = _cells(top[place], delimiter)
        row = _cells(top[place + 1], delimiter)
        known = known_names(names, columns) if min(len(names), len(row)) > 1 else 0
        return known > 0 if delimiter == "\t" else not place and (known > 1 or (known > 0 and columns != ANY_COLUMNS))

    return any(has_names(place, delimiter) for place in range(len(top) - 1) for delimiter in DELIMITERS)


def read_delimited(path: Path, lines: Iterator[str], columns: Columns) -> Values:
    lines = whole_lines(path, lines)
    top = list(itertools.islice(lines, HEADER_LINES))
    if not "".join(top).strip():
        return
    place, delimiter = _find_header(top, path, columns)
    above = [line for line in top[:place] if line.strip(DELIMITERS + '" \n')]
    if above:
        note(f"{path}: the header is on line {place + 1}, so {len(above)} line(s) above it are taken for a title.")
    yield from under_header(_rows(itertools.chain(top[place:], lines), delimiter, path, place), delimiter)


def under_header(rows: Rows, delimiter: str | None = None) -> Values:
    """Yield each row's cells by the names in the first. Where a delimiter parted them, their number must be right."""
    origin, header = next(rows)
    names = list(map(plain, header))
    twice = next((name for name in names if name and names.count(name) > 1), None)
    if twice:
        raise InputError(f"{origin}: the column {twice!r} is there twice; rename one.")
    for origin, cells in rows:
        if list(map(plain, cells)) == names:
            note(f"{origin} repeats the header, and is left out.")
            continue
        if delimiter and (any(cell.strip() for cell in cells[len(names) :]) or any(names[len(cells) :])):
            raise InputError(
                f"{origin}: the row has {len(cells)} cells and the header {len(names)}; "
                f"put quotes around a cell that holds {delimiter!r} or a line end, and leave none out."
            )
        yield origin, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}


def is_header(cells: list[str], above: list[list[str]], columns: Columns) -> bool:
    """Say whether a row has a record's names. A lone "text" under full rows is a cell of some other table."""
    known = known_names(cells, columns)
    is_under_rows = len(cells) > 1 and any(sum(map(bool, row)) == len(cells) for row in above)
    return known > 1 or (known > 0 and not is_under_rows)


def read_hub(name: str) -> Values:
    """Stream the rows of the hub dataset `hf:OWNER/NAME[:CONFIG][@SPLIT]`."""
    parts = HUB_NAME.fullmatch(name)
    if not parts:
        raise InputError(f"{name} is not a dataset's name; write it like hf:openai/gsm8k:main@train.")
    with needs_extra("datasets"):
        import datasets
    try:
        rows = datasets.load_dataset(parts["path"], parts["name"], split=parts["split"] or "train", streaming=True)
        for number, row in enumerate(rows, 1):
            if number > MOST_HUB_ROWS:
                note(f"{name}: only its first {MOST_HUB_ROWS:,} rows are sampled. Downloaded files are read whole.")
                return
            yield f"{name}, row {number}", without_filling(row)
    except Exception as error:  # the library, the hub and its HTTP client share no narrower base
        raise InputError(
            f"{name} could not be read ({reason(error)}); "
            "check it against hf:OWNER/NAME:CONFIG@SPLIT, and your connection."
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000].strip("\n")], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(top: list[str], path: Path, columns: Columns) -> tuple[int, str]:
    """Return the line and the delimiter that give the most column names of a known shape; of equals, the first."""
    choices = [(place, delimiter) for place in range(len(top)) for delimiter in DELIMITERS]
    if "," in (columns.text or ""):  # under another delimiter, a whole header would pass for that one column
        choices = [
            (place, delimiter) for place, delimiter in choices if len(_cells(top[place], delimiter)) > 1
        ] or choices
    place, delimiter = max(choices, key=lambda choice: known_names(_cells(top[choice[0]], choice[1]), columns))
    header = _cells(top[place], delimiter)
    if not is_header(header, [_cells(line, delimiter) for line in top[:place]], columns):
        first = next(number for number, line in enumerate(top) if line.strip())
        raise NotData(
            f"{path}, line {first + 1}: no known header is here ({top[first].strip()[:80]!r}); {columns.cure}"
        )
    return place, delimiter if len(header) > 1 else NO_DELIMITER


def _rows(lines: Iterator[str], delimiter: str, path: Path, skipped: int) -> Rows:
    """Yield the rows that are not blank, each with the line on which it starts."""
    csv.field_size_limit(MOST_RECORD_CHARACTERS)
    is_tsv = delimiter == "\t" or (delimiter == NO_DELIMITER and ".tsv" in map(str.lower, path.suffixes))
    rows = tsv_rows(lines, delimiter, skipped + 1, path) if is_tsv else quoted_rows(lines, delimiter, skipped + 1)
    origin = f"{path}, line {skipped + 1}"
    try:
        for last, cells in rows:
            if "".join(cells).strip():
                yield origin, cells
            origin = f"{path}, line {last + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(origin) from None
        raise InputError(f'{origin}: its quotes do not pair up; quote the cell, and double each " in it.') from None
