"""Takes the tool calls out of an answer. What is not a whole call of a function that was offered stays text."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trimtab.text.call_formats import CALL_FORMATS, CallFormat, CallFormatName
from trimtab.text.chat import any_of
from trimtab.text.reasoning import settled
from trimtab.text.schemas import Types, cast

BARE = re.compile(r"\s*[\[{`]")  # an answer that starts so may be a call with no marker
MOST_OPENINGS = 1000  # that are tried in one answer, since each try may read all the rest of it

Functions = dict[str, list[str]]  # each one's parameters that are strings, since XML does not quote them


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class CallParser:
    def __init__(self, formats: Sequence[CallFormatName], functions: Mapping[str, Types]) -> None:
        """Read calls of these functions, in the first of the formats that fits."""
        self._formats = [CALL_FORMATS[name] for name in formats]
        self._functions = functions
        self._openings = {marker for format in self._formats for marker in (*format.wrappers, *format.heads)}
        self._opening = any_of(self._openings)

    def split(self, text: str) -> tuple[str, list[Call]]:
        """Return a finished answer's text and its calls."""
        found = self._split_at(text, 0) if BARE.match(text) else None
        if found:
            return found
        starts = [opening.start() for opening in self._opening.finditer(text)]
        for start, stop in zip(starts[:MOST_OPENINGS], [*starts[1:], len(text)], strict=False):
            found = self._split_at(text, start)
            if found:
                return found
            # This was meant as a call. A later one may be a part of it, or make no sense without it.
            if any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text[start:stop]) for name in self._functions):
                break
        return text, []

    def surely_text(self, text: str) -> str:
        """Return the start of an unfinished answer that no call can take, whatever follows."""
        if BARE.match(text):
            return ""
        found = self._opening.search(text)
        return settled(text, self._openings)[: found.start() if found else None].rstrip()

    def _split_at(self, text: str, start: int) -> tuple[str, list[Call]] | None:
        for format in self._formats:
            with suppress(ValueError, RecursionError):
                calls, after = self._read(format, text, start)
                return "\n".join(filter(None, (text[:start].rstrip(), after.strip()))), calls
        return None

    def _read(self, format: CallFormat, text: str, at: int) -> tuple[list[Call], str]:
        """Return the calls that start at a place, and the text after them."""
        before = re.compile(rf"(?:[\s;,]|```(?:json)?|{any_of(format.wrappers).pattern})*")
        after = re.compile(rf"(?:\s*{any_of(format.closers).pattern})*")
        calls: list[Call] = []
        while (start := before.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            found, end = format.read(text, start)
            calls += [self._checked(*call) for call in found]
            at = after.match(text, end).end()  # type: ignore[union-attr]
            # Text may follow a closing marker, unless it could hold another call, or the rest of this one.
            if at > end and calls and not BARE.match(text, at) and not self._has_markers(format, text, at):
                return calls, text[at:]
        if not calls:
            raise ValueError("no call")
        return calls, ""

    def _has_markers(self, format: CallFormat, text: str, at: int) -> bool:
        return bool(any_of([*self._openings, *format.closers, *format.inner]).search(text, at))

    def _checked(self, name: Any, arguments: Any) -> Call:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and name in self._functions and isinstance(arguments, dict)):
            raise ValueError("not a call")
        typed = {key: cast(value, self._functions[name].get(key, ())) for key, value in arguments.items()}
        # Encoding refuses half of a surrogate pair, which a client could not print.
        return Call(name, json.dumps(typed, ensure_ascii=False, allow_nan=False).encode().decode())


def qualified_name(namespace: str | None, name: str) -> str:
    """Return the one name by which a model knows a function of the Responses API. Every call format can spell it."""
    return f"{namespace}__{name}" if namespace else name
