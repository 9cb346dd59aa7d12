"""What answering a request needs of a tokenizer, be it a GGUF's or a checkpoint's."""

from collections.abc import Sequence
from datetime import date
from typing import Protocol

from trimtab.text.template import Message, Tools


class Vocabulary(Protocol):
    stop_ids: set[int]

    @property
    def tokens(self) -> list[str]: ...

    def encode(self, text: str) -> list[int]: ...

    def encode_prompt(self, messages: Sequence[Message], tools: Tools | None, day: date) -> list[int]: ...

    def encode_answer(self, text: str) -> list[int]: ...

    def spell(self, number: int) -> bytes: ...
