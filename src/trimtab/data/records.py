"""A record, which is the unit of every split, and the shapes that one can take."""

import hashlib
import json
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from trimtab.data.chats import MOST_NESTING, Fields, fields_of, parse_turns, structured, text_of
from trimtab.errors import InputError
from trimtab.text.template import Message, Tools, is_learnt

MOST_RECORD_CHARACTERS = 4_000_000
CHATS = ("messages", "conversations", "conversation")
PAIRS = (
    *(("prompt", "response"), ("prompt", "completion"), ("question", "answer")),
    *(("instruction", "output"), ("instruction", "response")),
)
SHAPES = (*((name,) for name in CHATS), *PAIRS, ("text",), ("record",))
PROMPTS = ("prompt", "question", "instruction")
EXTRAS = ("system", "tools", "context", "input", "history", "domain", "split")  # what is read beside a shape
LONE_PROMPT = 0.5  # what a prompt with no answer counts for among known names, so that any whole shape comes first

Content = str | list[Message]


class NotData(InputError):
    """A file that is refused when it is named, and passed over with a note inside a folder."""


class Columns(NamedTuple):
    """The fields that the user named: one with a text or a chat, or those with the prompt and the answer."""

    text: str | None = None
    prompt: str | None = None
    answer: str | None = None

    @property
    def shapes(self) -> Sequence[tuple[str, ...]]:
        if self.text:
            return [(_plain(self.text),)]
        if not (self.prompt or self.answer):
            return SHAPES
        prompts = [self.prompt] if self.prompt else PROMPTS
        return [(_plain(prompt), *answer) for answer in self.answers or [()] for prompt in prompts]

    @property
    def answers(self) -> list[tuple[str, ...]]:
        """Return the ways to read `answer`: as one name, and else as several with commas between them."""
        if not self.answer:
            return []
        return list(dict.fromkeys([(_plain(self.answer),), tuple(map(_plain, self.answer.split(",")))]))

    def uses(self, name: str) -> bool:
        """Return whether a field of this name can be a part of a record."""
        return any(_plain(name) in names for names in (*self.shapes, *SHAPES, EXTRAS))

    @property
    def cure(self) -> str:
        """Return what to tell the user when a record lacks these fields."""
        if self.text and "," in self.text:
            prompt, answer = map(str.strip, self.text.split(",", 1))
            return f"--field takes one name; for two, give --prompt-field {prompt} --answer-field {answer}."
        flags = zip(("--field", "--prompt-field", "--answer-field"), self, strict=True)
        if named := " and ".join(f"{flag} {name!r}" for flag, name in flags if name):
            return f"with {named}, name only what is there."
        return (
            "name the columns with --prompt-field and --answer-field, or one of text with --field; "
            "or call them text, messages, or prompt and response."
        )


ANY_COLUMNS = Columns()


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
        is_blank = not (turn["content"].strip() or turn.get("tool_calls"))
        return turn if is_learnt(turn) and not is_blank else None

    @property
    def reference(self) -> str | None:
        """Return the text of that answer."""
        return None if self.answer is None else self.answer["content"]

    @property
    def has_answers(self) -> bool:
        return not isinstance(self.content, str) and any(map(is_learnt, self.content))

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

    def is_in(self, seen: Container[str]) -> bool:
        """Return whether stored keys list this record, its prompt alone, or its group.

        Format 1 may list a chat with tools by `content_key`.
        """
        keys = (self.key, self.content_key, replace(self, content=self.prompt).key, self.group)
        return any(key in seen for key in keys)

    @property
    def characters(self) -> int:
        return len(self.content) if isinstance(self.content, str) else len(str(self.content)) + len(str(self.tools))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def too_large(origin: str) -> InputError:
    return InputError(f"{origin}: the record is over the limit of {MOST_RECORD_CHARACTERS:,} characters; split it.")


def too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: the record nests deeper than the limit of {MOST_NESTING} levels; flatten it.")


def known_names(names: Collection[str], columns: Columns) -> float:
    """Return how many of the names make up a record's shape, or 0 if they make none."""
    present = set(map(_plain, names))
    alone = LONE_PROMPT if columns == ANY_COLUMNS and present.intersection(PROMPTS) else 0
    return max((len(shape) for shape in columns.shapes if present.issuperset(shape)), default=alone)


def _plain(name: str) -> str:
    return name.strip().lower()


