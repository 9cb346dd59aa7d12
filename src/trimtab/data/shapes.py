"""Reads a record from a value of any of the shapes that one can take."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from trimtab.data import legacy
from trimtab.data.api_logs import as_chat
from trimtab.data.chats import (
    MOST_NESTING,
    Fields,
    fields_of,
    parse_turns,
    structured,
    text_of,
    text_of_parts,
)
from trimtab.data.columns import (
    ANY_COLUMNS,
    CHATS,
    PAIRS,
    PROMPT_LIKE,
    PROMPTS,
    REQUESTS,
    SYSTEMS,
    Columns,
    known_names,
    plain,
)
from trimtab.data.images import COLUMNS as IMAGE_COLUMNS
from trimtab.data.images import ImageReader
from trimtab.data.multiple_choice import is_option_name, labelled_answer, options_text
from trimtab.data.records import MOST_RECORD_CHARACTERS, Content, NotData, Record, too_deep, too_large
from trimtab.errors import InputError
from trimtab.text.template import Message


def parse_record(
    value: Any, domain: str, origin: str, columns: Columns = ANY_COLUMNS, images: ImageReader | None = None
) -> Record:
    """Return the record that a value holds. Names match in any case; a bare string is a text, a bare list a chat."""
    _check_limits(value, origin)
    try:
        if images:
            value = images.without_parts(value)
        if columns == ANY_COLUMNS and isinstance(value, str | list):
            value = {"text" if isinstance(value, str) else "messages": value}
        written = _fields(value, columns)
        fields = as_chat(written) if columns == ANY_COLUMNS else written
        if not known_names(fields, columns) and known_names(list(map(str, value)), columns):
            return Record("", domain, origin)  # its text is null, as an empty cell's is in Parquet
        content = _content(fields, columns)
        tools = structured(fields.get("tools")) or None
        if not isinstance(content, str) and not isinstance(tools, list | None):
            raise InputError('"tools" is not a list; make it one.')
        record = Record(
            content,
            domain=text_of(fields.get("domain", ""), "domain").strip() or domain,
            origin=origin,
            tools=list(map(structured, tools)) if isinstance(tools, list) else tools,
            split=str(fields.get("split", "")).strip(),
            unread=_unread(fields, content),
            former_keys=_former_keys(written, columns, tools),
        )
        return _with_images(record, images) if images else record
    except InputError as error:
        raise type(error)(f"{origin}: {error}") from None


def _with_images(record: Record, reader: ImageReader) -> Record:
    """A model may have been calibrated on the record without its column of images."""
    if isinstance(record.content, str):
        return record
    turns = reader.with_listed(record.content)
    if not reader.images:
        return record
    unread = tuple(name for name in record.unread if name not in IMAGE_COLUMNS)
    former_keys = record.former_keys + record.keys
    return replace(record, content=turns, images=reader.images, unread=unread, former_keys=former_keys)


def _fields(value: Any, columns: Columns) -> Fields:
    fields = fields_of(value, 'this is not a JSON object; write each record like {"text": "..."}.')
    if "record" in fields and known_names(fields.keys() - {"record"}, columns) < 1 and "record" not in columns:
        inner = structured(fields.pop("record"))
        fields |= fields_of(inner, '"record" is not an object; make it one.')
    if "answer" in fields and columns == ANY_COLUMNS:
        fields.pop("answerkey", None)
    for name in set(map(plain, map(str, value))).intersection(chain(*columns.answers)):
        fields.setdefault(name, "")  # a null answer is a blank one
    return fields


def _content(fields: Fields, columns: Columns) -> Content:
    if columns != ANY_COLUMNS and not known_names(fields, columns):
        raise NotData(f"the record has only {_listed(fields)}; {columns.cure}")
    if columns.prompt or columns.answer:
        names = next(shape for shape in columns.shapes if fields.keys() >= set(shape))
        return _named_pair(fields, *names)
    if columns.text:
        value = fields[plain(columns.text)]
        turns = structured(value)
        is_chat = isinstance(value, list) or (isinstance(turns, list) and turns and isinstance(turns[0], dict))
        return _chat(fields, parse_turns(turns, columns.text)) if is_chat else text_of(value, columns.text)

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
    asked = next(filter(given, PROMPTS), None)
    if asked:
        return _chat(fields, _pair(fields, asked))
    if known_names(fields.keys() - set(REQUESTS), columns):
        return ""
    raise NotData(f"the record has {_listed(fields)}; {columns.cure}")


def _named_pair(fields: Fields, asked: str, *answered: str) -> Content:
    """Return the turns of a prompt's field and any answer's. A usual prompt keeps its context, input and history.

    Several fields of answers make one JSON object.
    """
    others = {name: value for name, value in fields.items() if name not in answered}
    if asked in PROMPTS or isinstance(fields[asked], list):
        turns = _pair(others, asked)
    else:
        others.pop(asked, None)
        question = _answer_text(fields[asked], asked)
        turns = [Message(role="user", content=_paragraphs(question, options_text(others, question)))]
    if answered:
        answer = {name: fields[name] for name in answered} if len(answered) > 1 else fields[answered[0]]
        is_blank = all(fields[name] == "" for name in answered)
        text = (
            ""
            if is_blank
            else _answer_text(labelled_answer(others, turns[-1]["content"] if turns else "", answer), answered[0])
        )
        turns.append(Message(role="assistant", content=text))
    return _chat(fields, turns) if any(turn["content"].strip() for turn in turns) else ""


def _answer_text(value: Any, name: str) -> str:
    """Return a field's text, or the JSON of a value that has structure."""
    is_json = isinstance(value, dict | list | bool)
    return text_of(json.dumps(value, ensure_ascii=False, default=str) if is_json else value, name)


