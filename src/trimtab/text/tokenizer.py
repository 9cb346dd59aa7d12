"""A checkpoint's tokenizer, read from its tokenizer.json."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from trimtab.errors import InputError, reason
from trimtab.models.source import Source
from trimtab.text.chat import GUARD, BaseTokenizer, Span, any_of, common_prefix_length
from trimtab.text.pieces import BytePairs, SentencePieces
from trimtab.text.template import PLAIN, ChatTemplate, Message, Tools

LONER = "\x02"  # a character that merges with no other


class Located(NamedTuple):
    text: str
    ids: list[int]
    spans: list[Span]  # of the text, for each token
    turns: list[Span]  # the stretch that holds what the template made of each turn's content


class Tokenizer(BaseTokenizer):
    def __init__(self, source: Source) -> None:
        try:
            changed, path = source.changed.get("tokenizer.json"), source.folder / "tokenizer.json"
            self._backend = tokenizers.Tokenizer.from_buffer(
                json.dumps(changed).encode() if changed else path.read_bytes()
            )
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(
                f"{source.name} has no usable tokenizer.json ({reason(error)}); "
                "save its tokenizer there with transformers' save_pretrained."
            ) from None
        self._backend.no_padding()
        self._backend.no_truncation()
        self._added = self._backend.get_added_tokens_decoder()
        self.specials = {token.content for token in self._added.values() if token.special}
        self._control = any_of(self.specials)
        self._pieces = BytePairs if "ByteLevel" in repr(self._backend.decoder) else SentencePieces

        settings = source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json")
        self.named = named = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        opening = self.decode(self.encode("")[:1])
        super().__init__(_read_template(source, settings.get("chat_template")))
        self._template = ChatTemplate(self.chat_template or opening + PLAIN, named)
        ends = source.read_json("generation_config.json").get("eos_token_id", source.config.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), self._backend.token_to_id(named.get("eos_token", ""))]
        self.stop_ids = {token for token in ends if token is not None}

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text).ids

    def encode_piece(self, text: str) -> list[int]:
        """Return the text's ids, with no token added around them."""
        return self._backend.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def tokens(self) -> list[str]:  # type: ignore[override]
        return [self._backend.id_to_token(number) or "" for number in range(max(self.vocabulary.values()) + 1)]

    def spell(self, number: int) -> bytes:
        if added := self._added.get(number):
            return b"" if added.special else added.content.encode()
        return self._pieces.spell(self._backend.id_to_token(number) or "")

    def encode_answer(self, text: str) -> list[int]:
        """Return the ids of text that continues a prompt. `LONER` takes the space that may open a text."""
        alone, both = (self.encode_piece(LONER + one) for one in ("", text))
        return both[len(alone) :]

    def locate(self, content: str | Sequence[Message], tools: Tools | None = None) -> Located:
        """Return a document or a chat as the model reads it, with the place of each token and each turn."""
        if isinstance(content, str):
            encoding = self._backend.encode(content)
            return Located(content, encoding.ids, encoding.offsets, [(0, len(content))])

        def render(messages: Sequence[Message]) -> str:
            return self._template.render(*self._prepare(messages, tools)[:2])

        whole = render(content)
        text, turns = whole.replace(GUARD, ""), []
        for number, turn in enumerate(content):  # a turn lies where the rendering changes without it
            other = render([*content[:number], turn | {"content": LONER}, *content[number + 1 :]]).replace(GUARD, "")
            turns.append((common_prefix_length(text, other), len(text) - common_prefix_length(text[::-1], other[::-1])))
        return Located(text, *self._encode_guarded(whole), turns)

    def _encode_rendered(self, text: str, answers: Sequence[Span] = ()) -> tuple[list[int], list[bool]]:
        answers = [(start - text.count(GUARD, 0, start), stop - text.count(GUARD, 0, stop)) for start, stop in answers]
        ids, spans = self._encode_guarded(text)
        return ids, [any(start < end <= stop for start, stop in answers) for _, end in spans]

    def _encode_guarded(self, text: str) -> tuple[list[int], list[Span]]:
        """Return the ids, and each one's span of the text without its guards."""
        ids, spans, start = list[int](), list[Span](), 0
        for piece in self._control.split(text) if GUARD in text else [text]:
            self._backend.encode_special_tokens = GUARD in piece
            encoding = self._backend.encode(piece.replace(GUARD, ""), add_special_tokens=False)
            ids += encoding.ids
            spans += [(start + first, start + end) for first, end in encoding.offsets]
            start += len(piece) - piece.count(GUARD)
        self._backend.encode_special_tokens = False
        return ids, spans


def _read_template(source: Source, configured: str | list[dict[str, str]] | None) -> str | None:
    if (path := source.folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    if isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}.get("default")
    return configured
