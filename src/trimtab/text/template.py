"""Renders a chat template as transformers does, but by default on a fixed date, so that runs do not differ by day."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NotRequired, TypedDict

from trimtab.errors import InputError, reason
from trimtab.text.images import ImageTexts, as_parts, keys_in
from trimtab.text.sandbox import SANDBOX, Overrun, TemplateFailed

FIXED_DAY = date(2026, 1, 1)
# For a model that has no template: each turn is a paragraph.
PLAIN = "{% for message in messages %}{{ message.content }}\n\n{% endfor %}"
PROBE = "Is this shown?"

Tools = list[Any]  # the schemas of the functions that a chat may call


class Message(TypedDict):
    role: str
    content: str
    tool_calls: NotRequired[list[dict[str, Any]]]  # each like {"type": "function", "function": {"name", "arguments"}}
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    tools: NotRequired[str]  # as JSON, where Phi-4-mini's template looks for them
    reasoning_content: NotRequired[str]
    thinking: NotRequired[str]  # the same, as some templates name it
    weight: NotRequired[int]  # 0 for an answer that is context only, as in OpenAI's files for fine-tuning


def is_learnt(turn: Message) -> bool:
    """Say whether a turn is one that is trained on and scored."""
    return turn["role"] == "assistant" and turn.get("weight") != 0


class ChatRefused(InputError):
    """The template does not take this chat, though it may take others."""


class ChatTemplate:
    def __init__(
        self, template: str, special_tokens: Mapping[str, str], name: str = "default", model: str = "the model"
    ) -> None:
        self.source = template
        self._special_tokens = special_tokens
        self._title = f"The {name} chat template of {model}"
        try:
            self._run(None)
        except TemplateFailed as error:
            raise self.broken(reason(error)) from None

    def broken(self, how: str) -> InputError:
        return InputError(f"{self._title} is broken or cut off ({how}); restore it.")

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools | None = None,
        *,
        as_prompt: bool = False,
        day: date = FIXED_DAY,
        variables: Mapping[str, Any] | None = None,
        images: ImageTexts | None = None,
    ) -> str:
        known = images.by_key if images else {}
        shown = [self._as_shown(turn, known) for turn in messages]
        text = self._render(shown, tools, as_prompt, day, variables)
        return self._with_images(text, keys_in(messages, known), images) if images else text

    def _as_shown(self, turn: Message, images: Mapping[str, str]) -> Mapping[str, object]:
        if self._needs_parts or (images and keys_in([turn], images)):
            return {**turn, "content": as_parts(turn["content"], images)}
        return turn

    @cached_property
    def _needs_parts(self) -> bool:
        """Say whether a turn's text is shown only if it comes as a list of parts, as in SmolVLM."""

        def shows(content: object) -> bool:
            try:
                return PROBE in self._render([{"role": "user", "content": content}], None, True, FIXED_DAY, None)
            except ChatRefused:
                return False

        return not shows(PROBE) and shows(as_parts(PROBE, {}))

    def _with_images(self, text: str, keys: list[str], images: ImageTexts) -> str:
        first, *others = text.split(images.placeholder)
        if len(others) != len(keys):
            raise ChatRefused(
                f"the model's chat template shows {len(others)} of {len(keys)} images; move or remove them."
            )
        return first + "".join(images.by_key[key] + other for key, other in zip(keys, others, strict=True))

    def _render(
        self,
        messages: Sequence[Mapping[str, object]],
        tools: Tools | None,
        as_prompt: bool,
        day: date,
        variables: Mapping[str, Any] | None,
    ) -> str:
        chat = {
            **self._special_tokens,
            "documents": None,
            **(variables or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": as_prompt,
            "strftime_now": day.strftime,
        }
        try:
            return self._run(chat)
        except TemplateFailed as error:
            raise ChatRefused(
                f"the model's chat template refuses this chat ({reason(error)}); correct its turns."
            ) from None

    def _run(self, variables: dict[str, Any] | None) -> str:
        try:
            return SANDBOX.run(self.source, variables)
        except Overrun as error:
            raise InputError(f"{self._title} {error}; use another template, or a shorter chat.") from None
