"""How an answer to a chat is read: as reasoning, text and tool calls. The model's own template decides."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from trimtab.text.call_formats import CALL_FORMATS, CallFormatName
from trimtab.text.calls import Call, CallParser
from trimtab.text.chat import BaseTokenizer
from trimtab.text.forms import fit_to_template, fit_tools, ignores_tools
from trimtab.text.reasoning import THOUGHT_FORMATS, ThoughtFormat, ThoughtFormatName, split_thought
from trimtab.text.schemas import Types, parameter_types
from trimtab.text.template import ChatRefused, ChatTemplate, Message, Tools

PROMPT_TAIL = 48  # tokens, which hold any marker that a prompt ends with
USUAL_FORMATS: tuple[CallFormatName, ...] = ("json", "xml")  # fine-tunes write these whatever their template says
# A known call. Its text tells apart the formats that differ only in escapes or in padding.
PROBE = {"count": 2, "text": "\nC:\\new\n"}
PROBE_SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}, "text": {"type": "string"}}}
LONGEST_PROBE = 2000  # characters of its rendering that are read, since that takes quadratic time


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ChatFormat(BaseModel):
    """Plain data, so that a receipt can state it. By default, reasoning is looked for between `<think>` tags."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    variables: dict[str, Any] = {}  # that the template was given
    moves_tools: bool = False  # into the first turn, since the template would have passed over them
    thoughts: ThoughtFormatName | None = None  # None if neither the template nor the vocabulary has any markers
    prompt_ends: Literal["before", "inside", "after"] = "before"  # the reasoning
    reasoning_budget: int | None = Field(default=None, ge=0)  # tokens, after which the reasoning is closed
    inline_reasoning: bool = False  # the reasoning stays in the content
    calls: list[CallFormatName] = ["json"]  # which is what a grammar writes
    types: dict[str, Types] = {}  # by function

    @classmethod
    def of(
        cls,
        tokenizer: BaseTokenizer,
        prompt: list[int],
        tools: Tools | None = None,
        functions: Mapping[str, dict[str, Any]] | None = None,
        reasoning_budget: int | None = None,
    ) -> Self:
        """Return the format of a prompt's answer. `functions` has the schemas of those that it may call freely."""
        template = tokenizer.template_for(tools)
        fields = dict[str, Any]()
        thoughts = tokenizer.thought_format(tools)
        if thoughts:
            opening, closing, _, then = THOUGHT_FORMATS[thoughts]
            tail = tokenizer.decode(prompt[-PROMPT_TAIL:])
            ends = {"inside": opening, "after": then or closing}
            fields["prompt_ends"] = next((key for key, end in ends.items() if tail.rstrip().endswith(end)), "before")
        fields["moves_tools"] = bool(tools) and ignores_tools(template)
        if functions:
            fields["calls"] = call_formats(template)
            fields["types"] = {name: parameter_types(schema) for name, schema in functions.items()}
        return cls(variables=tokenizer.variables, thoughts=thoughts, reasoning_budget=reasoning_budget, **fields)

    @property
    def thought_format(self) -> ThoughtFormat:
        return THOUGHT_FORMATS[self.thoughts or "think"]

    def speller(self, tokenizer: BaseTokenizer) -> Callable[[int], bytes]:
        """Return `tokenizer.spell`, but for this format's markers, which leave their text even as control tokens."""
        markers = list(self.thought_format.tokens) if self.thoughts else []
        for _, *kinds in map(CALL_FORMATS.__getitem__, self.calls if self.types else ()):
            markers += [marker for kind in kinds for marker in kind]
        shown = {tokenizer.ids[marker]: marker.encode() for marker in markers if marker in tokenizer.ids}
        return lambda token: shown.get(token) or tokenizer.spell(token)

    def parse(self, text: str, functions: Mapping[str, object], state: Literal["growing", "cut", "ended"]) -> Parsed:
        """Read an answer that may call the functions. Its parts grow with it, and it has no calls unless it ended."""
        is_open = self.prompt_ends == "inside"
        calls = list[Call]()
        reasoning, content, written = split_thought(text, self.thoughts or "think", is_open, state != "growing")
        if functions and state != "cut":
            parser = CallParser(self.calls, {name: self.types.get(name, {}) for name in functions})
            content, calls = parser.split(content) if state == "ended" else (parser.surely_text(content), calls)
        return Parsed("", written + content, calls) if self.inline_reasoning else Parsed(reasoning, content, calls)


@functools.lru_cache(maxsize=16)
def call_formats(template: ChatTemplate) -> list[CallFormatName]:
    """Render a known call, and return the formats that read it back. If the template shows none, any may come."""
    rendered = _rendered_probe(template)
    if rendered is None:
        return list(CALL_FORMATS)
    own = [name for name in CALL_FORMATS if _reads_back(name, rendered[:LONGEST_PROBE])]
    return [*own, *(name for name in USUAL_FORMATS if name not in own)]


def _rendered_probe(template: ChatTemplate) -> str | None:
    """Return what the template writes after a question whose answer is the known call."""
    tools = fit_tools(template, [{"type": "function", "function": {"name": "probe", "parameters": PROBE_SCHEMA}}])
    call = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": PROBE}}
    chat = [Message(role="user", content="Question?"), Message(role="assistant", content="", tool_calls=[call])]
    try:
        turns, is_plainer = fit_to_template(template, chat, tools)
        return None if is_plainer else template.render(turns, tools).rpartition("Question?")[2]
    except ChatRefused:
        return None


def _reads_back(name: CallFormatName, rendered: str) -> bool:
    """Say whether the format finds the known call. The template's end of turn follows it, so each end is tried."""
    parser = CallParser([name], {"probe": parameter_types(PROBE_SCHEMA)})
    ends = [at + 1 for at, character in enumerate(rendered) if character in "}]>"]
    found = (parser.split(rendered[:end])[1] for end in ends)
    return any(len(calls) == 1 and json.loads(calls[0].arguments) == PROBE for calls in found)
