"""What a checkpoint's tokenizer and a GGUF's share: their interface, and the encoding of chats.

A control token that a message spells out must stay text. So `GUARD` is put inside it before the template is rendered,
and the tokenizer takes the guards out again once it has found the template's own control tokens.
"""

import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any

from trimtab.errors import InputError
from trimtab.terminal import note
from trimtab.text.forms import fit_to_template
from trimtab.text.template import FIXED_DAY, PLAIN, ChatTemplate, Message, Tools

GUARD = "\ufdd0"  # a Unicode noncharacter

Span = tuple[int, int]  # start and stop, in characters


class BaseTokenizer(ABC):
    tokens: list[str]  # by id
    stop_ids: set[int]
    _plain = PLAIN  # stands in for a template
    _control: re.Pattern[str]  # matches any control token

    def __init__(self, chat_templates: Mapping[str, str], named: Mapping[str, str]) -> None:
        """Take the templates by name, and the tokens that they know by names such as `bos_token`."""
        self.chat_templates, self.chat_template, self.named = chat_templates, chat_templates.get("default"), named
        # Each is compiled when it is first used, so that a broken one stops only the chats that need it.
        self._compile = functools.cache(lambda source: ChatTemplate(source, named))
        self._note_once = functools.cache(note)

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

    def echo(self, ids: Sequence[int]) -> str:
        """Return the text that `encode` gives these ids for, without the token or the space that it puts first."""
        opening = self.encode("")[:1]
        space = " " * (" a" in self.decode(self.encode("a")))
        return self.decode(ids[len(opening) :] if list(ids[:1]) == opening else ids).removeprefix(space)

    @abstractmethod
    def _encode_rendered(self, text: str, answers: Sequence[Span] = ()) -> tuple[list[int], list[bool]]:
        """Return the ids of a rendered chat that may hold guards, and for each whether it is scored."""

    def encode_prompt(self, chat: Sequence[Message], tools: Tools | None = None, day: date | None = None) -> list[int]:
        """Return the ids up to where the assistant's next answer starts. Without a `day`, the date is `FIXED_DAY`."""
        turns, tools, _ = self._prepare(chat, tools)
        text = self._template_for(tools).render(turns, tools, as_prompt=True, day=day or FIXED_DAY)
        return self._encode_rendered(text)[0]

    def encode_chat(self, messages: Sequence[Message], tools: Tools | None = None) -> tuple[list[int], list[bool]]:
        """Return a chat's ids, and for each whether it is scored, as an answer and its end-of-turn token are."""
        turns, tools, is_plainer = self._prepare(messages, tools)
        if not self._source_for(tools):
            self._note_once("The model has no chat template, so turns become paragraphs; restore it if it had one.")
        elif is_plainer:
            self._note_once("The chat template has no place for some system turns or tool calls, so they become text.")
        text = self._template_for(tools).render(turns, tools)
        answers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        return self._encode_rendered(text, [self._answer_span(turns, number, tools, text) for number in answers])

    def _source_for(self, tools: Tools | None) -> str | None:
        """Choose as transformers does: a template named `tool_use` takes the chats that offer tools."""
        return self.chat_template if tools is None else self.chat_templates.get("tool_use", self.chat_template)

    def _template_for(self, tools: Tools | None) -> ChatTemplate:
        return self._compile(self._source_for(tools) or self._plain)

    def _prepare(self, messages: Sequence[Message], tools: Tools | None) -> tuple[list[Message], Tools | None, bool]:
        turns, is_plainer = fit_to_template(self._template_for(tools), messages, tools)
        return _guarded(turns, self._control), _guarded(tools, self._control), is_plainer

    def _answer_span(self, turns: list[Message], number: int, tools: Tools | None, text: str) -> Span:
        """Return where turn `number` stands in `text`, the whole chat's rendering."""

        def render(some: Sequence[Message], as_prompt: bool = False) -> str:
            try:
                return self._template_for(tools).render(some, tools, as_prompt=as_prompt) if some else ""
            except InputError:  # a template may refuse the start of a chat that it takes whole
                return ""

        def place(some: list[Message], which: int, content: str, as_prompt: bool = False) -> int:
            """Return where the rendering first changes when a turn has this content."""
            changed = [*some[:which], some[which] | {"content": content}, *some[which + 1 :]]
            return common_prefix_length(render(some, as_prompt), render(changed, as_prompt))

        before, content = turns[:number], turns[number]["content"]
        asked, answered = render(before, as_prompt=True), render(turns[: number + 1]).rstrip()
        if answered and text.startswith(answered) and (asked or not before):
            return common_prefix_length(asked, text), len(answered)
        # Reasoning templates render turns differently once others follow, so each end is found from a turn's text.
        if asked:
            longer = (before[-1]["content"] or "").rstrip() + GUARD
            start = place(turns, number - 1, longer)
            start += common_prefix_length(asked[place(before, number - 1, longer, as_prompt=True) :], text[start:])
        else:
            start = place(turns, number, GUARD)
        said = max(start, place(turns, number, content.rstrip() + GUARD)) if content else start
        closers = list(self._control.finditer(text, said))
        usual = [found for found in closers if answered.endswith(found[0])]
        return start, (usual or closers)[0].end() if closers else len(text)


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return len(os.path.commonprefix([first, second]))  # type: ignore[list-item]  # noqa: RUF071 (not paths)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern whose one group matches any of the tokens, the longest first."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _guarded(value: Any, control: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return control.sub(lambda found: found[0][0] + GUARD + found[0][1:], value)
    if isinstance(value, dict):
        return {_guarded(key, control): _guarded(inner, control) for key, inner in value.items()}
    return [_guarded(inner, control) for inner in value] if isinstance(value, list) else value
