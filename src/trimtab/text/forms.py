"""Fits a chat to a template. Templates differ in what they take, and some pass over a part without a word."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from trimtab.text.reasoning import THOUGHT_FORMATS, ThoughtFormatName
from trimtab.text.template import ChatRefused, ChatTemplate, Message, Tools

MARK = "Zq{}qZ"
ANY_MARK = re.compile(r"Zq\d+qZ")
QUESTION = [Message(role="user", content="?")]

Form = Callable[[list[Message]], list[Message]]


def fit_tools(template: ChatTemplate, tools: Tools | None) -> Tools | None:
    """Return the tools as they are, or with the parts that are optional filled in, if the template fails without."""

    def described(value: Any) -> Any:
        return {"description": ""} | value if isinstance(value, dict) else value

    def filled(tool: Any) -> Any:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict):
            return tool
        parameters = function.get("parameters") or {"type": "object"}
        named = parameters.get("properties", {}) if isinstance(parameters, dict) else None
        if isinstance(named, dict):
            parameters = parameters | {"properties": {name: described(value) for name, value in named.items()}}
        return tool | {"function": described(function) | {"parameters": parameters}}

    if not tools or _shows_everything(template, QUESTION, tools):
        return tools
    full = list(map(filled, tools))
    return full if _shows_everything(template, QUESTION, full) else tools


@functools.lru_cache(maxsize=16)
def ignores_tools(template: ChatTemplate) -> bool:
    """Say whether a template that mentions tools renders the same without them."""
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
    try:
        return "tools" in template.source and template.render(QUESTION, tools) == template.render(QUESTION)
    except ChatRefused:
        return False


@functools.lru_cache(maxsize=16)
def ignores_turns(template: ChatTemplate) -> bool:
    """Say whether a template writes nothing of a chat, as one may that was cut off between two blocks."""
    try:
        chats = ([Message(role=role, content=text) for role in ("user", "assistant")] for text in ("a", "b"))
        return len(set(map(template.render, chats))) == 1
    except ChatRefused:
        return False


def with_tools_in_a_turn(template: ChatTemplate, chat: Sequence[Message], tools: Tools) -> list[Message]:
    """Return the turns with the tools under the system turn's key, if the template reads that, or else as text."""
    first, *others = chat if chat[0]["role"] == "system" else [Message(role="system", content=""), *chat]
    with suppress(ChatRefused):
        if MARK.format(0) in template.render([first | {"tools": MARK.format(0)}, *QUESTION]):
            return [first | {"tools": _to_json(tools)}, *others]
    return [_joined(chat[0], _to_json(tools), chat[0]["content"]), *chat[1:]]


def fit_to_template(
    template: ChatTemplate, chat: Sequence[Message], tools: Tools | None, thoughts: ThoughtFormatName | None = None
) -> tuple[list[Message], bool]:
    """Return the first form of the chat of which the template leaves nothing out, and whether that is a plainer one."""
    turns = [_with_reasoning(turn, template, thoughts) for turn in chat]
    if tools and "tools" not in template.source:
        turns[0] = _joined(turns[0], _to_json(tools), turns[0]["content"])
    if not any(map(_may_be_lost, turns)):
        return turns, False
    plainer: list[Form] = [_without_tools, _two_speakers]
    forms: list[Form] = [list, _as_openai, *([_one_system_turn] if thoughts else []), *plainer]
    for form in forms:
        if _shows_everything(template, form(turns), tools):
            break
    return form(turns), form in plainer


def with_tagged_thoughts(
    turns: list[Message], template: ChatTemplate, thoughts: ThoughtFormatName | None
) -> list[Message]:
    """Return the turns with each thought in its content as the model wrote it, if the template has no key for it."""
    if not thoughts or _key_for_thoughts(template, thoughts):
        return turns
    opening, closing, _, then = THOUGHT_FORMATS[thoughts]
    return [
        turn | {"content": opening + turn["reasoning_content"] + closing + then + turn["content"]}
        if "reasoning_content" in turn and turn["content"] is not None  # a template may take calls only beside a null
        else turn
        for turn in turns
    ]


