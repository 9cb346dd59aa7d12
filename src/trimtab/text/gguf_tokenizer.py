"""A GGUF's tokenizer, which gives llama.cpp's ids."""

import string
import unicodedata
from collections.abc import Sequence
from datetime import date

from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf
from trimtab.system.terminal import note_once
from trimtab.text.chat import BaseTokenizer, any_of
from trimtab.text.conventions import KEY, PHI3_UNSTRIPPED, Conventions, Kind
from trimtab.text.pieces import BytePairs, CharacterPairs, SentencePieces
from trimtab.text.spans import GUARD, Span, common_prefix_length
from trimtab.text.template import ChatTemplate, Message, Tools

ROLES = ("bos", "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # all but the first end an answer


class GgufTokenizer(BaseTokenizer):
    def __init__(self, file: Gguf, conventions: Conventions | None = None) -> None:
        conventions = conventions or Conventions.of(file)
        self._file = file
        self.tokens = file.array(KEY + "tokens", str)
        self._strips = conventions.strips
        self._composes = conventions.composes
        self.generation_defaults = conventions.generation_defaults
        self._kinds = self._by_token("token_type", int, Kind.NORMAL.value)
        ids = {token: number for number, token in enumerate(self.tokens)}
        self._pieces, opens = self._read_model(ids, conventions)

        usual = {"bos": 1, "eos": 2} if isinstance(self._pieces, SentencePieces) else {}
        named = {role: file.get(f"{KEY}{role}_token_id", int, usual.get(role, -1)) for role in ROLES}
        named = {role: number for role, number in named.items() if 0 <= number < len(self.tokens)}
        texts = {f"{role}_token": self.tokens[number] for role, number in named.items()}
        super().__init__(str(file.path), conventions.templates, texts)
        self.opening = [named["bos"]] if opens and "bos" in named else []
        closes = file.get(KEY + "add_eos_token", bool, False) and "eos" in named
        self._closing = [named["eos"]] if closes else []

        endings = {ids[text] for text in conventions.endings}
        self.stop_ids = endings | {number for role, number in named.items() if role != "bos"}
        self.stop_ids |= {number for number in conventions.end_ids if 0 <= number < len(self.tokens)}
        for number in endings:
            self._kinds[number] = Kind.CONTROL
        whole = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
        special = [number for number, kind in enumerate(self._kinds) if kind in whole and self.tokens[number]]
        self._special = sorted(special, key=lambda number: -len(self.tokens[number].encode()))
        control = {self.tokens[number] for number in special if self._kinds[number] != Kind.USER_DEFINED}
        self._control = any_of(control | conventions.markers)

    def _read_model(
        self, ids: dict[str, int], conventions: Conventions
    ) -> tuple[BytePairs | CharacterPairs | SentencePieces, bool]:
        """Return what cuts plain text into tokens, and whether a text starts with BOS."""
        file = self._file
        model = self._file.get(KEY + "model", str)
        if model == "llama":
            scores = self._by_token("scores", float, 0.0)
            adds_space = file.get(KEY + "add_space_prefix", bool, True)
            return SentencePieces(ids, scores, adds_space), file.get(KEY + "add_bos_token", bool, True)
        if model == "gemma4":
            return CharacterPairs(ids, file.array(KEY + "merges", str)), True  # whatever the file says
        pre = conventions.pre
        rule = conventions.rules.get(pre)
        if model != "gpt2" or not rule:
            raise InputError(
                f"{file.path} has the tokenizer {model!r}/{file.metadata.get(KEY + 'pre')!r}, which is not supported; "
                f"use one that is SentencePiece, Gemma 4's, or byte-level with {', '.join(conventions.rules)}."
            )
        if not file.metadata.get(KEY + "pre"):
            effect = "text may be split wrongly" if pre == "default" else f"{pre}, which fits its tokens, is assumed"
            note_once(f"{file.path} does not name its pre-tokenizer, so {effect}; a newer conversion would name it.")
        return BytePairs(ids, file.array(KEY + "merges", str), rule), file.get(KEY + "add_bos_token", bool, rule.opens)

    @property
    def used_tokens(self) -> list[str]:
        """Return the vocabulary by id, with "" for a spare row."""
        return ["" if kind == Kind.UNUSED else token for token, kind in zip(self.tokens, self._kinds, strict=True)]

    @property
    def template(self) -> ChatTemplate | None:
        return self.template_for(None) if self.chat_template else None

    def require_template(self) -> None:
        if not self.template:
            raise InputError(f"{self._file.path} has no chat template; continue text with `trimtab run --raw`.")

    def encode(self, text: str) -> list[int]:
        return self.opening + self.encode_piece(text) + self._closing

    def encode_answer(self, text: str) -> list[int]:
        return self._pieces.encode(self._normalized(text.encode(errors="replace").decode()), opens=False)

    def encode_prompt(self, chat: Sequence[Message], tools: Tools | None = None, day: date | None = None) -> list[int]:
        if not self._source_for(tools):
            self.require_template()
        return super().encode_prompt(chat, tools, day)

    def decode(self, ids: Sequence[int]) -> str:
        known = (number for number in ids if number < len(self.tokens))  # another model may have more spare rows
        return b"".join(self.spell(number) or self.tokens[number].encode() for number in known).decode(errors="replace")

    def spell(self, number: int) -> bytes:
        kind = self._kinds[number]
        token = self.tokens[number]
        if kind in (Kind.NORMAL, Kind.BYTE):
            return self._pieces.spell(token)
        return token.encode() if kind == Kind.USER_DEFINED else b""

    def _encode_rendered(self, text: str, answers: Sequence[Span] = ()) -> tuple[list[int], list[bool]]:
        """Score the last answer alone, and end with it, since the engine generates all that follows a prompt."""
        start, stop = answers[-1] if answers else (len(text), len(text))
        ids = self.encode_piece(text[:stop])
        first = common_prefix_length(self.encode_piece(text[:start]), ids) if answers else len(ids)
        opening = [] if ids[:1] == self.opening else self.opening
        return opening + ids, [False] * (len(opening) + first) + [True] * (len(ids) - first)

    def encode_piece(self, text: str) -> list[int]:
        """Return the text's ids, with no token added around them."""
        text = text.encode(errors="replace").decode()  # bytes that a terminal could not decode arrive as surrogates
        parts: list[str | int] = [text]
        for number in self._special:
            token = self.tokens[number]
            if token in text:
                dropped = string.whitespace if self._strips and token not in PHI3_UNSTRIPPED else ""
                parts = [piece for part in parts for piece in _split(part, token, number, dropped)]
        ids = []
        for part in filter(lambda part: part != "", parts):
            ids += [part] if isinstance(part, int) else self._pieces.encode(self._normalized(part.replace(GUARD, "")))
        return ids

    def _normalized(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self._composes else text

    def _by_token(self, name: str, kind: type, default: float) -> list:  # type: ignore[type-arg]
        values = self._file.array(KEY + name, kind, [default] * len(self.tokens))
        if len(values) != len(self.tokens):
            raise self._file.damaged(f"it has {len(values):,} of {KEY}{name} for {len(self.tokens):,} tokens")
        return list(values)


def _split(part: str | int, token: str, number: int, dropped: str) -> list[str | int]:
    """Cut text at a token, which becomes its number. Any `dropped` characters right after it go."""
    if isinstance(part, int):
        return [part]
    first, *others = part.split(token)
    return [first, *(part for piece in others for part in (number, piece.lstrip(dropped)))]
