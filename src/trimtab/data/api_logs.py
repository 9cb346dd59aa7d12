"""Turns a logged call to OpenAI's or Anthropic's API into one chat, in the form of OpenAI's chat completions."""

from typing import Any

from trimtab.data.chats import Fields, fields_of, structured
from trimtab.data.columns import REQUESTS, RESPONSES
from trimtab.errors import InputError

STORED_TURNS = ("previous_response_id", "conversation")  # of a request to the Responses API
NOT_AN_OBJECT = "a turn, an item or a block is not an object; save the log as the API sent it."


class NotInTheLog(InputError):
    """A call whose earlier turns only the provider has."""


def as_chat(fields: Fields) -> Fields:
    """Return the fields of a call as a chat's, with the response as its last turn. Return any others as they are."""
    request = _request_of(fields)
    if request is None:
        return fields
    reply = _reply(next((fields[name] for name in RESPONSES if name in fields), fields))
    tools = structured(request.get("tools") or request.get("functions"))
    if "messages" in request:
        turns = structured(request["messages"])
        if not isinstance(turns, list):
            return request
        turns = [part for turn in turns for part in _without_blocks(structured(turn))]
    elif "input" in request:
        if any(map(request.get, STORED_TURNS)):
            raise NotInTheLog("it continues a response that only the provider has")
        items = structured(request["input"])
        turns = turns_of_items(items if isinstance(items, list) else [{"role": "user", "content": request["input"]}])
        request = request | {"system": request.get("instructions", "")}
        tools = [tool for tool in tools if _has_schema(tool)] if isinstance(tools, list) else tools
    else:
        turns = [{"role": "user", "content": request["prompt"]}]

    ends_on_answer = turns and isinstance(turns[-1], dict) and str(turns[-1].get("role")).lower() == "assistant"
    if request is not fields or not ends_on_answer:  # a data set may hold its answer twice
        turns += reply
    if isinstance(tools, list) and ("input" in request or "tools" not in request or any(map(_is_anthropics, tools))):
        tools = list(map(_as_function, tools))
    kept = {name: value for name, value in (fields | request).items() if name not in (*REQUESTS, *RESPONSES)}
    if "messages" not in request or request is not fields:
        kept.pop("input", None)
    if reply:
        kept.pop("choices", None)
    return kept | {"messages": turns, "tools": tools}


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
    if "messages" in fields or ("input" in fields and _is_responses_call(fields)):
        return fields
    for name in (*REQUESTS, "body", "input"):
        request = _body(fields.get(name))
        if "messages" in request or (name != "input" and request.keys() & {"input", "prompt"}):
            return request
    return None


def _is_responses_call(fields: Fields) -> bool:
    """Tell one from a row with an instruction, an input and an output."""
    if fields.keys() & {"instruction", "question", "prompt", "text"}:
        return False
    return "model" in fields or any("output" in _body(fields.get(name)) for name in RESPONSES)


def _body(value: Any) -> Fields:
    value = structured(value)
    fields = fields_of(value, "") if isinstance(value, dict) else {}
    return _body(fields["body"]) if "body" in fields else fields


def _reply(response: Any) -> list[Any]:
    """Return a response's answer as turns. A call that failed has none."""
    body = _body(response)
    choices = structured(body.get("choices"))
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        choice = fields_of(choices[0], "")
        if "delta" in choice and "message" not in choice:
            raise _streamed()
        return [{"role": "assistant"} | (_body(choice.get("message")) or {"content": choice.get("text", "")})]
    if "role" in body and body.keys() & {"content", "tool_calls"}:
        return _without_blocks(body)
    output = structured(body.get("output"))
    if isinstance(output, list):
        return turns_of_items(output)
    if isinstance(output, dict):
        return _reply(output)
    if isinstance(response, list) or str(response).startswith(("data: ", "event: ")):
        return _listed_reply(response)
    is_text = isinstance(response, str) and not body.keys() & {"error", "choices", "status_code"}
    return [{"role": "assistant", "content": response}] if is_text else []


def _listed_reply(response: Any) -> list[Any]:
    if not all(isinstance(turn, dict) and "role" in turn for turn in response):
        raise _streamed()
    return [part for turn in response for part in _without_blocks(turn)]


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
