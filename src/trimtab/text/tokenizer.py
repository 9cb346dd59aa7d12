"""A checkpoint's tokenizer and chat template: text or turns in, token ids out."""

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

from trimtab.errors import InputError, reason
from trimtab.hub.source import Source
from trimtab.text.template import PLAIN, ChatTemplate, Message, Tools

# A Unicode noncharacter. Put inside a special token that a message spells out, it keeps that token as text.
GUARD = "\ufdd0"


class Tokenizer:
    def __init__(self, source: Source) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(source.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(
                f"{source.name} has no usable tokenizer.json ({reason(error)}); "
                "save its tokenizer there with transformers' save_pretrained."
            ) from None
        self._backend.no_padding()
        self._backend.no_truncation()
        added = self._backend.get_added_tokens_decoder().values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")

        settings = source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json")
        named = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        opening = self.decode(self.encode("")[:1])
        self._template = ChatTemplate(_read_template(source, settings.get("chat_template")) or opening + PLAIN, named)
        ends = source.read_json("generation_config.json").get("eos_token_id", source.config.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), self._backend.token_to_id(named.get("eos_token", ""))]
        self.stop_ids = {token for token in ends if token is not None}

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def encode(self, text: str) -> list[int]:
        """A document's ids, with the opening token if the model uses one."""
        return self._backend.encode(text).ids

    def encode_chat(self, messages: Sequence[Message], tools: Tools | None = None) -> tuple[list[int], list[bool]]:
        """A chat's ids, and for each whether the assistant wrote it. Its end-of-turn token is the assistant's."""
        turns, tools = self._guard([self._template.spelled_out(messages, tools), tools])
        text = self._template.render(turns, tools)
        answers = [
            self._answer_span(turns[: n + 1], tools, text)
            for n, turn in enumerate(turns)
            if turn["role"] == "assistant"
        ]
        ids, ends = self._encode_guarded(text)
        return ids, [any(start < end <= stop for start, stop in answers) for end in ends]

    def _guard(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + GUARD + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._guard(inner) for key, inner in value.items()}
        return list(map(self._guard, value)) if isinstance(value, list) else value

    def _answer_span(self, turns: Sequence[Message], tools: Tools | None, text: str) -> tuple[int, int]:
        """Where in the whole chat's `text` the last of `turns` stands."""
        asked = self._template.render(turns[:-1], tools, open_answer=True) if turns[:-1] else ""
        start = len(os.path.commonprefix([asked, text]))  # noqa: RUF071 (characters, not paths)
        answered = self._template.render(turns, tools).rstrip()
        if text.startswith(answered):
            return start, len(answered)
        # Reasoning templates render a turn differently once another follows it.
        closing = [found for found in self._special.finditer(text, start) if found.start() > start]
        return start, closing[0].end() if closing else len(text)

    def _encode_guarded(self, text: str) -> tuple[list[int], list[int]]:
        """Ids, and the offset in `text` at which each ends."""
        ids: list[int] = []
        ends: list[int] = []
        pieces = self._special.split(text) if GUARD in text else [text]
        for start, piece in zip(itertools.accumulate(map(len, pieces), initial=0), pieces, strict=False):
            self._backend.encode_special_tokens = GUARD in piece
            encoding = self._backend.encode(piece.replace(GUARD, ""), add_special_tokens=False)
            ids += encoding.ids
            ends += [start + end for _, end in encoding.offsets]
        self._backend.encode_special_tokens = False
        return ids, ends


def _read_template(source: Source, configured: str | list[dict[str, str]] | None) -> str | None:
    if (path := source.folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    if isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}.get("default")
    return configured
