"""A record, which is the unit of every split, and the shapes that one can take."""

import hashlib
import json
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from trimtab.data.chats import MOST_NESTING, Fields, fields_of, parse_turns, structured, text_of
from trimtab.errors import InputError
from trimtab.text.template import Message, Tools

MOST_RECORD_CHARACTERS = 4_000_000
CHATS = ("messages", "conversations", "conversation")
PAIRS = (
    *(("prompt", "response"), ("prompt", "completion"), ("question", "answer")),
    *(("instruction", "output"), ("instruction", "response")),
)
SHAPES = (*((name,) for name in CHATS), *PAIRS, ("text",), ("record",))
CURE = "give it text, messages, conversations, or a pair such as prompt and response; or name a field with --field."

Content = str | list[Message]


class NotData(InputError):
    """A file that is refused when it is named, and passed over with a note inside a folder."""


@dataclass(frozen=True)
class Record:
    content: Content
    domain: str
    origin: str  # the file and line, for messages
    tools: Tools | None = None
    split: str = ""  # as the record spells it

    @cached_property
    def content_key(self) -> str:
        """The hash of the text or the turns, which decides the record's split without a random generator."""
        return short_hash(json.dumps(self.content))

    @cached_property
    def key(self) -> str:
        """The hash of all that the model reads. It finds duplicates, and is stored with a calibrated model."""
        if self.tools and not isinstance(self.content, str):
            return short_hash(json.dumps([self.content, self.tools], default=str))
        return self.content_key

    def is_in(self, seen: Container[str]) -> bool:
        """Return whether stored keys list this record. Version 0.1.0 lists a chat with tools by `content_key`."""
        return self.key in seen or self.content_key in seen

    @property
    def characters(self) -> int:
        return len(self.content) if isinstance(self.content, str) else len(str(self.content)) + len(str(self.tools))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def too_large(origin: str) -> InputError:
    return InputError(f"{origin}: the record is over the limit of {MOST_RECORD_CHARACTERS:,} characters; split it.")


def too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: the record nests deeper than the limit of {MOST_NESTING} levels; flatten it.")


def known_names(names: Collection[str], field: str | None) -> int:
    """Return how many of the names make up a record's shape, or 0 if they make none."""
    present = {name.strip().lower() for name in names}
    shapes = [(field.strip().lower(),)] if field else SHAPES
    return max((len(shape) for shape in shapes if present.issuperset(shape)), default=0)


def parse_record(value: Any, domain: str, origin: str, field: str | None = None) -> Record:
    """Return the record that a value holds. Names match in any case; a bare string is a text, a bare list a chat."""
    _check_limits(value, origin)
    try:
        if not field and isinstance(value, str | list):
            value = {"text" if isinstance(value, str) else "messages": value}
        fields = fields_of(value, 'this is not a JSON object; write each record like {"text": "..."}.')
        if "record" in fields and known_names(fields.keys() - {"record"}, field) == 0 and field != "record":
            inner = structured(fields.pop("record"))
            fields |= fields_of(inner, '"record" is not an object; make it one.')
        content, tools = _content(fields, field), structured(fields.get("tools")) or None
        if not isinstance(content, str) and not isinstance(tools, list | None):
            raise InputError('"tools" is not a list; make it one.')
        domain = text_of(fields.get("domain", ""), "domain").strip() or domain
        return Record(content, domain, origin, tools, str(fields.get("split", "")).strip())
    except InputError as error:
        raise type(error)(f"{origin}: {error}") from None


def _content(fields: Fields, field: str | None) -> Content:
    if field:
        if (value := fields.get(field.strip().lower())) is None:
            raise NotData(f"--field {field}: the record has only {_listed(fields)}; name one of those.")
        turns = structured(value)
        is_chat = isinstance(value, list) or (isinstance(turns, list) and turns and isinstance(turns[0], dict))
        return _chat(fields, parse_turns(turns, field)) if is_chat else text_of(value, field)

    # A table has every column in every row, so a shape whose cells are all empty is not this row's.
    def given(*names: str) -> bool:
        return all(name in fields for name in names) and any(fields[name] != "" for name in names)

    readings: dict[str, Callable[[], list[Message]]] = {
        name: partial(parse_turns, structured(fields[name]), name) for name in CHATS if given(name)
    } or {" and ".join(pair): partial(_pair, fields, *pair) for pair in PAIRS if given(*pair)}
    chats = [read() for read in readings.values()]
    if any(chat != chats[0] for chat in chats):
        raise InputError(f"it is ambiguous whether {' or '.join(readings)} is meant; remove one, or use --field.")
    if chats:
        return _chat(fields, chats[0])
    if "text" in fields:
        return text_of(fields["text"], "text")
    if known_names(fields, None):
        return ""
    raise NotData(f"the record has {_listed(fields)}; {CURE}")


def _pair(fields: Fields, asked: str, answered: str) -> list[Message]:
    """Return a pair's turns, after its `history`. A `context` goes before the question and an `input` after it."""

    def turns(name: str, role: str, *parts: str) -> list[Message]:
        if isinstance(fields[name], list):
            return parse_turns(fields[name], name)
        texts = (text_of(fields.get(part, ""), part) for part in parts)
        return [Message(role=role, content="\n\n".join(filter(None, texts)))]

    history = structured(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError('"history" is not a list of [question, answer] pairs; make it one.')
    earlier = [
        Message(role=role, content=text_of(text, "history"))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return earlier + turns(asked, "user", "context", asked, "input") + turns(answered, "assistant", answered)


def _chat(fields: Fields, turns: list[Message]) -> list[Message]:
    if not any(turn["role"] == "assistant" for turn in turns):
        raise InputError('the chat has no "assistant" turn, and those are what is scored; add one, or use "text".')
    system = text_of(fields.get("system", ""), "system")
    return [Message(role="system", content=system), *turns] if system and turns[0]["role"] != "system" else turns


def _listed(fields: Fields) -> str:
    return ", ".join(repr(name[:40]) for name in list(fields)[:8]) or "no field with a value"


def _check_limits(value: Any, origin: str) -> None:
    level, size = [value], 0
    for _ in range(MOST_NESTING + 1):
        size += sum(len(one) if isinstance(one, str) else 1 for one in level)
        if size > MOST_RECORD_CHARACTERS:
            raise too_large(origin)
        lists = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [inner for members in lists for inner in members]):
            return
    raise too_deep(origin)
