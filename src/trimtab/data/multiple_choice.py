"""Reads a multiple-choice question's options, from a column each or from one field."""

import re
from collections import defaultdict
from string import ascii_uppercase as LETTERS
from typing import Any

from trimtab.data.chats import Fields, fields_of, structured, text_of
from trimtab.errors import InputError

LISTS = ("choices", "options")
COLUMN = re.compile(r"(?P<stem>(?:option|choice|answer)[ _]?|(?=[a-j]))(?P<label>[a-j1-9])")
ALREADY_LABELLED = re.compile(r"\(?[A-Z][.):] ?")


def is_option_name(name: str) -> bool:
    return name in LISTS or bool(COLUMN.fullmatch(name))


def options_text(fields: Fields, question: str) -> str:
    """Return the options a line each, or nothing if the record has none, or its question is blank or lists them."""
    if not question.strip():
        return ""
    options = _options(fields)
    if not options:  # a cell may hold them in any form, as pandas' ['a' 'b'] does
        return next((fields[name] for name in LISTS if isinstance(fields.get(name), str)), "")
    if all(re.search(rf"\b{re.escape(label)}\W+{re.escape(text)}", question) for label, text in options.items()):
        return ""
    return "\n".join(f"{label}. {text}" for label, text in options.items())


def labelled_answer(fields: Fields, answer: Any) -> Any:
    """Return the letter of an answer that counts the options from 0, as MMLU's does, and any other as it is."""
    if not re.fullmatch(r"\d{1,2}", str(answer)):
        return answer
    options = _options(fields)
    if not options or str(answer) in options:
        return answer
    listed = next((fields[name] for name in LISTS if name in fields), None)
    if isinstance(listed, list) and answer in listed:  # of the same type, so it is no index
        return answer
    labels = list(options)
    indexed = labels[int(answer)] if int(answer) < len(labels) else None
    spelt = [label for label, text in options.items() if isinstance(answer, str) and text == answer]
    if spelt and not indexed:
        return answer
    if not indexed or spelt not in ([], [indexed]):
        raise InputError(f"it is ambiguous which option the answer {answer} is; write the answers as letters.")
    return indexed


def _options(fields: Fields) -> dict[str, str]:
    """Return the options' texts by their labels."""
    for name in LISTS:
        listed = structured(fields.get(name))
        if isinstance(listed, dict | list):
            return {str(label): _text(text, name) for label, text in _labelled(listed) if text not in (None, "")}
    by_stem: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in sorted(fields):
        if found := COLUMN.fullmatch(name):
            by_stem[found["stem"]][found["label"].upper()] = fields[name]
    for stem, cells in by_stem.items():
        if list(cells)[:2] in (["A", "B"], ["1", "2"]):
            return {label: _text(cell, stem + label) for label, cell in cells.items() if cell != ""}
    return {}


def _labelled(listed: dict[str, Any] | list[Any]) -> list[tuple[Any, Any]]:
    if isinstance(listed, dict):
        if isinstance(listed.get("label"), list) and isinstance(listed.get("text"), list):  # as in ARC
            return list(zip(listed["label"], listed["text"], strict=False))
        return list(listed.items())
    if len(listed) > len(LETTERS):
        return list(enumerate(listed))
    if all(isinstance(option, str) and ALREADY_LABELLED.match(option) for option in listed):
        own = [option.lstrip("(")[0] for option in listed]
        if own == list(LETTERS[: len(own)]):
            listed = [ALREADY_LABELLED.sub("", option, count=1) for option in listed]
    objects = [fields_of(option, "") if isinstance(option, dict) else {"text": option} for option in listed]
    return [(option.get("label", letter), option.get("text")) for letter, option in zip(LETTERS, objects, strict=False)]


def _text(cell: Any, name: str) -> str:
    return str(cell) if isinstance(cell, bool) else text_of(cell, name)