def _may_be_lost(turn: Message) -> bool:
    return turn["role"] in ("system", "tool") or "tool_calls" in turn


def _shows_everything(template: ChatTemplate, turns: list[Message], tools: Tools | None) -> bool:
    marks: list[str] = []

    def marked(text: str) -> str:
        marks.append(MARK.format(len(marks)))
        return text + marks[-1]

    probe: list[Any] = []
    for turn in turns:
        calls = [call | {"function": call["function"] | {"name": marked("")}} for call in turn.get("tool_calls", [])]
        content = marked(turn["content"]) if turn["role"] in ("system", "tool") else turn["content"]
        probe.append({**turn, "content": content} | ({"tool_calls": calls} if calls else {}))
    try:
        text = template.render(probe, tools)
    except ChatRefused:
        return False
    return set(ANY_MARK.findall(text)).issuperset(marks)


def _key_for_thoughts(template: ChatTemplate, thoughts: ThoughtFormatName | None) -> str | None:
    if "reasoning_content" in template.source:
        return "reasoning_content"
    # In Mistral's templates, that word names a part of the content, which is rendered between the tags.
    is_named = thoughts != "mistral" and re.search(r"\.thinking\b|[\"']thinking[\"']", template.source)
    return "thinking" if is_named else None


def _with_reasoning(turn: Message, template: ChatTemplate, thoughts: ThoughtFormatName | None) -> Message:
    if "reasoning_content" not in turn:
        return turn
    key = _key_for_thoughts(template, thoughts)
    reasoning = turn["reasoning_content"]
    if key == "thinking" and thoughts == "harmony" and "tool_calls" in turn:  # it takes only one text beside a call
        return turn | {"thinking": _joined(turn, reasoning, turn["content"])["content"], "content": ""}
    if key == "thinking":
        return turn | {"thinking": reasoning}
    return turn if key or thoughts else _joined(turn, reasoning, turn["content"])


def _one_system_turn(turns: list[Message]) -> list[Message]:
    """Return the turns with all that the system says in the first, which is the only place some templates allow."""
    system = [turn for turn in turns if turn["role"] == "system"]
    first = [_joined(system[0], *(turn["content"] for turn in system))] if system else []
    return first + [turn for turn in turns if turn["role"] != "system"]


def _as_openai(turns: list[Message]) -> list[Message]:
    """Return the turns as OpenAI's API has them: arguments in a string, and no content beside a call."""

    def call(given: dict[str, Any]) -> dict[str, Any]:
        arguments = given["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else _to_json(arguments)
        return given | {"function": given["function"] | {"arguments": text}}

    def turn(given: Any) -> Any:
        return given | {"content": given["content"] or None, "tool_calls": list(map(call, given["tool_calls"]))}

    return [turn(given) if "tool_calls" in given else given for given in turns]


def _without_tools(turns: list[Message]) -> list[Message]:
    """Return the turns with calls written as text, and their results coming from the user."""
    plain = []
    for turn in turns:
        turn = _joined(turn, turn["content"], *(_to_json(call["function"]) for call in turn.get("tool_calls", [])))
        turn.pop("tool_calls", None)
        plain.append(turn | {"role": "user"} if turn["role"] == "tool" else turn)
    return plain


def _two_speakers(turns: list[Message]) -> list[Message]:
    """Return turns that alternate between the assistant and the user, who speaks for the system too."""
    spoken = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in _without_tools(turns)]
    runs = (list(run) for _, run in groupby(spoken, lambda turn: turn["role"]))
    return [_joined(run[-1], *(turn["content"] for turn in run)) for run in runs]


def _joined(turn: Message, *texts: str) -> Message:
    return turn | {"content": "\n".join(filter(None, texts))}


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
