"""Marks an answer against its reference, by one of the built-in tasks or by the user's function."""

import json
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Literal, NamedTuple

TaskName = Literal["exact", "contains", "number", "choice", "json"]
Marker = Callable[[str, str, str], bool]  # takes the prompt, the answer and the reference

# A hyphen after a word or a number is no minus sign, and a comma is part of a number only before three digits.
NUMBER = re.compile(r"((?<![\w)])-[$€£]?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
# The ways to name an option, the most explicit first. The last match of the first way that is used counts.
CHOICES = (
    r"(?i:answer|option|choice)\W*(?i:is|would be|:)\W*(?i:option\W*)?(?!I [a-z]|I')(?:([A-J])\b|([a-j])(?=[).]|$))",
    r"\\boxed\W*(?:text\W*)?([A-J])\b",
    r"\A\W*([A-Ja-j])(?:[).:\]*\n](?!\w\.)| - | is\b|\Z)",
    r"\(([A-J])\)|(?i:option)\W*([A-J])\b",
    r"\b(?!A [a-z]|I [a-z]|I')([A-J])\b",  # any capital but the article and the pronoun
)
FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


class Json(NamedTuple):
    """Holds a parsed value, so that `null` differs from text that did not parse."""

    value: Any


def folded(text: str) -> str | None:
    return text.strip().casefold() or None


def last_number(text: str) -> Decimal | None:
    found = NUMBER.findall(text.replace("{,}", ",").replace("\\$", "$").replace("\N{MINUS SIGN}", "-"))
    if not found:
        return None
    sign, digits = found[-1]
    return Decimal(sign[:1] + digits.replace(",", ""))


def chosen_letter(text: str) -> str | None:
    for pattern in CHOICES:
        if found := list(re.finditer(pattern, text.strip())):
            return "".join(found[-1].groups("")).upper()
    return None


def parsed_json(text: str) -> Json | None:
    for candidate in (text, *reversed(FENCE.findall(text))):
        try:
            return Json(json.loads(candidate))
        except (ValueError, RecursionError):
            continue
    return None


def same_value(one: Any, other: Any) -> bool:
    """Compare JSON values. 1 equals 1.0, and unlike in Python neither equals true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_value(one[key], other[key]) for key in one)
    if isinstance(one, list | Json) and type(one) is type(other):
        return len(one) == len(other) and all(map(same_value, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


class Task(NamedTuple):
    read: Callable[[str], Any]  # gives the part of a text that counts, or None if it has none
    matches: Callable[[Any, Any], bool]  # takes the answer's part and the reference's
    needs: str  # what `read` looks for, for messages


TASKS: dict[TaskName, Task] = {
    "exact": Task(folded, operator.eq, "text"),
    "contains": Task(folded, operator.contains, "text"),
    "number": Task(last_number, operator.eq, "a number"),
    "choice": Task(chosen_letter, operator.eq, "a lettered option"),
    "json": Task(parsed_json, same_value, "valid JSON"),
}


def check_task(value: Any) -> Any:
    """Validate `--task`."""
    if not callable(value) and str(value).strip().lower() not in TASKS:
        raise ValueError(f"{value!r} is not a task; use {', '.join(TASKS)}, or in Python a function")
    return value if callable(value) else str(value).strip().lower()


def is_right(task: TaskName | Marker, prompt: str, answer: str, reference: str) -> bool:
    if callable(task):
        return bool(task(prompt, answer, reference))
    given, wanted = map(TASKS[task].read, (answer, reference))
    return given is not None and wanted is not None and TASKS[task].matches(given, wanted)


def right_keys(answer: str, reference: str) -> dict[str, bool]:
    """Say for each key of the reference's JSON object whether the answer has the same value there."""
    given, wanted = (
        found.value if (found := parsed_json(text)) and isinstance(found.value, dict) else {}
        for text in (answer, reference)
    )
    return {key: key in given and same_value(given[key], value) for key, value in wanted.items()}
