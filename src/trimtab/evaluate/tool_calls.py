"""Tool calls as the gate compares them: read by the server's parser, and written as one form of JSON."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trimtab.data.chats import parse_call
from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.text.call_formats import CALL_FORMATS
from trimtab.text.calls import Call, CallParser
from trimtab.text.chat import BaseTokenizer
from trimtab.text.chat_format import ChatFormat
from trimtab.text.schemas import cast
from trimtab.text.template import Message

MOST_NAMES = 200  # of a text's words, which are tried as functions' names where no tools say what those are

Calls = list[dict[str, Any]]  # each like {"name": ..., "arguments": {...}}


class CallReader(NamedTuple):
    """Reads the answers to one prompt as the server would."""

    format: ChatFormat
    tokenizer: BaseTokenizer

    @classmethod
    def of(cls, record: Record, prompt: Sequence[int], tokenizer: BaseTokenizer, known: Iterable[str]) -> "CallReader":
        """`known` names the functions that a chat with no list of tools may call."""
        functions = _offered(record) or {name: {} for name in known}
        return cls(ChatFormat.of(tokenizer, list(prompt), record.tools, functions), tokenizer)

    def answered(self, ids: Sequence[int], stopped: bool) -> str:
        spell = self.format.speller(self.tokenizer)
        spelled = b"".join(spell(token) for token in ids if token < len(self.tokenizer.tokens))
        parsed = self.format.parse(spelled.decode(errors="replace"), self.format.types, "ended" if stopped else "cut")
        return _as_json(_values(parsed.calls))

    def expected(self, turn: Message) -> str:
        """Return a logged turn's calls, typed by their schemas as an answer's are. They may stand in its text."""
        calls = calls_of(turn)
        if not calls:
            return _as_json(_values(self.format.parse(turn["content"], self.format.types, "ended").calls))
        for call in calls:
            types = self.format.types.get(call["name"], {})
            if isinstance(call["arguments"], dict):
                call["arguments"] = {key: cast(value, types.get(key, ())) for key, value in call["arguments"].items()}
        return _as_json(calls)


def calls_of(turn: Message) -> Calls:
    return [dict(call["function"]) for call in turn.get("tool_calls", [])]


def text_or_calls(turn: Message) -> str:
    """Return the JSON of a turn's calls, or its text if it makes none."""
    return _as_json(calls_of(turn)) if turn.get("tool_calls") else turn["content"]


def called_names(record: Record) -> list[str]:
    turns = [] if isinstance(record.content, str) else record.content
    return [call["name"] for turn in turns for call in calls_of(turn)]


def read_calls(text: str) -> Calls:
    """Return the calls in a JSON list of them, as OpenAI's API or the gate writes it, or in a model's own format."""
    try:
        listed = json.loads(text)
        if isinstance(listed, list):
            return [parse_call(call)["function"] for call in listed]
    except (ValueError, RecursionError, InputError):
        pass
    words = [*re.findall(r"[\w.-]+", text)[:MOST_NAMES], *re.findall(r"[\w-]+", text)[:MOST_NAMES]]
    _, calls = CallParser(list(CALL_FORMATS), {word: {} for word in words}).split(text)
    return _values(calls)


def _offered(record: Record) -> dict[str, dict[str, Any]]:
    """Return the schema of each of the record's tools, by name."""
    schemas = {}
    for tool in record.tools or []:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            parameters = function.get("parameters")
            schemas[function["name"]] = parameters if isinstance(parameters, dict) else {}
    return schemas


def _values(calls: Iterable[Call]) -> Calls:
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]


def _as_json(calls: Calls) -> str:
    return json.dumps(calls, ensure_ascii=False)
