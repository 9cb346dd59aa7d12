"""The values in JSON and JSON Lines files, each with its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.data.lines import read_lines
from trimtab.data.records import known_names, too_deep
from trimtab.errors import InputError

MOST_JSON_CHARACTERS = 500_000_000  # a .json file is parsed in memory
SPACE = re.compile(r"\s*")
EVENT_SYNTAX = re.compile(r"^data: ?(?:\[DONE\])?", re.MULTILINE)

Values = Iterator[tuple[str, Any]]  # each with its origin


def read_json_lines(path: Path, field: str | None) -> Values:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            text = _Text(path, line, number)
            origin, value = text.value()
            if text.peek():
                raise InputError(f"{origin}: not valid JSON (more follows the record); put one whole record on a line.")
            yield origin, value


def read_json(path: Path, field: str | None) -> Values:
    """A list of records; an object that holds one such list; or records one after another."""
    text = _Text(path, _read_whole(path, "save it as JSON Lines"))
    while opening := text.peek():
        start = text.place
        if opening == "[":
            yield from text.elements()
            continue
        origin, value = text.value()
        if isinstance(value, dict) and not known_names(value, field) and (key := _list_key(value, origin, field)):
            found = re.compile(rf"{re.escape(json.dumps(key, ensure_ascii=False))}\s*:\s*(?=\[)").search(
                text.text, start
            )
            inner = _Text(path, text.text, place=found.end()).elements() if found else ()
            origins = (where for where, _ in inner)
            yield from ((next(origins, origin), element) for element in value[key])
        else:
            yield origin, value


def read_values(path: Path) -> Values:
    """Values one after another, in lists, or as server-sent events. None is looked into."""
    if path.is_dir() or not path.exists():
        raise InputError(f"{path} is not a file; name one that holds JSON.")
    text = _Text(path, EVENT_SYNTAX.sub("", _read_whole(path, "split it")))
    while opening := text.peek():
        yield from text.elements() if opening == "[" else [text.value()]


def _read_whole(path: Path, cure: str) -> str:
    lines, size = [], 0
    for line in read_lines(path, whole=False):
        if (size := size + len(line)) > MOST_JSON_CHARACTERS:
            raise InputError(f"{path} is over the limit of {MOST_JSON_CHARACTERS:,} characters; {cure}.")
        lines.append(line)
    return "".join(lines)


def _list_key(wrapper: dict[str, Any], origin: str, field: str | None) -> str | None:
    lists = {key: value for key, value in wrapper.items() if isinstance(value, list) and value}
    keys = [key for key, value in lists.items() if isinstance(value[0], dict) and known_names(value[0], field)]
    if len(keys) > 1:
        raise InputError(
            f"{origin}: it is ambiguous which of {', '.join(map(repr, keys))} is meant; save each in its own file."
        )
    return keys[0] if keys else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (twice := next((key for key, value in pairs if fields[key] != value), None)):
        raise ValueError(f"{twice[:40]!r} is there twice")
    return fields


class _Text:
    """JSON that is read one value at a time, which the standard parser does not do for a list's elements."""

    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def __init__(self, path: Path, text: str, line: int = 1, place: int = 0) -> None:
        self.path, self.text, self.place = path, text, place
        self._line, self._counted = line, 0

    def peek(self) -> str:
        self.place = SPACE.match(self.text, self.place).end()  # type: ignore[union-attr]
        return self.text[self.place : self.place + 1]

    def value(self) -> tuple[str, Any]:
        self.peek()
        origin = self._origin(self.place)
        try:
            value, self.place = self.decoder.raw_decode(self.text, self.place)
        except RecursionError:
            raise too_deep(origin) from None
        except json.JSONDecodeError as error:
            raise self._broken(min(error.pos, len(self.text.rstrip())), error.msg.removesuffix(" at")) from None
        except ValueError as error:
            raise self._broken(self.place, str(error)[:80]) from None
        return origin, value

    def elements(self) -> Values:
        self.place += 1
        more = self.peek() != "]"
        while more:
            yield self.value()
            if (following := self.peek()) not in (",", "]"):
                raise self._broken(self.place, "a comma or ] is missing")
            more = following == ","
            self.place += more
        self.place += 1

    def _origin(self, place: int) -> str:
        self._line += self.text.count("\n", self._counted, place)
        self._counted = place
        return f"{self.path}, line {self._line}"

    def _broken(self, place: int, problem: str) -> InputError:
        return InputError(f"{self._origin(place)}: not valid JSON ({problem}); mend the record, or remove it.")
