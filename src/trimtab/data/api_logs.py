"""Turns a logged call to OpenAI's or Anthropic's API into one chat, in the form of OpenAI's chat completions."""

import re
from typing import Any

from trimtab.data.chats import Fields, fields_of, structured, text_of_parts
from trimtab.data.columns import PROMPTS, REQUESTS, RESPONSES, SHAPES
from trimtab.errors import InputError

STORED_TURNS = ("previous_response_id", "conversation")  # of a request to the Responses API
NOT_AN_OBJECT = "a turn, an item or a block is not an object; save the log as the API sent it."
ANSWERS = (*RESPONSES, "output")
SETTINGS = ("model_parameters", "optional_params")  # where LiteLLM logs the tools
STATUSES = ("status", "status_code")
NOT_AN_ANSWER = re.compile(r'\s*(\{\s*"(id|object|error|detail|choices)"|<html|<!doctype)', re.IGNORECASE)


class NotInTheLog(InputError):
    """A call whose earlier turns only the provider has."""


def as_chat(fields: Fields) -> Fields:
    """Return the fields of a call as a chat's, with the response as its last turn. Return any others as they are."""
    request = _request_of(fields)
    turns = None if request is None else _turns_of(request)
    if request is None or turns is None:
        return fields
    response = next((fields[name] for name in ANSWERS if name in fields), fields if _is_response(fields) else None)
    if not _is_assistants(turns[-1] if turns else None):
        turns += [] if _has_failed(fields) else _reply(response)
    elif _is_response(response) and not _has_failed(fields):
        turns[-1:] = _continued(turns[-1], _reply(response))

    used = {*REQUESTS, *ANSWERS} | ({"choices"} if _is_response(fields) else set())
    if request is not fields or "messages" not in request:
        used |= {"input", "prompt", "text"}
    kept = {name: value for name, value in (fields | request).items() if name not in used}
    return kept | {"messages": turns, "tools": _tools_of(request)}


def turns_of_items(items: list[Any]) -> list[Fields]:
    """Return the turns of the Responses API's items. An assistant's turn is several of those."""
    turns: list[Fields] = []
    for item in (fields_of(item, NOT_AN_OBJECT) for item in items):
        kind = item.get("type", "message")
        if kind == "function_call_output":
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            continue
        if kind == "message" and item.get("role") != "assistant":
            turns.append({"role": item.get("role"), "content": item.get("content")})
            continue
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": [], "tool_calls": []})
        if kind == "message":
            turns[-1]["content"] += _parts(item.get("content"))
        elif kind == "reasoning":
            turns[-1]["reasoning_content"] = item.get("content") or item.get("summary")
        elif kind == "function_call":
            turns[-1]["tool_calls"].append({"id": item.get("call_id"), "function": item})
        else:
            raise InputError(f"an item is of type {str(kind)[:40]!r}, which an open model cannot make; remove it.")
    return turns


def _request_of(fields: Fields) -> Fields | None:
    """Return the body of the request: the fields themselves, or one of them, as a log or a batch has it."""
    if "messages" in fields:
        return fields
    is_answered = _is_response(fields) or any(_is_response(fields.get(name)) for name in RESPONSES)
    if "prompt" in fields and is_answered:
        return fields
    has_own_shape = any(all(fields.get(name) for name in shape) for shape in SHAPES if shape != ("text",))
    if has_own_shape or isinstance(fields.get("text"), str):
        return None
    for name in (*REQUESTS, "body", "input"):
        request = _body(fields.get(name))
        if "messages" in request or (name != "input" and request.keys() & {"input", "prompt"}):
            return request
    if "input" not in fields or fields.keys() & set(PROMPTS):
        return None
    names_a_model = "model" in fields and fields.keys() & {*ANSWERS, "instructions", "tools"}
    return fields if is_answered or names_a_model or _objects(fields["input"]) else None


def _turns_of(request: Fields) -> list[Any] | None:
    """Return a request's turns, or None if it does not list them as an API would."""
    if "messages" in request:
        turns = structured(request["messages"])
    elif "input" in request:
        if any(map(request.get, STORED_TURNS)):
            raise NotInTheLog("it continues a response that only the provider has")
        items = _objects(request["input"]) or [{"role": "user", "content": request["input"]}]
        system = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
        turns = system + (items if all("role" in item for item in items) else turns_of_items(items))
    else:
        turns = _objects(request["prompt"]) or [{"role": "user", "content": request["prompt"]}]
    return [part for turn in turns for part in _without_blocks(structured(turn))] if isinstance(turns, list) else None


def _tools_of(request: Fields) -> Any:
    holders = (request, *(_body(request.get(name)) for name in SETTINGS))
    tools = structured(next(filter(None, (holder.get("tools") for holder in holders)), request.get("functions")))
    if not isinstance(tools, list):
        return request.get("tools")
    if "messages" not in request:
        return [_as_function(tool) for tool in tools if _has_schema(tool)]
    is_foreign = "tools" not in request or any(map(_is_anthropics, tools))
    return list(map(_as_function, tools)) if is_foreign else tools


