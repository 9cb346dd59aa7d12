"""What a checkpoint's tokenizer and a GGUF's share: their interface, and the encoding of chats.

A control token that a message spells out must stay text. So `GUARD` is put inside it before the template is rendered,
and the tokenizer takes the guards out again once it has found the template's own control tokens.
"""

import copy
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any, Self

from trimtab.system.terminal import note
from trimtab.text.forms import (
    QUESTION,
    fit_to_template,
    fit_tools,
    ignores_tools,
    ignores_turns,
    with_tagged_thoughts,
    with_tools_in_a_turn,
)
from trimtab.text.generation_defaults import GenerationDefaults
from trimtab.text.images import ImageTexts
from trimtab.text.reasoning import THOUGHT_FORMATS, Effort, ThoughtFormatName, effort_variables, nearest_first
from trimtab.text.spans import GUARD, Span, SpanFinder
from trimtab.text.template import FIXED_DAY, PLAIN, ChatRefused, ChatTemplate, Message, Tools, is_learnt


class BaseTokenizer(ABC):
    tokens: list[str]  # by id
    stop_ids: set[int]
    opening: list[int]  # the BOS token, if llama.cpp starts every sequence with one: a text or a chat, and only once
    generation_defaults: GenerationDefaults
    _plain = PLAIN  # stands in for a template
    _control: re.Pattern[str]  # matches any control token

    def __init__(self, model: str, chat_templates: Mapping[str, str], named: Mapping[str, str]) -> None:
        """Take a model's templates by name, and the tokens that they know by names such as `bos_token`."""
        self.chat_templates = chat_templates
        self.chat_template = chat_templates.get("default")
        self.named = named
        # Each is compiled when it is first used, so that a broken one stops only the chats that need it.
        self._compile = functools.cache(lambda source, name: ChatTemplate(source, named, name, model))
        self._note_once = functools.cache(note)
        self._ids = functools.cache(lambda: {token: number for number, token in enumerate(self.tokens)})
        self._images: ImageTexts | None = None
        self.variables: dict[str, Any] = {}  # that templates get besides the chat

    @property
    def ids(self) -> dict[str, int]:
        return self._ids()

    def with_variables(self, variables: Mapping[str, Any]) -> Self:
        """Return a view whose templates get these variables."""
        view = copy.copy(self)
        view.variables = dict(variables)
        return view

    def showing(self, images: ImageTexts) -> Self:
        """Return a view that writes these images where a chat has their marks."""
        view = copy.copy(self)
        view._images = images
        return view

    def ending_answers(self) -> Self:
        """Return a view for a model with no template, with one in which each answer ends with the end token."""
        view = copy.copy(self)
        content = "{{ message.content }}"
        view.chat_template = self._plain.replace(content, content + "{{ eos_token if message.role == 'assistant' }}")
        return view

    def at_effort(self, effort: Effort | None) -> Self:
        """Return the view that `--reasoning-effort` asks for, with a note if the template does not follow it."""
        view = self.with_variables(self.variables_for(effort))
        if not effort:
            return view
        other = self.with_variables(self.variables_for("high" if effort == "none" else "none"))
        taken = view.variables.get("reasoning_effort", effort)
        if view._render(QUESTION, None, True) == other._render(QUESTION, None, True):
            self._note_once("The chat template has no switch for reasoning, so --reasoning-effort changes no prompt.")
        elif taken != effort:
            self._note_once(f"The chat template has no reasoning effort of {effort}, so {taken} is used.")
        return view

    def variables_for(self, effort: Effort | None) -> dict[str, Any]:
        """Return the template's variables for the nearest effort that it takes."""
        for level in nearest_first(effort) if effort else ():
            with suppress(ChatRefused):
                self.with_variables(effort_variables(level))._render(QUESTION, None, True)
                return effort_variables(level)
        return effort_variables(effort)

    def thought_format(self, tools: Tools | None = None) -> ThoughtFormatName | None:
        """Return the format whose markers the template writes, or else the vocabulary has."""
        source = self.template_for(tools).source
        formats = THOUGHT_FORMATS.items()
        written = [
            name
            for name, format in formats
            if format.opening in source or (format.closing in source and not format.then)
        ]
        known = (
            name for name, format in formats if format.tokens and all(token in self.ids for token in format.tokens)
        )
        return written[0] if written else next(known, None)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return a document's ids, with the tokens that the model puts around one. Special tokens count as such."""

    @abstractmethod
    def encode_answer(self, text: str) -> list[int]:
        """Return the usual ids of text that continues a prompt."""

    @abstractmethod
    def spell(self, number: int) -> bytes:
        """Return the bytes that a token adds to the text, which may be part of a character."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text, with control tokens spelled out."""

    def has_control_tokens(self, text: str) -> bool:
        return bool(self._control.search(text))

    def guarded(self, value: Any) -> Any:
        """Return any JSON value with `GUARD` inside each control token that its strings spell."""
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + GUARD + found[0][1:], value)
        if isinstance(value, dict):
            return {self.guarded(key): self.guarded(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.guarded(inner) for inner in value]
        return value

    def encode_document(self, text: str, ends: bool = False) -> list[int]:
        """Do as `encode`, with one BOS even if the text spells its own. A text that `ends` closes with an end token."""
        ids = self.encode(text)
        if self.opening and ids[:2] == 2 * self.opening:
            ids = ids[1:]
        has_ended = any(token in self.stop_ids for token in ids[1:][-2:])  # a line end may follow one
        if ends and self.stop_ids and not has_ended:
            ids.append(self.ids.get(self.named.get("eos_token", ""), min(self.stop_ids)))
        return ids

    def echo(self, ids: Sequence[int]) -> str:
        """Return the text that `encode` gives these ids for, without the token or the space that it puts first."""
        opening = self.encode("")[:1]
        space = " " if " a" in self.decode(self.encode("a")) else ""
        return self.decode(ids[len(opening) :] if list(ids[:1]) == opening else ids).removeprefix(space)

    @abstractmethod
    def _encode_rendered(self, text: str, answers: Sequence[Span] = ()) -> tuple[list[int], list[bool]]:
        """Return the ids of a rendered chat that may hold guards, and for each whether it is scored."""

    def encode_prompt(self, chat: Sequence[Message], tools: Tools | None = None, day: date | None = None) -> list[int]:
        """Return the ids up to where the assistant's next answer starts. Without a `day`, the date is `FIXED_DAY`."""
        turns, tools, _ = self._prepare(chat, tools)
        return self.encode_prepared(turns, tools, day or FIXED_DAY)

    def encode_prepared(self, turns: Sequence[Message], tools: Tools | None, day: date) -> list[int]:
        """Do as `encode_prompt`, for a chat that is fitted to the template and `guarded` already."""
        text = self._render(turns, tools, True, day)
        if not text and self._source_for(tools):
            raise self.template_for(tools).broken("it writes nothing")
        return self._encode_rendered(text)[0]

    def encode_chat(self, messages: Sequence[Message], tools: Tools | None = None) -> tuple[list[int], list[bool]]:
        """Return a chat's ids, and for each whether it is scored, as an answer and its end-of-turn token are."""
        turns, tools, is_plainer = self._prepare(messages, tools)
        if not self._source_for(tools):
            self._note_once("The model has no chat template, so turns become paragraphs; restore it if it had one.")
        elif is_plainer:
            self._note_once("The chat template has no place for some system turns or tool calls, so they become text.")
        text = self._render(turns, tools)
        if not tools and ignores_turns(self.template_for(tools)):
            raise self.template_for(tools).broken("it writes no turn")
        finder = SpanFinder(lambda some, as_prompt: self._render(some, tools, as_prompt), self._control)
        answers = [turn for turn in turns if turn["role"] == "assistant"]
        spans = zip(answers, finder.answers(turns, text), strict=True)
        return self._encode_rendered(text, [span for turn, span in spans if is_learnt(turn)])

    def encode_each_answer(
        self, messages: Sequence[Message], tools: Tools | None = None
    ) -> list[tuple[list[int], list[bool]]]:
        """Do as `encode_chat`, in as many rows as it takes to show each answer as it is when it comes last.

        Reasoning templates drop an answer's reasoning once another question follows it.
        """
        turns = list(messages)
        rendered = {
            place: self._render(*self._prepare(turns[: place + 1], tools)[:2]).rstrip()
            for place, turn in enumerate(turns)
            if is_learnt(turn) and (place or len(turns) == 1)
        }
        rows = []
        while rendered:
            last = max(rendered)
            together = {place for place, text in rendered.items() if rendered[last].startswith(text)}
            shown = [
                turn if place in together else turn | {"weight": 0} for place, turn in enumerate(turns[: last + 1])
            ]
            rows.append(self.encode_chat(shown, tools))
            rendered = {place: text for place, text in rendered.items() if place not in together}
        return rows[::-1]

    def _source_for(self, tools: Tools | None) -> str | None:
        """Choose as transformers does: a template named `tool_use` takes the chats that offer tools."""
        return self.chat_template if tools is None else self.chat_templates.get("tool_use", self.chat_template)

    def template_for(self, tools: Tools | None) -> ChatTemplate:
        name = "tool_use" if tools is not None and "tool_use" in self.chat_templates else "default"
        return self._compile(self._source_for(tools) or self._plain, name)

    def _prepare(self, messages: Sequence[Message], tools: Tools | None) -> tuple[list[Message], Tools | None, bool]:
        template = self.template_for(tools)
        name = self.thought_format(tools)
        tools = fit_tools(template, tools)
        if tools and ignores_tools(template):
            messages = with_tools_in_a_turn(template, messages, tools)
        turns, is_plainer = fit_to_template(template, messages, tools, name)
        turns = self.guarded(turns)
        tools = self.guarded(tools)
        return with_tagged_thoughts(turns, template, name), tools, is_plainer

    def _render(
        self, turns: Sequence[Message], tools: Tools | None, as_prompt: bool = False, day: date = FIXED_DAY
    ) -> str:
        variables = self.guarded(self.variables)
        template = self.template_for(tools)
        return template.render(turns, tools, as_prompt=as_prompt, day=day, variables=variables, images=self._images)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern whose one group matches any of the tokens, the longest first."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