def _pair(fields: Fields, asked: str, answered: str | None = None) -> list[Message]:
    """Return a pair's turns, after its `history`."""
    history = structured(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError('"history" is not a list of [question, answer] pairs; make it one.')
    turns = [
        Message(role=role, content=text_of(text, "history"))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    if isinstance(fields[asked], list):
        turns += parse_turns(fields[asked], asked)
    else:
        turns.append(Message(role="user", content=_question(fields, asked)))
    if answered and isinstance(fields[answered], list):
        turns += parse_turns(fields[answered], answered)
    elif answered:
        answer = labelled_answer(fields, turns[-1]["content"] if turns else "", fields[answered])
        turns.append(Message(role="assistant", content=_answer_text(answer, answered)))
    return turns


def _question(fields: Fields, asked: str) -> str:
    """Return a question after its instruction and context, and before its input and options, unless it holds those."""
    question = text_of(fields[asked], asked)
    context = text_of(fields.get("context", ""), "context")
    given = text_of(fields.get("input", ""), "input")
    said = _paragraphs(context, question, given)
    leading = [fields.get("instruction"), fields.get("passage")]
    before = [text_of(text, asked) for text in leading if isinstance(text, str) and text not in said]
    return _paragraphs(*before, said, options_text(fields, said))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _chat(fields: Fields, turns: list[Message]) -> list[Message]:
    if not (turns and turns[-1]["role"] == "user") and not any(turn["role"] == "assistant" for turn in turns):
        raise InputError('the chat has no "assistant" turn, and does not end on a "user" turn to answer; add one.')
    named = [name for name in SYSTEMS if fields.get(name) and not isinstance(fields[name], bool)]
    system = text_of_parts(fields[named[0]], named[0]) if named else ""
    return [Message(role="system", content=system), *turns] if system and turns[0]["role"] != "system" else turns


def _unread(fields: Fields, content: Content) -> tuple[str, ...]:
    """Return the names of the fields that look like a part of the prompt, and whose text the record lacks."""
    names = [name for name in PROMPT_LIKE if fields.get(name)]
    said = "\n".join(_strings(content)) if names else ""
    unread = []
    for name in names:
        text = structured(fields[name])
        if is_option_name(name) and (isinstance(text, dict) or options_text(fields, "?")):
            text = options_text(fields, said)
        longest = max(_strings(text), key=len, default="")
        if longest.strip() not in said and str(fields[name]) not in said:
            unread.append(name)
    return tuple(unread)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _former_keys(written: Fields, columns: Columns, tools: Any) -> tuple[str, ...]:
    """Return a record's keys as version 0.1 read it, if that was otherwise. Models store such keys."""
    former = legacy.fields_as_read(written, columns)
    former_tools = structured(written.get("tools")) or None
    if former == written and former_tools == tools:
        return ()
    try:
        return Record(_content(former, columns), "", "", former_tools).keys
    except InputError:  # it was refused
        return ()


def _listed(fields: Fields) -> str:
    return ", ".join(repr(name[:40]) for name in list(fields)[:8]) or "no field with a value"


def _check_limits(value: Any, origin: str) -> None:
    level = [value]
    size = 0
    for _ in range(MOST_NESTING + 1):
        size += sum(len(member) if isinstance(member, str) else 1 for member in level)
        if size > MOST_RECORD_CHARACTERS:
            raise too_large(origin)
        lists = (
            member.values() if isinstance(member, dict) else member
            for member in level
            if isinstance(member, dict | list)
        )
        level = [inner for members in lists for inner in members]
        if not level:
            return
    raise too_deep(origin)