def _objects(value: Any) -> list[Any]:
    """Return a list of turns or items, or nothing for any other value."""
    value = structured(value)
    is_listed = isinstance(value, list) and all(
        isinstance(item, dict) and item.keys() & {"role", "type"} for item in value
    )
    return value if is_listed else []


def _body(value: Any) -> Fields:
    value = structured(value)
    fields = fields_of(value, "") if isinstance(value, dict) else {}
    return _body(fields["body"]) if isinstance(structured(fields.get("body")), dict) else fields


def _is_response(value: Any) -> bool:
    """Say whether a value is an API's whole response, and not an answer that happens to be JSON."""
    body = _body(value)
    choices = structured(body.get("choices"))
    first = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    has_choices = bool(first.keys() & {"message", "delta", "finish_reason"}) or (
        "text" in first and not body.keys() & {*PROMPTS, "messages"}
    )
    return has_choices or body.get("role") == "assistant" or bool(_objects(body.get("output")))


def _has_failed(fields: Fields) -> bool:
    statuses = (str(fields.get(name, "")).lower() for name in STATUSES)
    return any(re.fullmatch(r"[45]\d\d|error|failed|failure", status) for status in statuses)


def _is_assistants(turn: Any) -> bool:
    return isinstance(turn, dict) and str(turn.get("role")).lower() == "assistant"


def _reply(response: Any) -> list[Any]:
    """Return a response's answer as turns. An error has none."""
    body = _body(response)
    choices = structured(body.get("choices"))
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        choice = fields_of(choices[0], "")
        if "delta" in choice and "message" not in choice:
            raise _streamed()
        return _answer(_body(choice.get("message")) or {"content": choice.get("text", "")})
    if _objects(body.get("output")):
        return turns_of_items(_objects(body["output"]))
    if isinstance(body.get("message"), dict):  # Ollama's
        return _answer(_body(body["message"]))
    if body.keys() & {"content", "tool_calls"} and ("role" in body or isinstance(response, dict)):
        return _answer(body)
    if isinstance(response, list) or str(response).startswith(("data: ", "event: ")):
        return _listed_reply(response)
    is_text = isinstance(response, str) and not NOT_AN_ANSWER.match(response)
    return [{"role": "assistant", "content": response}] if is_text else []


def _answer(message: Fields) -> list[Any]:
    """A filter may have left the message with nothing."""
    return _without_blocks({"role": "assistant", "content": message.get("refusal", "")} | message)


def _continued(prefill: Fields, reply: list[Any]) -> list[Any]:
    """Join an answer to the start that the request gave it. A data set may instead hold its answer twice."""
    start = text_of_parts(prefill.get("content") or "", "content")
    rest = text_of_parts(reply[0].get("content") or "", "content") if reply else start
    return [prefill] if rest == start else [reply[0] | {"content": start + rest}, *reply[1:]]


def _listed_reply(response: Any) -> list[Any]:
    if _objects(response):
        if response[0].get("type") in ("text", "thinking", "tool_use"):  # Anthropic's blocks
            return _answer({"content": response})
        is_chat = all("role" in turn for turn in response)
        return [part for turn in response for part in _without_blocks(turn)] if is_chat else turns_of_items(response)
    if isinstance(response, str) or any(isinstance(chunk, dict) for chunk in response):
        raise _streamed()
    return [{"role": "assistant", "content": text} for text in response[:1]]


def _streamed() -> InputError:
    return InputError("the response is a stream's chunks; log the whole response that they add up to.")


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _without_blocks(turn: Any) -> list[Any]:
    """Return a turn with Anthropic's blocks in OpenAI's places. Each tool's result becomes a turn before it."""
    if not isinstance(turn, dict) or not isinstance(turn.get("content"), list):
        return [turn]
    results = []
    calls = []
    thoughts = []
    others = []
    for block in turn["content"]:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_result":
            results.append(
                {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content") or ""}
            )
        elif kind == "tool_use":
            calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
        elif kind == "thinking":
            thoughts += _parts(block.get("thinking") or [])
        elif kind != "redacted_thinking":  # which only its provider can read
            others.append(block)
    if results and not others:
        return results
    moved = {"tool_calls": calls, "reasoning_content": thoughts}
    return [*results, turn | {"content": others} | {name: value for name, value in moved.items() if value}]


def _has_schema(tool: Any) -> bool:
    """Tell a function from a tool that the provider runs, such as its web search."""
    return isinstance(tool, dict) and tool.get("type", "function") == "function"


def _is_anthropics(tool: Any) -> bool:
    return isinstance(tool, dict) and "input_schema" in tool


def _as_function(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool.get("parameters", tool.get("input_schema")),
    }
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}