def parse_record(value: Any, domain: str, origin: str, columns: Columns = ANY_COLUMNS) -> Record:
    """Return the record that a value holds. Names match in any case; a bare string is a text, a bare list a chat."""
    _check_limits(value, origin)
    try:
        if columns == ANY_COLUMNS and isinstance(value, str | list):
            value = {"text" if isinstance(value, str) else "messages": value}
        fields = fields_of(value, 'this is not a JSON object; write each record like {"text": "..."}.')
        if "record" in fields and known_names(fields.keys() - {"record"}, columns) < 1 and "record" not in columns:
            inner = structured(fields.pop("record"))
            fields |= fields_of(inner, '"record" is not an object; make it one.')
        present = set(map(_plain, map(str, value)))
        for name in present.intersection(chain(*columns.answers)):
            fields.setdefault(name, "")  # a null answer is a blank one
        if not known_names(fields, columns) and known_names(present, columns):
            return Record("", domain, origin)  # its text is null, as an empty cell's is in Parquet
        content, tools = _content(fields, columns), structured(fields.get("tools")) or None
        if not isinstance(content, str) and not isinstance(tools, list | None):
            raise InputError('"tools" is not a list; make it one.')
        domain = text_of(fields.get("domain", ""), "domain").strip() or domain
        return Record(content, domain, origin, tools, str(fields.get("split", "")).strip())
    except InputError as error:
        raise type(error)(f"{origin}: {error}") from None


def _content(fields: Fields, columns: Columns) -> Content:
    if columns != ANY_COLUMNS and not known_names(fields, columns):
        raise NotData(f"the record has only {_listed(fields)}; {columns.cure}")
    if columns.prompt or columns.answer:
        names = next(shape for shape in columns.shapes if fields.keys() >= set(shape))
        return _named_pair(fields, *names)
    if field := columns.text:
        turns = structured(value := fields[_plain(field)])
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
    if asked := next(filter(given, PROMPTS), None):
        return _chat(fields, _pair(fields, asked))
    if known_names(fields, columns):
        return ""
    raise NotData(f"the record has {_listed(fields)}; {columns.cure}")


def _named_pair(fields: Fields, asked: str, *answered: str) -> Content:
    """Return the turns of a prompt's field and any answer's. A usual prompt keeps its context, input and history.

    Several fields of answers make one JSON object.
    """
    if asked in PROMPTS or isinstance(fields[asked], list):
        turns = _pair({name: value for name, value in fields.items() if name not in answered}, asked)
    else:
        turns = [Message(role="user", content=_answer_text(fields[asked], asked))]
    if answered:
        answer = {name: fields[name] for name in answered} if len(answered) > 1 else fields[answered[0]]
        is_blank = all(fields[name] == "" for name in answered)
        turns.append(Message(role="assistant", content="" if is_blank else _answer_text(answer, answered[0])))
    return _chat(fields, turns) if any(turn["content"].strip() for turn in turns) else ""


def _answer_text(value: Any, name: str) -> str:
    """Return a field's text, or the JSON of a value that has structure."""
    is_json = isinstance(value, dict | list | bool)
    return text_of(json.dumps(value, ensure_ascii=False, default=str) if is_json else value, name)


def _pair(fields: Fields, asked: str, answered: str | None = None) -> list[Message]:
    """Return a pair's turns, after its `history`. A `context` goes before the question and an `input` after it."""

    def turns(name: str, role: str, *parts: str) -> list[Message]:
        if isinstance(fields[name], list):
            return parse_turns(fields[name], name)
        read = _answer_text if role == "assistant" else text_of
        texts = (read(fields.get(part, ""), part) for part in parts)
        return [Message(role=role, content="\n\n".join(filter(None, texts)))]

    history = structured(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError('"history" is not a list of [question, answer] pairs; make it one.')
    earlier = [
        Message(role=role, content=text_of(text, "history"))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    answer = turns(answered, "assistant", answered) if answered else []
    return earlier + turns(asked, "user", "context", asked, "input") + answer


def _chat(fields: Fields, turns: list[Message]) -> list[Message]:
    if not (turns and turns[-1]["role"] == "user") and not any(turn["role"] == "assistant" for turn in turns):
        raise InputError('the chat has no "assistant" turn, and does not end on a "user" turn to answer; add one.')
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
