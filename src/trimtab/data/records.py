"""A record, which is the unit of every split."""

import hashlib
import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from trimtab.data.chats import MOST_NESTING
from trimtab.data.images import Image, held_bytes
from trimtab.errors import InputError
from trimtab.text.template import Message, Tools, is_learnt

MOST_RECORD_CHARACTERS = 4_000_000
IMAGE_BYTES_PER_CHARACTER = 32  # in the size of a sample, which then holds a gigabyte of images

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
    own_answer: str | None = None  # the original's answer to `prompt`. It is no part of the keys
    passage: int | None = None  # its number in the document that `origin` names, if it was cut from running text
    group: str = ""  # the key that it shares with the records that it would give away; `groups.py` finds it
    unread: tuple[str, ...] = ()  # the names of its fields that look like a part of the prompt, and are none
    former_keys: tuple[str, ...] = ()  # where an earlier version read it otherwise
    images: Mapping[str, Image] = field(default_factory=dict)  # by the keys in the turns' marks

    @property
    def prompt(self) -> list[Message]:
        """Return the turns before a chat's last answer, or all if it ends on the user's. A text has none."""
        if isinstance(self.content, str):
            return []
        if self.content[-1]["role"] == "user":
            return self.content
        answers = [place for place, turn in enumerate(self.content) if turn["role"] == "assistant"]
        return self.content[: answers[-1]]

    @property
    def answer(self) -> Message | None:
        """Return the record's own answer to `prompt`, or None if it has none, a blank one or one of weight 0."""
        if isinstance(self.content, str) or self.prompt is self.content:
            return None
        turn = self.content[len(self.prompt)]
        return turn if _is_answer(turn) else None

    @property
    def reference(self) -> str | None:
        """Return the text of that answer."""
        return None if self.answer is None else self.answer["content"]

    @property
    def has_answers(self) -> bool:
        return not isinstance(self.content, str) and any(map(_is_answer, self.content))

    @cached_property
    def content_key(self) -> str:
        """The hash of the text or the turns, by which a sample is drawn without a random generator."""
        return short_hash(json.dumps(self._as_read))

    @cached_property
    def key(self) -> str:
        """The hash of all that the model reads. It finds duplicates, and a calibrated model stores it, signed."""
        if self.tools and not isinstance(self.content, str):
            return short_hash(json.dumps([self._as_read, self.tools], default=str))
        return self.content_key

    @property
    def _as_read(self) -> object:
        """The content without the turns' weights, which the model does not read."""
        if isinstance(self.content, str):
            return self.content
        return [{key: value for key, value in turn.items() if key != "weight"} for turn in self.content]

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of it and of its prompt alone. Format 1 may list a chat with tools by `content_key`."""
        return self.key, self.content_key, replace(self, content=self.prompt).key

    def is_in(self, seen: Container[str]) -> bool:
        """Return whether stored keys list this record, its prompt alone, or its group."""
        return any(key in seen for key in (*self.keys, *self.former_keys, self.group))

    @property
    def characters(self) -> int:
        if isinstance(self.content, str):
            return len(self.content)
        images = held_bytes(self.images.values()) // IMAGE_BYTES_PER_CHARACTER
        return len(str(self.content)) + len(str(self.tools)) + images


def _is_answer(turn: Message) -> bool:
    return is_learnt(turn) and bool(turn["content"].strip() or turn.get("tool_calls"))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def too_large(origin: str) -> InputError:
    return InputError(f"{origin}: the record is over the limit of {MOST_RECORD_CHARACTERS:,} characters; split it.")


def too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: the record nests deeper than the limit of {MOST_NESTING} levels; flatten it.")
