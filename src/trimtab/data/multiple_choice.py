"""Reads a multiple-choice question's options, from a column each or from one field."""

import ast
import re
from collections import defaultdict
from contextlib import suppress
from string import ascii_uppercase as LETTERS
from typing import Any

from trimtab.data.chats import Fields, fields_of, structured, text_of
from trimtab.errors import InputError

LISTS = ("choices", "options")
COLUMN = re.compile(r"(?P<stem>(?:option|choice|op)[ _]?|(?=[a-z]))(?P<label>[a-z]|\d{1,2})")
LABEL = re.compile(r"\(?([A-Z])[.):] ?")
PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


def is_option_name(name: str) -> bool:
    return name in LISTS or bool(COLUMN.fullmatch(name))


def options_text(fields: Fields, question: str) -> str:
    """Return the options a line each, or nothing if the record has none, or its question is blank or lists them."""
    options = _listed_options(fields) or _column_options(fields)
    is_listed = all(re.search(rf"\b\w{{1,2}}[.):] ?{re.escape(text)}", question) for text in options.values())
    if is_listed or not question.strip():
        return ""
    return "\n".join(f"{label}. {text}" for label, text in options.items())


def labelled_answer(fields: Fields, question: str, answer: Any) -> Any:
    """Return the letter of an answer that counts a list of options from 0, as MMLU's does, and any other as it is."""
    number = re.fullmatch(r"(\d{1,2})(?:\.0)?", str(answer))
    options = _listed_options(fields) if number else {}
    if not number or not all(f"{label}. {text}" in question for label, text in options.items()):
        return answer
    labels = list(options)
    index = int(number[1])
    if not labels or labels[0] != "A":
        return answer

    # The number may instead be an option's own text. A JSON integer beside MMLU's list of strings is not.
    spelt = [label for label, text in options.items() if text == number[1]]
    choices = fields.get("choices")
    is_index = isinstance(answer, int) and isinstance(choices, list) and answer not in choices
    is_cell = any(isinstance(fields.get(name), str) for name in LISTS)
    if spelt and (index >= len(labels) or not (is_index or is_cell)):
        return answer
    if index >= len(labels) or (is_cell and spelt not in ([], [labels[index]])):
        raise InputError(f"it is ambiguous which option the answer {answer} is; write the answers as letters.")
    return labels[index]


def _listed_options(fields: Fields) -> dict[str, str]:
    """Return the texts by their labels."""
    for name in LISTS:
        labelled = _labelled(_as_list(fields.get(name)))
        if labelled:
            return {str(label): _text(text, name) for label, text in labelled if text not in (None, "")}
    return {}


def _column_options(fields: Fields) -> dict[str, str]:
    by_stem: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in sorted(fields, key=lambda name: (len(name), name)):
        found = COLUMN.fullmatch(name)
        if found:
            by_stem[found["stem"]][found["label"].upper()] = fields[name]
    for stem, cells in by_stem.items():
        if not stem:  # columns such as x and y are not options, and a and b alone may be a sum's terms
            cells = {label: cells[label] for label, letter in zip(cells, LETTERS, strict=False) if label == letter}
        has_answer = any(value in ("A", "B") for name, value in fields.items() if not is_option_name(name))
        if list(cells)[:2] in (["A", "B"], ["0", "1"], ["1", "2"]) and (stem or len(cells) > 2 or has_answer):
            return {label: _text(cell, stem + label) for label, cell in cells.items() if cell != ""}
    return {}


def _as_list(cell: Any) -> Any:
    """Parse JSON, or strings as pandas saves a list of them in a table."""
    value = structured(cell)
    if isinstance(value, str) and re.fullmatch(r"\[[\s,]*\]", PYTHON_STRING.sub("", value)):
        with suppress(SyntaxError, ValueError):
            return list(map(ast.literal_eval, PYTHON_STRING.findall(value)))
    return value


def _labelled(listed: Any) -> list[tuple[Any, Any]]:
    if isinstance(listed, dict):
        if isinstance(listed.get("label"), list) and isinstance(listed.get("text"), list):  # as in ARC
            return list(zip(listed["label"], listed["text"], strict=False))
        return list(listed.items()) if all(len(str(label)) <= 2 for label in listed) else []  # or they are settings
    if not isinstance(listed, list):
        return []
    if len(listed) > len(LETTERS):
        return list(enumerate(listed))
    own = [LABEL.match(option) if isinstance(option, str) else None for option in listed]
    if all(found and found[1] == letter for found, letter in zip(own, LETTERS, strict=False)):
        listed = [LABEL.sub("", option, count=1) for option in listed]
    objects = [fields_of(option, "") if isinstance(option, dict) else {"text": option} for option in listed]
    return [
        (option.get("label", option.get("key", letter)), option.get("text", option.get("value")))
        for letter, option in zip(LETTERS, objects, strict=False)
    ]


def _text(cell: Any, name: str) -> str:
    return str(cell) if isinstance(cell, bool) else text_of(cell, name)
