"""Finds the fixed text that a chat template writes around the parts of a chat, by rendering chats of marks.

Most templates write an opening, and then between two parts a text that depends only on their kinds.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Any, NamedTuple

from trimtab.text.chat import BaseTokenizer
from trimtab.text.forms import fit_to_template, ignores_tools
from trimtab.text.reasoning import effort_variables
from trimtab.text.template import ChatRefused, Message, Tools

MARK = re.compile(r"Zq(\S{1,16}?)qZ")
LONGEST_RENDERING = 20_000  # characters, since reading one takes quadratic time
CALL_ID = "call00001"  # Mistral's templates want nine characters


def mark(kind: str) -> str:
    return f"Zq{kind}qZ"


ARGUMENTS = {"place": "here", "count": 1}
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": []}
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds.", "parameters": PARAMETERS}}
CALL = {"id": CALL_ID, "type": "function", "function": {"name": mark("name"), "arguments": ARGUMENTS}}
JSON_VALUES = {"tool": TOOL, "function": TOOL["function"], "arguments": ARGUMENTS}  # which come back as JSON
JSON_STYLES: dict[str, dict[str, Any]] = {
    "compact": {"separators": (",", ":")},
    "spaced": {},
    "indented": {"indent": 4},
}

SYSTEM = Message(role="system", content=mark("system"))
USER = Message(role="user", content=mark("user"))
ANSWER = Message(role="assistant", content=mark("assistant"))
RESULT = Message(role="tool", content=mark("result"), tool_call_id=CALL_ID)
CALLING = Message(role="assistant", content="", tool_calls=[CALL])

CHATS = ([USER], [USER, ANSWER, USER, ANSWER, USER])
TOOL_CHATS = ([USER, CALLING, RESULT], [USER, CALLING, RESULT, CALLING, RESULT, ANSWER, USER])
# Some templates refuse these.
RARER_TOOL_CHATS = (
    [USER, CALLING | {"tool_calls": [CALL, CALL]}, RESULT, RESULT],
    [USER, CALLING | {"content": mark("assistant")}, RESULT],
    [USER, CALLING, RESULT, USER],
)


class Irregular(Exception):
    """The template is not made of fixed texts."""


class Opening(NamedTuple):
    """What the text before the first question can depend on."""

    has_system: bool
    has_tools: bool
    thinks: bool  # or else reasoning is switched off


@dataclass
class Layout:
    """Its texts have marks for the system message, the tools and the parts of the date."""

    takes_tools: bool
    openings: dict[Opening, str] = field(default_factory=dict)  # with two tools, where it has any
    gaps: dict[tuple[str, str], str] = field(default_factory=dict)  # by the kinds of the parts before and after
    endings: dict[tuple[str, bool], str] = field(default_factory=dict)  # by the last part's kind, and by `thinks`
    json_styles: dict[str, str] = field(default_factory=dict)  # by the kind of value


class _MarkedDay(date):
    # Of the standard library's parts alone, so that the templates' sandbox can unpickle it.
    strftime = staticmethod(partial(re.sub, "%.", mark(r"\g<0>")))


def find_layout(tokenizer: BaseTokenizer) -> Layout:
    with_tools = tokenizer.template_for([TOOL])
    layout = Layout(takes_tools="tools" in with_tools.source and not ignores_tools(with_tools))
    for opening in itertools.starmap(Opening, itertools.product((False, True), repeat=3)):
        if opening.has_tools and not layout.takes_tools:
            continue
        for text in _renderings(tokenizer, opening):
            _record(layout, opening, _with_marks_for_json(text, layout))
    needed = [("user", "assistant"), ("assistant", "user")]
    if layout.takes_tools:
        needed += [("user", "name"), ("name", "arguments"), ("arguments", "result"), ("result", "assistant")]
    if not layout.gaps.keys() >= set(needed):
        raise Irregular
    return layout


def _renderings(tokenizer: BaseTokenizer, opening: Opening) -> Iterator[str]:
    tools = [TOOL, TOOL] if opening.has_tools else None
    system = [SYSTEM] if opening.has_system else []
    variables = {} if opening.thinks else effort_variables("none")
    try:
        for chat in (*CHATS, *TOOL_CHATS) if tools else CHATS:
            yield _rendered(tokenizer, [*system, *chat], tools, variables)
    except ChatRefused:
        raise Irregular from None
    for chat in RARER_TOOL_CHATS if tools else ():
        with suppress(ChatRefused):
            yield _rendered(tokenizer, [*system, *chat], tools, variables)


def _rendered(
    tokenizer: BaseTokenizer, chat: Sequence[Message], tools: Tools | None, variables: Mapping[str, Any]
) -> str:
    """Return the prompt without a BOS, which Ollama adds. A template that has no system turn gets that as text."""
    template = tokenizer.template_for(tools)
    turns = chat if tools else fit_to_template(template, chat, tools)[0]
    text = template.render(turns, tools, as_prompt=True, day=_MarkedDay(1, 1, 1), variables=variables)
    if len(text) > LONGEST_RENDERING:
        raise Irregular
    return text.removeprefix(tokenizer.decode(tokenizer.opening))


def _with_marks_for_json(text: str, layout: Layout) -> str:
    start = 0
    while (start := text.find("{", start)) >= 0:
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            kind = next((kind for kind, known in JSON_VALUES.items() if known == value), None)
            if kind:
                _set_once(layout.json_styles, kind, _style_of(value, text[start:end]))
                text = text[:start] + mark(kind) + text[end:]
        start += 1
    return text


def _style_of(value: Any, written: str) -> str:
    for style, options in JSON_STYLES.items():
        if json.dumps(value, **options) == written:
            return style
    raise Irregular


def _record(layout: Layout, opening: Opening, text: str) -> None:
    before, found, rest = text.partition(mark("user"))
    marks = MARK.findall(before)
    tools = marks.count("tool") + marks.count("function")
    if not found or ("system" in marks) != opening.has_system or tools != 2 * opening.has_tools:
        raise Irregular
    _set_once(layout.openings, opening, before)

    pieces = MARK.split(rest)
    kinds = ["user", *pieces[1::2]]
    *gaps, ending = pieces[::2]
    if not set(kinds) <= {"user", "assistant", "name", "arguments", "result"}:
        raise Irregular
    for pair, gap in zip(itertools.pairwise(kinds), gaps, strict=True):
        _set_once(layout.gaps, pair, gap)
    _set_once(layout.endings, (kinds[-1], opening.thinks), ending)


def _set_once(texts: dict[Any, str], key: object, text: str) -> None:
    if texts.setdefault(key, text) != text:
        raise Irregular
