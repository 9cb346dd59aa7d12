"""Reads the turns of OpenAI and ShareGPT chats into the form that chat templates take."""

import json
import math
from typing import Any

from trimtab.errors import InputError
from trimtab.text.template import Message

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
MOST_NESTING = 32
REASONING = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")

Fields = dict[str, Any]


def fields_of(value: Any, otherwise: str) -> Fields:
    """Return an object's fields under their names in lower case, but for null and NaN, which is pandas' null."""
    if not isinstance(value, dict):
        raise InputError(otherwise)
    fields: Fields = {}
    for name, inner in value.items():
        if inner is None or (isinstance(inner, float) and math.isnan(inner)):
            continue
        key = str(name).strip().lower()
        if key in fields and fields[key] != inner:
            raise InputError(f'"{key}" is there twice, in different letter case; remove one.')
        fields[key] = inner
    return fields


def structured(value: Any) -> Any:
    """Parse a string that holds a JSON list or object, as in tables and OpenAI's tool calls. Leave all else."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            parsed = json.loads(value)
            return value if _depth(parsed) > MOST_NESTING else parsed
        except (ValueError, RecursionError):
            return value
    return value


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max((1 + _depth(item) for item in inner), default=0)


def text_of(value: Any, name: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise InputError(f'"{name}" is missing or not a string; make it one.')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f'"{name}" holds half of a surrogate pair; remove or complete it.') from None
    return value


def parse_turns(turns: Any, name: str) -> list[Message]:
    otherwise = f'"{name}" is not a list of turns; write each like {{"role": "user", "content": "..."}}.'
    if not isinstance(turns, list):
        raise InputError(otherwise)
    return [_turn(fields_of(structured(turn), otherwise)) for turn in turns]


def _turn(fields: Fields) -> Message:
    speaker = text_of(fields.get("role", fields.get("from")), "role").strip().lower()
    if speaker not in ROLES:
        raise InputError(f"the role {speaker[:40]!r} is unknown; use system, user, assistant or tool.")
    calls = fields.get("tool_calls") or ([fields["function_call"]] if "function_call" in fields else [])
    content = fields.get("content", fields.get("value", fields.get("refusal", "" if calls else None)))
    called = structured(content) if speaker == "function_call" else None
    if isinstance(called, dict | list):
        content = ""
        calls = called if isinstance(called, list) else [called]
    fields = fields | {"reasoning_content": next(filter(None, map(fields.get, REASONING)), None)}
    message = Message(role=ROLES[speaker], content=text_of_parts(content, "content"))
    calls = structured(calls)
    if not isinstance(calls, list):
        raise InputError('"tool_calls" is not a list; make it one.')
    if calls:
        message["tool_calls"] = list(map(parse_call, calls))
    for key in ("tool_call_id", "name", "reasoning_content"):
        text = text_of_parts(fields[key], key) if fields.get(key) else ""
        if text:
            message[key] = text
    if fields.get("weight") in (0, "0") and message["role"] == "assistant":
        message["weight"] = 0
    return message


def text_of_parts(content: Any, name: str) -> str:
    """Return a text, or its parts with a line end between them, as llama.cpp and vLLM join them."""
    if not isinstance(content, list):
        return text_of(content, name)
    otherwise = "a content part is not an object; make it one."
    parts = [{"text": part} if isinstance(part, str) else fields_of(part, otherwise) for part in content]
    texts = []
    for part in parts:
        kind = part.get("type", "text")
        if kind not in TEXT_PARTS:
            raise InputError(f"a content part is of type {str(kind)[:40]!r}, and only text is read here; remove it.")
        texts.append(text_of(part.get("text", part.get("refusal")), "text"))
    is_cut_at_citations = any(part.get("citations") for part in parts)  # by Anthropic's API, in mid-sentence
    return ("" if is_cut_at_citations else "\n").join(filter(None, texts))


def parse_call(call: Any) -> dict[str, Any]:
    otherwise = 'a tool call is not an object; write it like {"function": {"name": "...", "arguments": "{}"}}.'
    fields = fields_of(call, otherwise)
    function = fields_of(fields.get("function", fields), otherwise)
    # Templates take the arguments as an object, and would quote a string a second time.
    arguments = structured(function.get("arguments") or {})
    try:
        text_of(json.dumps(arguments, ensure_ascii=False), "arguments")
    except (TypeError, RecursionError):
        raise InputError("a tool call's arguments are not plain JSON; write them as a string.") from None
    called = {"type": "function", "function": {"name": text_of(function.get("name"), "name"), "arguments": arguments}}
    return called | ({"id": text_of(fields["id"], "id")} if "id" in fields else {})
