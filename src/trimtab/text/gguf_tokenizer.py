"""A GGUF's tokenizer, which gives llama.cpp's ids."""

from collections.abc import Sequence
from datetime import date
from enum import IntEnum
from functools import cached_property

from trimtab.errors import InputError
from trimtab.gguf.header import Gguf
from trimtab.text.chat import GUARD, BaseTokenizer, Span, any_of, common_prefix_length
from trimtab.text.pieces import BytePairs, SentencePieces
from trimtab.text.splitting import RULES
from trimtab.text.template import PLAIN, ChatTemplate, Message, Tools

KEY = "tokenizer.ggml."
# Files often name only one of a model's end tokens, so llama.cpp also knows them by their text.
ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>"),
)
ROLES = ("bos", "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # all but the first end an answer


class Kind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class GgufTokenizer(BaseTokenizer):
    def __init__(self, file: Gguf) -> None:
        super().__init__(file.get("tokenizer.chat_template", str, ""))
        self._file, self.tokens = file, file.array(KEY + "tokens", str)
        self._kinds = self._by_token("token_type", int, Kind.NORMAL.value)
        ids = {token: number for number, token in enumerate(self.tokens)}
        model = file.get(KEY + "model", str)
        self._pieces: BytePairs | SentencePieces
        if model == "llama":
            adds_space = file.get(KEY + "add_space_prefix", bool, True)
            self._pieces = SentencePieces(ids, self._by_token("scores", float, 0.0), adds_space)
            opens, usual = True, {"bos": 1, "eos": 2}
        elif rule := RULES.get(file.get(KEY + "pre", str, "default")) if model == "gpt2" else None:
            self._pieces = BytePairs(ids, file.array(KEY + "merges", str), rule)
            opens, usual = rule.whole_words, {}
        else:
            raise InputError(
                f"{file.path} has the tokenizer {model!r}/{file.metadata.get(KEY + 'pre')!r}, which is not supported; "
                f"use one that is SentencePiece, or byte-level with {', '.join(RULES)}."
            )
        named = {role: file.get(f"{KEY}{role}_token_id", int, usual.get(role, -1)) for role in ROLES}
        self._named = {role: number for role, number in named.items() if 0 <= number < len(self.tokens)}
        opens = file.get(KEY + "add_bos_token", bool, opens) and "bos" in self._named
        self._opening = [self._named["bos"]] if opens else []
        closes = file.get(KEY + "add_eos_token", bool, False) and "eos" in self._named
        self._closing = [self._named["eos"]] if closes else []

        endings = {ids[text] for text in ENDINGS if text in ids}
        self.stop_ids = endings | {number for role, number in self._named.items() if role != "bos"}
        for number in endings:
            self._kinds[number] = Kind.CONTROL
        whole = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        special = [number for number, kind in enumerate(self._kinds) if kind in whole and self.tokens[number]]
        self._special = sorted(special, key=lambda number: -len(self.tokens[number].encode()))
        self._control = any_of(self.tokens[number] for number in special if self._kinds[number] != Kind.USER_DEFINED)

    @cached_property
    def _template(self) -> ChatTemplate:  # type: ignore[override]  # lazy, so that a broken one stops only chats
        named = {f"{role}_token": self.tokens[number] for role, number in self._named.items()}
        return ChatTemplate(self.chat_template or PLAIN, named)

    @property
    def template(self) -> ChatTemplate | None:
        return self._template if self.chat_template else None

    def require_template(self) -> None:
        if not self.template:
            raise InputError(f"{self._file.path} has no chat template; continue text with `trimtab run --raw`.")

    def encode(self, text: str) -> list[int]:
        return self._opening + self.encode_piece(text) + self._closing

    def encode_answer(self, text: str) -> list[int]:
        return self._pieces.encode(text.encode(errors="replace").decode(), opens=False)

    def encode_prompt(self, chat: Sequence[Message], tools: Tools | None = None, day: date | None = None) -> list[int]:
        self.require_template()
        return super().encode_prompt(chat, tools, day)

    def decode(self, ids: Sequence[int]) -> str:
        known = (number for number in ids if number < len(self.tokens))  # another model may have more spare rows
        return b"".join(self.spell(number) or self.tokens[number].encode() for number in known).decode(errors="replace")

    def spell(self, number: int) -> bytes:
        kind, token = self._kinds[number], self.tokens[number]
        if kind in (Kind.NORMAL, Kind.BYTE):
            return self._pieces.spell(token)
        return token.encode() if kind == Kind.USER_DEFINED else b""

    def _encode_rendered(self, text: str, answers: Sequence[Span] = ()) -> tuple[list[int], list[bool]]:
        """Score the last answer alone, and end with it, since the engine generates all that follows a prompt."""
        start, stop = answers[-1] if answers else (len(text), len(text))
        ids = self.encode_piece(text[:stop])
        first = common_prefix_length(self.encode_piece(text[:start]), ids) if answers else len(ids)
        opening = [] if ids[:1] == self._opening else self._opening
        return opening + ids, [False] * (len(opening) + first) + [True] * (len(ids) - first)

    def encode_piece(self, text: str) -> list[int]:
        """Return the text's ids, with no token added around them."""
        text = text.encode(errors="replace").decode()  # bytes that a terminal could not decode arrive as surrogates
        parts: list[str | int] = [text]
        for number in self._special:
            if (token := self.tokens[number]) in text:
                parts = [piece for part in parts for piece in _split(part, token, number)]
        ids = []
        for part in filter(lambda part: part != "", parts):
            ids += [part] if isinstance(part, int) else self._pieces.encode(part.replace(GUARD, ""))
        return ids

    def _by_token(self, name: str, kind: type, default: float) -> list:  # type: ignore[type-arg]
        values = self._file.array(KEY + name, kind, [default] * len(self.tokens))
        if len(values) != len(self.tokens):
            raise self._file.damaged(f"it has {len(values):,} of {KEY}{name} for {len(self.tokens):,} tokens")
        return list(values)


def _split(part: str | int, token: str, number: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    pieces: list[str | int] = [one for piece in part.split(token) for one in (number, piece)]
    return pieces[1:]
