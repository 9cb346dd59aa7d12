"""Marks an answer against its reference, by one of the built-in tasks."""

import json
import operator
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from trimtab.data.chats import parse_call
from trimtab.data.near_duplicates import UNSPACED
from trimtab.errors import InputError
from trimtab.evaluate.choices import chosen_letters
from trimtab.evaluate.numbers import last_number, same_number
from trimtab.evaluate.tool_calls import Calls, read_calls
from trimtab.text.reasoning import without_reasoning

FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
SPACED_LETTER = rf"[^\W{UNSPACED}]"


class Json(NamedTuple):
    """Holds a parsed value, so that `null` differs from text that did not parse."""

    value: Any


def folded(text: str) -> str | None:
    """Return text without its case, its form of Unicode, its kind of line end, outer spaces and a last full stop."""
    lines = unicodedata.normalize("NFC", text.casefold()).strip().splitlines()
    text = "\n".join(line.rstrip() for line in lines)
    return text.removesuffix(".").removesuffix("。") or text or None


def contains_words(text: str, part: str) -> bool:
    """Say whether the text holds the part, and not inside a longer word or number."""
    pattern = re.escape(part)
    if re.match(SPACED_LETTER, part[0]):
        pattern = rf"(?<!{SPACED_LETTER}){pattern}"
    if re.match(SPACED_LETTER, part[-1]):
        pattern = rf"{pattern}(?!{SPACED_LETTER})"
    if part[0].isdigit():
        pattern = rf"(?<!\d[.,/:])(?<!(?<!\w)-){pattern}"
    if part[-1].isdigit():
        pattern = rf"{pattern}(?![.,/:]\d)"
    return bool(re.search(pattern, text))


def parsed_json(text: str) -> Json | None:
    for candidate in (text, *reversed(FENCE.findall(text))):
        try:
            return Json(json.loads(candidate))
        except (ValueError, RecursionError):
            continue
    return None


def same_value(first: Any, second: Any) -> bool:
    """Compare JSON values. 1 equals 1.0, and unlike in Python neither equals true."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_value(first[key], second[key]) for key in first)
    if isinstance(first, list | Json) and type(first) is type(second):
        return len(first) == len(second) and all(map(same_value, first, second))
    if isinstance(first, str) and isinstance(second, str):
        return _composed(first) == _composed(second)
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n")


def same_calls(given: Calls, wanted: Calls) -> bool:
    """Compare calls by their names and arguments. The calls of one turn run side by side, so their order is free."""
    unmatched = list(wanted)
    for call in given:
        place = next((place for place, other in enumerate(unmatched) if same_value(call, other)), None)
        if place is None:
            return False
        del unmatched[place]
    return not unmatched


class MarkingRule(NamedTuple):
    read: Callable[[str], Any]  # gives the part of a text that counts, or None if it has none
    matches: Callable[[Any, Any], bool]  # takes the answer's part and the reference's
    needs: str  # what `read` looks for, for messages


RULES = {
    "exact": MarkingRule(folded, operator.eq, "text"),
    "contains": MarkingRule(folded, contains_words, "text"),
    "number": MarkingRule(last_number, same_number, "a number"),
    "choice": MarkingRule(chosen_letters, operator.eq, "a lettered option"),
    "json": MarkingRule(parsed_json, same_value, "valid JSON"),
    "tool": MarkingRule(read_calls, same_calls, "tool calls"),
}


def mark(task: str, answer: str | Calls, reference: str | Calls) -> bool:
    """Say whether an answer is right under `--task exact`, `contains`, `number`, `choice`, `json` or `tool`.

    Reasoning is taken out of both. Under `tool`, each may be a model's text, or a list of OpenAI's `tool_calls`.
    """
    if task not in RULES:
        raise InputError(f"{task!r} is not a task that marks by a rule; use {', '.join(RULES)}.")
    return is_right(task, _as_text(task, answer), _as_text(task, reference))


def _as_text(task: str, answer: str | Calls) -> str:
    if isinstance(answer, str):
        return without_reasoning(answer)
    return json.dumps([parse_call(call) for call in answer] if task == "tool" else answer)


def is_right(task: str, answer: str, reference: str) -> bool:
    rule = RULES[task]
    given = rule.read(answer)
    wanted = rule.read(reference)
    return given is not None and wanted is not None and rule.matches(given, wanted)


def right_keys(answer: str, reference: str) -> dict[str, bool]:
    """Say for each key of the reference's JSON object whether the answer has the same value there."""
    given = _json_object(answer)
    return {key: key in given and same_value(given[key], value) for key, value in _json_object(reference).items()}


def _json_object(text: str) -> dict[str, Any]:
    found = parsed_json(text)
    return found.value if found and isinstance(found.value, dict) else {}
