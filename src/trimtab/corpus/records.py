"""A record, which is the unit of every split, and the JSON shapes that one can take."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trimtab.errors import InputError
from trimtab.text.template import Message

PAIRS = (("prompt", "response"), ("question", "answer"))


@dataclass(frozen=True)
class Record:
    content: str | list[Message]
    domain: str
    origin: str  # the file and line, for messages

    @cached_property
    def key(self) -> str:
        """A hash of the content. It finds duplicates and orders records without a random generator."""
        return hashlib.sha256(json.dumps(self.content).encode()).hexdigest()[:16]


def parse_record(fields: Any, domain: str, origin: str) -> Record:
    try:
        if not isinstance(fields, dict):
            raise InputError('this is not a JSON object; write each record like {"text": "..."}.')
        if fields.get("domain") is not None:
            domain = _text(fields, "domain")
        return Record(_content(fields), domain, origin)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _content(fields: dict[str, Any]) -> str | list[Message]:
    if fields.get("messages") is not None:
        return _messages(fields["messages"])
    for asked, answered in PAIRS:
        if fields.get(asked) is not None and answered in fields:
            return [
                Message(role="user", content=_text(fields, asked)),
                Message(role="assistant", content=_text(fields, answered)),
            ]
    if "text" in fields:
        return _text(fields, "text")
    found = ", ".join(map(repr, list(fields)[:8])) or "no field"
    raise InputError(f"the record has {found}; give it text, messages, prompt and response, or question and answer.")


def _messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError('"messages" is not a list of turns; write each like {"role": "user", "content": "..."}.')
    messages = [Message(role=_text(turn, "role"), content=_text(turn, "content")) for turn in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise InputError('the chat has no "assistant" turn, and those are what is scored; add one, or use "text".')
    return messages


def _text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise InputError(f'"{name}" is missing or not a string; make it one.')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f'"{name}" holds half of a surrogate pair; remove or complete it.') from None
    return value
