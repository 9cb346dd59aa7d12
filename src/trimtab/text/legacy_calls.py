"""Finds tool calls as the servers did that wrote receipts before format 3. Those must verify, so it never changes."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trimtab.text.calls import Call
from trimtab.text.chat import any_of

Functions = dict[str, list[str]]  # each one's parameters that are strings, since XML does not quote them

MARKERS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
OPENINGS = (*MARKERS, "<function=", '{"name"', '[{"name"')
OPENING = re.compile(rf"\A\s*[\[{{`]|{any_of(OPENINGS).pattern}")
BETWEEN = re.compile(rf"(?:[\s;,]|```(?:json)?|</tool_call>|{any_of(MARKERS).pattern})*")
FUNCTION = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def split_calls(text: str, functions: Functions) -> tuple[str, list[Call]]:
    """Return the text before the calls, and the calls. What is not a whole call of a known function stays text."""
    run_end = 0
    for opening in OPENING.finditer(text) if functions else ():
        if opening.start() < run_end:  # every marker of a run leads to the same place, which held no call
            continue
        run_end = BETWEEN.match(text, opening.start()).end()  # type: ignore[union-attr]
        try:
            calls = list(_calls(text, opening.start(), functions))
            if calls:
                return text[: opening.start()].rstrip(), calls
        except (ValueError, RecursionError):
            continue
    return text, []


def _calls(text: str, at: int, functions: Functions) -> Iterator[Call]:
    while (at := BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        found = FUNCTION.match(text, at)
        if found:
            strings = functions.get(found[1], [])
            pairs = PARAMETER.findall(found[2])
            arguments = {name: value if name in strings else _parsed_if_json(value) for name, value in pairs}
            value = {"name": found[1], "arguments": arguments}
            at = found.end()
        else:
            value, at = json.JSONDecoder().raw_decode(text, at)
        yield from (_call(one, functions) for one in (value if isinstance(value, list) else [value]))


def _call(value: Any, functions: Functions) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"] in functions):
        raise ValueError("not a call")
    arguments = _parsed_if_json(value.get("arguments", value.get("parameters", {})))
    if not isinstance(arguments, dict):
        raise ValueError("not arguments")
    return Call(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _parsed_if_json(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value
