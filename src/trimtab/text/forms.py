"""Fits a chat to a template. Templates differ in what they take, and some pass over a part without a word."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from trimtab.errors import InputError
from trimtab.text.template import ChatTemplate, Message, Tools

MARK = "Zq{}qZ"


def fit_to_template(template: ChatTemplate, chat: Sequence[Message], tools: Tools | None) -> tuple[list[Message], bool]:
    """Return the first form of the chat of which the template leaves nothing out, and whether that is a plainer one."""
    turns = [_with_reasoning(turn, template) for turn in chat]
    if tools and "tools" not in template.source:
        turns[0] = _joined(turns[0], _to_json(tools), turns[0]["content"])
    if not any(map(_may_be_lost, turns)):
        return turns, False
    forms: tuple[Callable[[list[Message]], list[Message]], ...] = (list, _as_openai, _without_tools, _two_speakers)
    for form in forms:
        if _shows_everything(template, form(turns), tools):
            break
    return form(turns), form in forms[2:]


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
    except InputError:
        return False
    return all(mark in text for mark in marks)


def _with_reasoning(turn: Message, template: ChatTemplate) -> Message:
    if "reasoning_content" not in turn or "reasoning_content" in template.source:
        return turn
    if re.search(r"\.thinking\b|[\"']thinking[\"']", template.source):
        return turn | {"thinking": turn["reasoning_content"]}
    return _joined(turn, turn["reasoning_content"], turn["content"])


def _as_openai(turns: list[Message]) -> list[Message]:
    """Return the turns as OpenAI's API has them: arguments in a string, and no content beside a call."""

    def call(one: dict[str, Any]) -> dict[str, Any]:
        arguments = one["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else _to_json(arguments)
        return one | {"function": one["function"] | {"arguments": text}}

    def turn(one: Any) -> Any:
        return one | {"content": one["content"] or None, "tool_calls": list(map(call, one["tool_calls"]))}

    return [turn(one) if "tool_calls" in one else one for one in turns]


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
    merged: list[Message] = []
    for turn in _without_tools(turns):
        turn = turn | {"role": "user"} if turn["role"] == "system" else turn
        if merged and merged[-1]["role"] == turn["role"]:
            turn = _joined(turn, merged.pop()["content"], turn["content"])
        merged.append(turn)
    return merged


def _joined(turn: Message, *texts: str) -> Message:
    return turn | {"content": "\n".join(filter(None, texts))}


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
