"""A checkpoint's tokenizer and chat template: text or turns in, token ids out."""

import functools
import os
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import tokenizers

from trimtab.errors import InputError, reason
from trimtab.models.source import Source
from trimtab.terminal import note
from trimtab.text.forms import fitted
from trimtab.text.guard import GUARD, any_of, guarded
from trimtab.text.pieces import BytePairs, SentencePieces
from trimtab.text.template import PLAIN, ChatTemplate, Message, Tools

LONER = "\x02"


class Located(NamedTuple):
    text: str
    ids: list[int]
    spans: list[tuple[int, int]]  # of the text, for each token
    turns: list[tuple[int, int]]  # the stretch that holds what the template made of each turn's content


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
        self._added = self._backend.get_added_tokens_decoder()
        self.specials = {token.content for token in self._added.values() if token.special}
        self._special = any_of(self.specials)
        self._pieces = BytePairs if "ByteLevel" in repr(self._backend.decoder) else SentencePieces

        settings = source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json")
        self.named = named = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        opening = self.decode(self.encode("")[:1])
        template = _read_template(source, settings.get("chat_template"))
        self.chat_template, self._template = template, ChatTemplate(template or opening + PLAIN, named)
        self._note_once = functools.cache(note)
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

    def encode_piece(self, text: str) -> list[int]:
        """With no token around it."""
        return self._backend.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def tokens(self) -> list[str]:
        return [self._backend.id_to_token(number) or "" for number in range(max(self.vocabulary.values()) + 1)]

    def spell(self, number: int) -> bytes:
        """What a token adds to the text. It may be part of a character."""
        if added := self._added.get(number):
            return b"" if added.special else added.content.encode()
        return self._pieces.spell(self._backend.id_to_token(number) or "")

    def encode_answer(self, text: str) -> list[int]:
        """The usual ids of text that continues a prompt. A character that joins with none takes any opening space."""
        alone, both = (self.encode_piece(LONER + one) for one in ("", text))
        return both[len(alone) :]

    def encode_prompt(self, messages: Sequence[Message], tools: Tools | None, day: date) -> list[int]:
        """The ids up to where the assistant's next answer starts."""
        turns, tools = guarded([fitted(self._template, messages, tools)[0], tools], self._special)
        return self._encode_guarded(self._template.on(day).render(turns, tools, open_answer=True))[0]

    def encode_chat(self, messages: Sequence[Message], tools: Tools | None = None) -> tuple[list[int], list[bool]]:
        """A chat's ids, and for each whether the assistant wrote it. Its end-of-turn token is the assistant's."""
        turns, plainer = fitted(self._template, messages, tools)
        if not self.chat_template:
            self._note_once(
                "The model has no chat template, so turns become paragraphs; if it should, add a chat_template.jinja."
            )
        elif plainer:
            self._note_once(
                "The chat template has no place for some system turns or tool calls, so they become plain text."
            )
        turns, tools = guarded([turns, tools], self._special)
        text = self._template.render(turns, tools)
        answers = [
            self._answer_span(turns, n, tools, text) for n, turn in enumerate(turns) if turn["role"] == "assistant"
        ]
        answers = [(start - text.count(GUARD, 0, start), stop - text.count(GUARD, 0, stop)) for start, stop in answers]
        ids, spans = self._encode_guarded(text)
        return ids, [any(start < end <= stop for start, stop in answers) for _, end in spans]

    def locate(self, content: str | Sequence[Message], tools: Tools | None = None) -> Located:
        """A document or a chat as the model reads it, with the place of each token and each turn."""
        if isinstance(content, str):
            encoding = self._backend.encode(content)
            return Located(content, encoding.ids, encoding.offsets, [(0, len(content))])

        def render(messages: Sequence[Message]) -> str:
            return self._template.render(*guarded([fitted(self._template, messages, tools)[0], tools], self._special))

        whole = render(content)
        text, turns = whole.replace(GUARD, ""), []
        for number, turn in enumerate(content):  # a turn lies where the rendering changes without it
            other = render([*content[:number], turn | {"content": LONER}, *content[number + 1 :]]).replace(GUARD, "")
            turns.append((_shared(text, other), len(text) - _shared(text[::-1], other[::-1])))
        return Located(text, *self._encode_guarded(whole), turns)

    def _answer_span(self, turns: list[Message], number: int, tools: Tools | None, text: str) -> tuple[int, int]:
        """Where in the whole chat's `text` turn `number` stands."""

        def render(some: Sequence[Message], open_answer: bool = False) -> str:
            try:
                return self._template.render(some, tools, open_answer=open_answer) if some else ""
            except InputError:  # a template may refuse the start of a chat that it takes whole
                return ""

        def place(some: list[Message], which: int, content: str, open_answer: bool = False) -> int:
            """Where the rendering first changes when a turn has this content."""
            changed = [*some[:which], some[which] | {"content": content}, *some[which + 1 :]]
            return _shared(render(some, open_answer), render(changed, open_answer))

        before, content = turns[:number], turns[number]["content"]
        asked, answered = render(before, open_answer=True), render(turns[: number + 1]).rstrip()
        if answered and text.startswith(answered) and (asked or not before):
            return _shared(asked, text), len(answered)
        # Reasoning templates render turns differently once others follow, so each end is found from a turn's text.
        if asked:
            longer = (before[-1]["content"] or "").rstrip() + GUARD
            start = place(turns, number - 1, longer)
            start += _shared(asked[place(before, number - 1, longer, open_answer=True) :], text[start:])
        else:
            start = place(turns, number, GUARD)
        said = max(start, place(turns, number, content.rstrip() + GUARD)) if content else start
        closers = list(self._special.finditer(text, said))
        usual = [found for found in closers if answered.endswith(found[0])]
        return start, (usual or closers)[0].end() if closers else len(text)

    def _encode_guarded(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and each one's span of the text without its guards."""
        ids, spans, start = list[int](), list[tuple[int, int]](), 0
        for piece in self._special.split(text) if GUARD in text else [text]:
            self._backend.encode_special_tokens = GUARD in piece
            encoding = self._backend.encode(piece.replace(GUARD, ""), add_special_tokens=False)
            ids += encoding.ids
            spans += [(start + first, start + end) for first, end in encoding.offsets]
            start += len(piece) - piece.count(GUARD)
        self._backend.encode_special_tokens = False
        return ids, spans


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters, not paths)


def _read_template(source: Source, configured: str | list[dict[str, str]] | None) -> str | None:
    if (path := source.folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    if isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}.get("default")
    return configured
