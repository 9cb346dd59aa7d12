"""Refuses a text that is far past the context, without the time and memory that tokenizing all of it would take."""

from collections.abc import Sequence
from datetime import date

from trimtab.errors import TooLong
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.template import Message, Tools

PIECE = 2048  # characters


def check_length(text: str, tokenizer: GgufTokenizer, context: int) -> None:
    """Raise if the text surely has more tokens than the context. One that passes may still have too many.

    It counts piece by piece, and stops at twice the context, since each cut can add a few tokens.
    """
    if len(text) <= max(PIECE, 4 * context):
        return
    count = 0
    for start in range(0, len(text), PIECE):
        count += len(tokenizer.encode_piece(text[start : start + PIECE]))
        if count > 2 * context:
            raise TooLong(
                f"The text has about {count * len(text) // min(len(text), start + PIECE):,} tokens, and the context "
                f"holds {context:,}; shorten it."
            )


class BoundedTokenizer(GgufTokenizer):
    """A view of a tokenizer that checks each text's length first. A chat is checked as its template renders it."""

    def __init__(self, tokenizer: GgufTokenizer, context: int) -> None:
        vars(self).update(vars(tokenizer))
        self._unbounded = tokenizer
        self._context = context

    def encode_prompt(self, chat: Sequence[Message], tools: Tools | None = None, day: date | None = None) -> list[int]:
        if len(chat) > self._context:  # some templates take quadratic time, for which other chats would wait
            raise TooLong(
                f"The chat has {len(chat):,} turns, and the context holds {self._context:,} tokens; shorten it."
            )
        return super().encode_prompt(chat, tools, day)

    def encode_piece(self, text: str) -> list[int]:
        check_length(text, self._unbounded, self._context)
        return super().encode_piece(text)

    def encode_answer(self, text: str) -> list[int]:
        check_length(text, self._unbounded, self._context)
        return super().encode_answer(text)
