"""Reads records as trimtab 0.1 did. Its models list their calibration records by keys of that reading."""

from contextlib import suppress
from itertools import chain
from typing import Any

from trimtab.data.chats import Fields, text_of_parts
from trimtab.data.columns import ANY_COLUMNS, CONTEXTS, SYSTEMS, Columns
from trimtab.data.multiple_choice import is_option_name
from trimtab.errors import InputError


def fields_as_read(written: Fields, columns: Columns) -> Fields:
    """Return a record's fields without those that 0.1 ignored."""
    ignored = {*SYSTEMS[1:], *CONTEXTS[1:], "answerkey", *filter(is_option_name, written)}
    if {"question", "answer"} <= written.keys() or {"prompt", "completion"} <= written.keys():
        ignored.add("instruction")
    if columns != ANY_COLUMNS:
        ignored -= set(chain(*columns.shapes))
    return {name: run_together(value) for name, value in written.items() if name not in ignored}


def run_together(turns: Any) -> Any:
    """Return turns in which nothing parts a text's parts."""

    def joined(key: Any, value: Any) -> Any:
        if not isinstance(value, list) or str(key).lower() not in ("content", "value", "reasoning_content"):
            return value
        with suppress(InputError):
            return "".join(text_of_parts([part], key) for part in value)
        return value

    if not isinstance(turns, list):
        return turns
    return [
        {key: joined(key, value) for key, value in turn.items()} if isinstance(turn, dict) else turn for turn in turns
    ]
