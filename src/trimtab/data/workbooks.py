"""Reads the rows of an Excel workbook's sheets."""

import datetime
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trimtab.data.columns import Columns, known_names
from trimtab.data.json_files import Values
from trimtab.data.records import NotData
from trimtab.data.tables import HEADER_LINES, Rows, is_header, under_header
from trimtab.errors import InputError, reason
from trimtab.system.terminal import note


def read_workbook(path: Path, columns: Columns) -> Values:
    """Yield the rows of each visible sheet that has a header with a record's names."""
    passed_over = []
    has_table = False
    for title, rows in _sheets(path):
        top = list(islice(rows, HEADER_LINES))
        if not top:
            continue
        cells = [row for _, row in top]
        place = max(range(len(top)), key=lambda place: known_names(cells[place], columns))
        if not is_header(cells[place], cells[:place], columns):
            passed_over.append(f"{title!r} starts with {', '.join(filter(None, cells[0]))[:80]!r}")
            continue
        if place:
            note(f"{top[place][0]} is the header, so {place} row(s) above it are taken for a title.")
        has_table = True
        yield from under_header(chain(top[place:], rows))
    if passed_over and not has_table:
        raise NotData(f"{path}: no sheet has a known header ({passed_over[0]}); {columns.cure}")
    if passed_over:
        note(f"{path}: left out {len(passed_over)} sheet(s) with no known header; {passed_over[0]}.")


def _sheets(path: Path) -> Iterator[tuple[str, Rows]]:
    import openpyxl

    with path.open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no cells
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        except Exception as error:  # zip, XML and the library itself share no narrower base
            raise _damaged(path, error) from None
        for sheet in workbook.worksheets:
            if sheet.sheet_state == "visible":
                yield sheet.title, _rows(path, sheet)


def _rows(path: Path, sheet: Any) -> Rows:
    """Yield the rows that are not blank."""
    sheet.reset_dimensions()  # some programs state too few rows
    try:
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = list(map(_cell_text, values))
            if "".join(cells).strip():
                yield f"{path}, sheet {sheet.title!r}, row {number}", cells
    except Exception as error:
        raise _damaged(path, error) from None


def _cell_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel shows
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is not a sound workbook ({reason(error)}); save it again as .xlsx, with no password.")
