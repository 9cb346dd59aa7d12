"""Reads receipts as the servers of trimtab 0.1 wrote them. Those must verify, so nothing here ever changes.

Formats 1 and 2 ran fewer types from their own bits, read a GGUF's tokenizer more plainly, and had no chat formats.
In format 3 too, those servers joined a message's text parts with nothing, and left out a default chat format.
They took no sampling defaults, suppressed tokens or normalization from a file, and ended words at combining marks.
"""

import copy
import json
import re
from collections.abc import Iterator
from datetime import date
from typing import Any, Protocol, Self

from trimtab.data.legacy import run_together
from trimtab.engine.detokenizer import Detokenizer
from trimtab.engine.request import Finish, GenerationRequest, finish_of
from trimtab.formats.gguf.header import Gguf
from trimtab.proofs.receipt import NATIVE_TYPES, Receipt
from trimtab.text.calls import Call, Functions
from trimtab.text.chat import BaseTokenizer, any_of
from trimtab.text.chat_format import ChatFormat
from trimtab.text.conventions import KEY, TEMPLATE, Conventions
from trimtab.text.forms import fit_to_template, fit_tools
from trimtab.text.generation_defaults import GenerationDefaults
from trimtab.text.splitting import SplitRule
from trimtab.text.template import Message

FIRST_WITH_CHAT_FORMATS = 3
FIRST_WITH_DEFAULTS = 4
FORMAT_1_TYPES = {"F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"}
FORMAT_2_TYPES = FORMAT_1_TYPES | {"Q4_1", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "IQ4_NL", "IQ4_XS"}
FORMAT_2_TYPES |= {"IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"}
END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>"),
)

# Of tool calls.
MARKERS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
OPENINGS = (*MARKERS, "<function=", '{"name"', '[{"name"')
OPENING = re.compile(rf"\A\s*[\[{{`]|{any_of(OPENINGS).pattern}")
BETWEEN = re.compile(rf"(?:[\s;,]|```(?:json)?|</tool_call>|{any_of(MARKERS).pattern})*")
FUNCTION = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class SentChat(Protocol):
    """The body of a chat, as `server.requests` reads it."""

    messages: list[Any]
    tools: list[Any]
    chat_template_kwargs: dict[str, Any]
    reasoning_effort: Any
    reasoning_budget_tokens: int

    def generation_request(self, index: int, vocabulary: BaseTokenizer, day: date, seed: int) -> GenerationRequest: ...

    def request_for(
        self, prompt_ids: list[int], vocabulary: BaseTokenizer, index: int, seed: int
    ) -> GenerationRequest: ...

    def turns_and_replayed_text(self) -> tuple[list[Message], str]: ...

    def without_namespaces(self) -> Self: ...

    def model_copy(self, *, update: dict[str, Any]) -> Self: ...


def predates_chat_formats(receipt: Receipt) -> bool:
    return receipt.format_version < FIRST_WITH_CHAT_FORMATS


def native_types(format_version: int) -> set[str]:
    return {1: FORMAT_1_TYPES, 2: FORMAT_2_TYPES}.get(format_version, NATIVE_TYPES)


def conventions_of(file: Gguf, format_version: int) -> Conventions:
    conventions = Conventions.of(file)
    if format_version >= FIRST_WITH_DEFAULTS:
        return conventions
    rules = {name: _ending_at_marks(rule) for name, rule in conventions.rules.items()}
    conventions = conventions._replace(composes=False, rules=rules, generation_defaults=GenerationDefaults())
    if format_version >= FIRST_WITH_CHAT_FORMATS:
        return conventions
    template = file.get(TEMPLATE, str, "")
    return conventions._replace(
        pre=file.get(KEY + "pre", str, "") or "default",
        endings=set(file.array(KEY + "tokens", str)).intersection(END_TOKENS),
        end_ids=[],
        templates={"default": template} if template else {},
        markers=set(),
        strips=False,
    )


def _ending_at_marks(rule: SplitRule) -> SplitRule:
    return rule._replace(as_run=tuple(pattern.replace(r"\p{M}&&", "&&") for pattern in rule.as_run))


def without_defaults(vocabulary: BaseTokenizer, format_version: int) -> BaseTokenizer:
    """Return a checkpoint's tokenizer with the generation defaults that a server of that format knew."""
    if format_version >= FIRST_WITH_DEFAULTS:
        return vocabulary
    view = copy.copy(vocabulary)
    view.generation_defaults = GenerationDefaults()
    return view


