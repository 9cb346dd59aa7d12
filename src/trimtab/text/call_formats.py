"""The ways in which models write tool calls.

A reader takes a text and a place in it. It returns the calls that start there and where they end, or raises ValueError.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from trimtab.text.literals import GEMMA_QUOTE, gemma_value, json_at, python_at
from trimtab.text.schemas import Unquoted

Found = tuple[list[tuple[Any, Any]], int]  # each call's name and arguments, and where the last ends
CallFormatName = Literal[
    "json", "xml", "xml_unpadded", "glm", "mistral", "gemma4", "python", "python_raw", "harmony", "deepseek"
]

NAME = r"([^\s<>\[\](){},=]++)"
NAME_KEYS = {"name", "tool_name"}
ARGUMENT_KEYS = {"arguments", "parameters", "args"}
OTHER_KEYS = {"id", "type"}


class CallFormat(NamedTuple):
    read: Callable[[str, int], Found]
    wrappers: tuple[str, ...] = ()  # markers that may come before a call, and that `read` does not take
    heads: tuple[str, ...] = ()  # what a call itself can start with, in the middle of a text
    closers: tuple[str, ...] = ()  # markers after which the answer may go on as text
    inner: tuple[str, ...] = ()  # the other markers that `read` must see


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    found = re.compile(pattern, re.DOTALL).match(text, at)
    if found:
        return found
    raise ValueError("not a call")


def _json(text: str, at: int) -> Found:
    """Read `{"name": N, "arguments": {K: V}}`, or a list of them."""
    value, at = json_at(text, at)
    return list(map(_json_call, value if isinstance(value, list) else [value])), at


def _json_call(value: Any) -> tuple[Any, Any]:
    if isinstance(value, dict) and value.keys() - OTHER_KEYS == {"function"}:
        value = value["function"]
    keys = value.keys() - OTHER_KEYS - {"tool_call_id"} if isinstance(value, dict) else set()
    names = keys & NAME_KEYS
    arguments = keys - NAME_KEYS
    # Any other key may hold the arguments, or be one of them.
    if len(names) != 1 or len(arguments) > 1 or arguments - ARGUMENT_KEYS:
        raise ValueError("not a call")
    return value[names.pop()], value[arguments.pop()] if arguments else {}


def _named_json(head: str, text: str, at: int) -> Found:
    """Read a head that holds the name, and then the arguments as JSON."""
    found = _expect(head + r"\s*", text, at)
    arguments, at = json_at(text, found.end())
    return [(found[1], arguments)], at


def _tagged(key: str, closing: str, ending: str, text: str, at: int) -> tuple[dict[str, Any], int]:
    """Read arguments up to `ending`. Each is a `key`, and then its text up to `closing`."""
    arguments = {}
    argument = re.compile(rf"\s*{key}(.*?){closing}(?=\s*(?:{key}|{ending}))", re.DOTALL)
    while found := argument.match(text, at):
        if found[1] in arguments or re.search(key, found[2]):  # a tag was left open, and took in the next argument
            raise ValueError("not a call")
        arguments[found[1]] = Unquoted(found[2])
        at = found.end()
    return arguments, _expect(rf"\s*(?={ending})", text, at).end()


def _xml(padding: str, text: str, at: int) -> Found:
    """Read `<function=N><parameter=K>V</parameter></function>`, or the same with JSON in place of the parameters."""
    head = _expect(rf"<function={NAME}>\s*", text, at)
    if text.startswith("{", head.end()):
        arguments, at = json_at(text, head.end())
    else:
        key = f"<parameter=([^<>]+)>{padding}"
        closing = f"{padding}</parameter>"
        arguments, at = _tagged(key, closing, "</function>", text, head.end())
    return [(head[1], arguments)], _expect(r"\s*(?=</function>)", text, at).end()


def _glm(text: str, at: int) -> Found:
    """Read `<tool_call>N<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`."""
    head = _expect(rf"<tool_call>\s*{NAME}", text, at)
    key = r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>"
    arguments, at = _tagged(key, "</arg_value>", "</tool_call>", text, head.end())
    return [(head[1], arguments)], at


def _gemma4(text: str, at: int) -> Found:
    """Read `<|tool_call>call:N{K:V}<tool_call|>`."""
    found = _expect(rf"<\|tool_call>call:{NAME}(\{{.*?\}})\s*(?=<tool_call\|>)", text, at)
    return [(found[1], gemma_value(found[2]))], found.end()


def _python(raw: bool, text: str, at: int) -> Found:
    """Read `[N(K=V), N(K=V)]`. A `raw` string has no escapes, so it ends at a quote that the list can go on from."""
    calls = []
    at = _expect(r"\[", text, at).end()
    goes_on = r"(?=, [\w.-]+=|\), [\w.-]+\((?:\)|[\w.-]+=)|\)\](?:<\|tool_call_end\|>|\s*\Z))"
    while not text.startswith("]", at):
        head = _expect(rf"\s*{NAME}\(\s*", text, at)
        arguments = {}
        at = head.end()
        while not text.startswith(")", at):
            key = _expect(rf"{NAME}\s*=\s*", text, at)
            if key[1] in arguments:
                raise ValueError("not a call")
            if raw and text.startswith(("'", '"'), key.end()):
                string = _expect(rf"(.)(.*?)\1{goes_on}", text, key.end())
                if re.search(rf"{string[1]}\s*,\s*\w+\s*=", string[2]):  # spaced otherwise, it took in an argument
                    raise ValueError("not a call")
                arguments[key[1]] = string[2]
                at = string.end()
            else:
                arguments[key[1]], at = python_at(text, key.end())
            at = _expect(r",?\s*", text, at).end()
        calls.append((head[1], arguments))
        at = _expect(r"\)\s*,?\s*", text, at).end()
    return calls, at + 1


_XML = {
    "wrappers": ("<tool_call>", "<seed:tool_call>"),
    "heads": ("<function=",),
    "closers": ("</function>", "</tool_call>", "</seed:tool_call>"),
    "inner": ("<parameter=", "</parameter>"),
}
_PYTHON = {"wrappers": ("<|tool_call_start|>",), "closers": ("<|tool_call_end|>",)}
_HARMONY = rf"(?:<\|channel\|>\w+ )?to=functions\.{NAME}(?:<\|channel\|>|<\|constrain\|>|[\w ])*<\|message\|>"
_SECTION, _CALL, _SEPARATOR, *_ENDS = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
_DEEPSEEK = rf"{_CALL}(?:function{_SEPARATOR})?{NAME}(?:{_SEPARATOR}|\n```json)"

# Receipts name these, so what a name reads must not change once it is released.
CALL_FORMATS: dict[CallFormatName, CallFormat] = {
    # Qwen2 and 3, Granite, SmolLM3, Phi-4, Llama 3 and the older Mistrals.
    "json": CallFormat(
        _json,
        wrappers=(
            *("<tool_call>", "<tool_calls>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>"),
            *("<TOOLCALL>", "<|START_ACTION|>"),
        ),
        heads=('{"name"', '[{"name"'),
        closers=("</tool_call>", "</tool_calls>", "<|/tool_call|>", "</TOOLCALL>", "<|END_ACTION|>"),
    ),
    # Qwen3.5 and Qwen3-Coder put a newline on each side of a value.
    "xml": CallFormat(partial(_xml, r"\n?"), **_XML),
    "xml_unpadded": CallFormat(partial(_xml, ""), **_XML),
    "glm": CallFormat(
        _glm,
        heads=("<tool_call>",),
        closers=("</tool_call>",),
        inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "mistral": CallFormat(
        partial(_named_json, rf"\[TOOL_CALLS\]\s*{NAME}(?:\[CALL_ID\][\w-]*)?\[ARGS\]"),
        heads=("[TOOL_CALLS]",),
        inner=("[CALL_ID]", "[ARGS]"),
    ),
    "gemma4": CallFormat(_gemma4, heads=("<|tool_call>",), closers=("<tool_call|>",), inner=(GEMMA_QUOTE,)),
    # LFM2 writes Python, and LFM2.5's templates leave the escapes out.
    "python": CallFormat(partial(_python, False), **_PYTHON),
    "python_raw": CallFormat(partial(_python, True), **_PYTHON),
    "harmony": CallFormat(
        partial(_named_json, _HARMONY), heads=("<|channel|>", "to=functions."), inner=("<|constrain|>", "<|message|>")
    ),
    # Also the Qwens and Llamas that were distilled from R1.
    "deepseek": CallFormat(
        partial(_named_json, _DEEPSEEK), (_SECTION,), (_CALL,), closers=("```", *_ENDS), inner=(_SEPARATOR,)
    ),
}
