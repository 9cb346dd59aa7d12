"""Reads the values of a call's arguments, which models write as JSON, as Python or in Gemma 4's notation."""

import json
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'
STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
UNCLOSED = r"""["'].*"""  # takes all the rest, or each escaped quote in it would start another search for an end
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True))


def json_at(text: str, at: int) -> tuple[Any, int]:
    """Return the JSON value that starts at a place, and where it ends. Its strings may hold raw newlines."""
    return json.JSONDecoder(strict=False).raw_decode(text, at)


def python_at(text: str, at: int) -> tuple[Any, int]:
    """Return the value of the keyword argument that starts at a place, and where it ends."""
    depth = 0
    for found in re.compile(rf"{STRING}|{UNCLOSED}|[][{{}},)]", re.DOTALL).finditer(text, at):
        if found[0] in (",", ")") and not depth:
            return python_value(text[at : found.start()]), found.start()
        depth += (found[0] in ("[", "{")) - (found[0] in ("]", "}"))
    raise ValueError("the argument never ends")


def python_value(text: str) -> Any:
    """Return the value of JSON or of a Python literal. Templates mix the two, even within one value."""

    def as_json(found: re.Match[str]) -> str:
        if found[1]:
            raise ValueError("a string never ends")
        return CONSTANTS.get(found[0]) or json.dumps(_unescaped(found[0][1:-1]))

    return json.loads(re.sub(rf"{STRING}|({UNCLOSED})|\b(?:True|False|None)\b", as_json, text, flags=re.DOTALL))


def gemma_value(text: str) -> Any:
    """Return a value whose keys are bare, and whose strings stand unescaped between two `GEMMA_QUOTE`s."""
    pieces = text.split(GEMMA_QUOTE)
    if len(pieces) % 2 == 0:
        raise ValueError("a string never ends")
    bare_key = re.compile(rf"{STRING}|(?<=[{{,])([^][{{}},:\"]+):|{UNCLOSED}", re.DOTALL)
    pieces[::2] = [
        bare_key.sub(lambda key: f'"{key[1].strip()}":' if key[1] else key[0], piece) for piece in pieces[::2]
    ]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return python_value("".join(pieces))


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else ESCAPES.get(found[1], found[0])

    text = re.sub(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[0-9a-fA-F]{6}|.)", character, text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as two halves