def has_later_keys(receipt: Receipt) -> bool:
    """Say whether a receipt of format 1 or 2 states what no server of that format did."""
    has_keys = receipt.chat_format or receipt.echo or receipt.repetition_penalty != 1
    return predates_chat_formats(receipt) and bool(has_keys)


def ignored_reasoning(sent: SentChat, receipt: Receipt) -> bool:
    """Say whether the body has settings of reasoning that the receipt's server did not know."""
    sets_reasoning = sent.chat_template_kwargs or sent.reasoning_effort or sent.reasoning_budget_tokens >= 0
    return predates_chat_formats(receipt) and bool(sets_reasoning)


def chat_as_served(sent: SentChat, index: int, receipt: Receipt, vocabulary: BaseTokenizer) -> GenerationRequest:
    """Return today's reading of the body, unless the receipt shows that of 0.1."""
    if receipt.format_version < FIRST_WITH_DEFAULTS:
        sent = sent.without_namespaces()
    asked = _stated(sent, index, receipt, vocabulary)
    if asked.prompt_ids == receipt.prompt_ids:
        return asked
    joined = sent.model_copy(update={"messages": run_together(sent.messages)})
    return _stated(joined, index, receipt, vocabulary)


def _stated(sent: SentChat, index: int, receipt: Receipt, vocabulary: BaseTokenizer) -> GenerationRequest:
    if predates_chat_formats(receipt):
        return sent.request_for(prompt_ids_of(sent, vocabulary, receipt.day), vocabulary, index, receipt.sampler.seed)
    asked = sent.generation_request(index, vocabulary, receipt.day, receipt.sampler.seed)
    if receipt.chat_format is None and asked.chat_format == ChatFormat():
        return asked.model_copy(update={"chat_format": None})
    return asked


def prompt_ids_of(sent: SentChat, vocabulary: BaseTokenizer, day: date) -> list[int]:
    """Reasoning stayed as it was sent, and tools that the template ignores were lost."""
    turns, replayed = sent.turns_and_replayed_text()
    template = vocabulary.template_for(sent.tools or None)
    tools = fit_tools(template, sent.tools or None)
    turns, _ = fit_to_template(template, turns, tools)
    prompt = vocabulary.encode_prepared(vocabulary.guarded(turns), vocabulary.guarded(tools), day)
    return prompt + vocabulary.encode_answer(replayed)


def finish_without_format(receipt: Receipt, output: Detokenizer) -> Finish:
    finish = finish_of(receipt, output)
    text, calls = split_calls(finish.text, receipt.functions if finish.reason == "stop" else {})
    return Finish(text, calls[: receipt.most_calls], "tool_calls") if calls else finish


def split_calls(text: str, functions: Functions) -> tuple[str, list[Call]]:
    """Return the text before the calls, and the calls. What is not a whole call of a known function stays text."""
    run_end = 0
    for opening in OPENING.finditer(text) if functions else ():
        if opening.start() < run_end:  # every marker of a run leads to the same place, which held no call
            continue
        run_end = _after_markers(text, opening.start())
        try:
            calls = list(_calls(text, opening.start(), functions))
            if calls:
                return text[: opening.start()].rstrip(), calls
        except (ValueError, RecursionError):
            continue
    return text, []


def _calls(text: str, at: int, functions: Functions) -> Iterator[Call]:
    at = _after_markers(text, at)
    while at < len(text):
        found = FUNCTION.match(text, at)
        if found:
            strings = functions.get(found[1], [])
            pairs = PARAMETER.findall(found[2])
            arguments = {name: value if name in strings else _parsed_if_json(value) for name, value in pairs}
            value = {"name": found[1], "arguments": arguments}
            at = found.end()
        else:
            value, at = json.JSONDecoder().raw_decode(text, at)
        for call in value if isinstance(value, list) else [value]:
            yield _call(call, functions)
        at = _after_markers(text, at)


def _after_markers(text: str, at: int) -> int:
    markers = BETWEEN.match(text, at)
    return markers.end() if markers else at


def _call(value: Any, functions: Functions) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"] in functions):
        raise ValueError("not a call")
    arguments = _parsed_if_json(value.get("arguments", value.get("parameters", {})))
    if not isinstance(arguments, dict):
        raise ValueError("not arguments")
    return Call(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _parsed_if_json(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value
