"""Reads the rows of CSV, TSV and Parquet files, and of hub datasets."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from trimtab.data.json_files import Values
from trimtab.data.lines import read_lines
from trimtab.data.records import MOST_RECORD_CHARACTERS, Columns, NotData, known_names, too_large
from trimtab.errors import InputError, needs_extra, reason
from trimtab.terminal import note

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"
HEADER_LINES = 20  # how far down the header is looked for
PARQUET_ROWS = 256
MOST_HUB_ROWS = 1_000_000
HUB_NAME = re.compile(r"hf:(?P<path>[^:@]+)(?::(?P<name>[^:@]+))?(?:@(?P<split>[^:@]+))?")


def read_delimited(path: Path, columns: Columns) -> Values:
    lines = read_lines(path)
    top = list(itertools.islice(lines, HEADER_LINES))
    if not "".join(top).strip():
        return
    place, delimiter = _find_header(top, path, columns)
    if above := [line for line in top[:place] if line.strip(DELIMITERS + '" \n')]:
        note(f"{path}: the header is on line {place + 1}, so {len(above)} line(s) above it are taken for a title.")
    rows = _rows(itertools.chain(top[place:], lines), delimiter, path, place)
    origin, header = next(rows)
    names = [name.strip().lower() for name in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{origin}: the column {twice!r} is there twice; rename one.")
    for origin, cells in rows:
        if [cell.strip().lower() for cell in cells] == names:
            note(f"{origin} repeats the header, and is left out.")
            continue
        if any(cell.strip() for cell in cells[len(names) :]) or any(names[len(cells) :]):
            raise InputError(
                f"{origin}: the row has {len(cells)} cells and the header {len(names)}; "
                f"put quotes around a cell that holds {delimiter!r} or a line end, and leave none out."
            )
        yield origin, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def read_parquet(path: Path, columns: Columns) -> Values:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    number = 0
    try:
        with ParquetFile(path) as file:
            for batch in file.iter_batches(PARQUET_ROWS):
                for row in batch.to_pylist():
                    yield f"{path}, row {(number := number + 1)}", row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}, row {number + 1}: not valid Parquet ({reason(error)}); save it again.") from None


def read_hub(name: str) -> Values:
    """Stream the rows of the hub dataset `hf:OWNER/NAME[:CONFIG][@SPLIT]`."""
    if not (parts := HUB_NAME.fullmatch(name)):
        raise InputError(f"{name} is not a dataset's name; write it like hf:openai/gsm8k:main@train.")
    with needs_extra("datasets"):
        import datasets
    try:
        rows = datasets.load_dataset(parts["path"], parts["name"], split=parts["split"] or "train", streaming=True)
        for number, row in enumerate(rows, 1):
            if number > MOST_HUB_ROWS:
                note(f"{name}: only its first {MOST_HUB_ROWS:,} rows are sampled. Downloaded files are read whole.")
                return
            yield f"{name}, row {number}", row
    except Exception as error:  # the library, the hub and its HTTP client share no narrower base
        raise InputError(
            f"{name} could not be read ({reason(error)}); "
            "check it against hf:OWNER/NAME:CONFIG@SPLIT, and your connection."
        ) from None


def _find_header(top: list[str], path: Path, columns: Columns) -> tuple[int, str]:
    """Return the line and the delimiter that give the most column names of a known shape; of equals, the first."""

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line[:10_000].strip("\n")], delimiter=delimiter, skipinitialspace=True), [])

    choices = [(place, delimiter) for place in range(len(top)) for delimiter in DELIMITERS]
    if "," in (columns.text or ""):  # under another delimiter, a whole header would pass for that one column
        choices = [
            (place, delimiter) for place, delimiter in choices if len(cells(top[place], delimiter)) > 1
        ] or choices
    place, delimiter = max(choices, key=lambda choice: known_names(cells(top[choice[0]], choice[1]), columns))
    header = cells(top[place], delimiter)
    known = known_names(header, columns)
    # A lone "text" under full rows is a cell of some other table.
    under_rows = 0 < known <= 1 < len(header) and any(
        sum(map(bool, cells(line, delimiter))) == len(header) for line in top[:place]
    )
    if not known or under_rows:
        first = next(number for number, line in enumerate(top) if line.strip())
        raise NotData(
            f"{path}, line {first + 1}: no known header is here ({top[first].strip()[:80]!r}); {columns.cure}"
        )
    return place, delimiter if len(header) > 1 else NO_DELIMITER


def _rows(lines: Iterator[str], delimiter: str, path: Path, skipped: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the rows that are not blank, each with the line on which it starts."""
    csv.field_size_limit(MOST_RECORD_CHARACTERS)
    first = next(lines)
    # Where the header has a space after its delimiters, so have the rows.
    spaced = f"{delimiter} " in first
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    origin = f"{path}, line {skipped + 1}"
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield origin, cells
            origin = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(origin) from None
        raise InputError(f'{origin}: its quotes do not pair up; quote the cell, and double each " in it.') from None
