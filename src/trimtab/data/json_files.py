"""Reads the values in JSON and JSON Lines files, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.data.columns import Columns, known_names
from trimtab.data.lines import read_lines, whole_lines
from trimtab.data.records import too_deep
from trimtab.errors import InputError
from trimtab.system.lfs import reject_lfs_pointer

MOST_JSON_CHARACTERS = 500_000_000  # a .json file is parsed in memory
NOT_SPACE = re.compile(r"\S")
OPENING = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')  # of an object, or of a list of them
KEY = re.compile(r'"([^"\n]{1,80})"\s*:')
EVENT_SYNTAX = re.compile(r"^(?:data: ?(?:\[DONE\])?|(?:event|id|retry)?:.*)", re.MULTILINE)

Values = Iterator[tuple[str, Any]]  # each after its origin, such as "chats.json, line 7"


def looks_like_json(top: list[str], columns: Columns) -> bool:
    """Return whether most of a file's first lines open an object, or they open one that has a record's fields."""
    text = "".join(top)
    if 2 * sum(bool(OPENING.match(line)) for line in top) > len(top):
        return True
    return bool(OPENING.match(text) and known_names(KEY.findall(text), columns))


def read_json_lines(path: Path, lines: Iterator[str], columns: Columns) -> Values:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    for number, line in enumerate(map(str.strip, whole_lines(path, lines)), 1):
        try:
            if line:
                yield f"{path}, line {number}", decoder.decode(line)
        except (ValueError, RecursionError) as error:
            raise _invalid(f"{path}, line {number}", error) from None


def read_json(path: Path, lines: Iterator[str], columns: Columns) -> Values:
    """Yield the records of a list, of an object that holds one such list, or that stand one after another."""
    for origin, value in _Document(path, _joined(path, lines, "save it as JSON Lines")).values():
        is_wrapper = isinstance(value, dict) and known_names(value, columns) < 1
        lists = {key: item for key, item in value.items() if _holds_records(item, columns)} if is_wrapper else {}
        if len(lists) > 1:
            names = ", ".join(map(repr, lists))
            raise InputError(f"{origin}: it is ambiguous which of {names} is meant; save each in its own file.")
        yield from lists.popitem()[1].located if lists else [(origin, value)]


def read_values(path: Path, encoding: str | None = None) -> Values:
    """Yield the values that stand one after another, in lists, or in server-sent events, whatever their fields."""
    if path.is_dir() or not path.exists():
        raise InputError(f"{path} is not a file; name one that holds JSON.")
    reject_lfs_pointer(path)
    return _Document(path, EVENT_SYNTAX.sub("", _joined(path, read_lines(path, encoding), "split it"))).values()


def _joined(path: Path, lines: Iterator[str], cure: str) -> str:
    kept = []
    size = 0
    for line in lines:
        size += len(line)
        if size > MOST_JSON_CHARACTERS:
            raise InputError(f"{path} is over the limit of {MOST_JSON_CHARACTERS:,} characters; {cure}.")
        kept.append(line)
    return "".join(kept).rstrip()


def _holds_records(value: Any, columns: Columns) -> bool:
    first = value[0] if isinstance(value, _List) and value else None
    return isinstance(first, dict) and known_names(first, columns) > 0


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    twice = next((key for key, value in pairs if fields[key] != value), None)
    if twice:
        raise ValueError(f"{twice[:40]!r} is there twice")
    return fields


def _invalid(origin: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(origin)
    problem = getattr(error, "msg", str(error))[:80].removesuffix(" at")
    if isinstance(error, json.JSONDecodeError):
        there = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        if there:
            problem += f" at {there!r}"
    return InputError(f"{origin}: not valid JSON ({problem}); correct the record, or remove it.")


class _List(list[Any]):
    located: list[tuple[str, Any]]  # each element after its origin


class _Document(json.JSONDecoder):
    """The standard decoder, which here also notes the line of each element of the outermost lists."""

    def __init__(self, path: Path, text: str) -> None:
        super().__init__(object_pairs_hook=_without_repeats)
        self._path = path
        self._text = text
        self._line = 1
        self._place = 0
        self._scan_element = self.scan_once  # type: ignore[has-type]
        self.parse_array = self._parse_list
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]  # C's ignores `parse_array`

    def values(self) -> Values:
        """Yield the top-level values, and in place of a list its elements."""
        end = 0
        while found := NOT_SPACE.search(self._text, end):
            origin = self._move_to(found.start())
            self._located = list[tuple[str, Any]]()
            try:
                value, end = self.raw_decode(self._text, found.start())
            except (ValueError, RecursionError) as error:
                if found[0] == "[":  # its first records show that the file is data, which a folder does not pass over
                    yield from self._located
                raise _invalid(self._move_to(getattr(error, "pos", self._place)), error) from None
            yield from value.located if isinstance(value, _List) else [(origin, value)]

    def _parse_list(self, start: tuple[str, int], _: object) -> tuple[_List, int]:
        def scan(text: str, place: int) -> Any:
            origin = self._move_to(place)
            value, end = self._scan_element(text, place)
            self._located.append((origin, value))
            return value, end

        self._located = []
        values, end = json.decoder.JSONArray(start, scan)  # type: ignore[attr-defined]
        elements = _List(values)
        elements.located = self._located
        return elements, end

    def _move_to(self, place: int) -> str:
        self._line += self._text.count("\n", self._place, place)
        self._place = place
        return f"{self._path}, line {self._line}"
