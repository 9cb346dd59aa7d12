"""Continues a prompt, as a stream of text."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trimtab.engine.decoding import Decoder, Drafts
from trimtab.engine.sampling import Sampler
from trimtab.engine.transcript import Ending, Transcript
from trimtab.errors import InputError
from trimtab.text.gguf_tokenizer import GgufTokenizer


@dataclass
class Answer:
    """What has been said so far. It is whole at every moment, so an interruption loses nothing."""

    decoder: Decoder
    tokenizer: GgufTokenizer
    prompt: Sequence[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # with the end token, if one came
    ending: Ending | Literal["interrupted"] = "interrupted"
    cached_tokens: int = 0
    drafts: Drafts = field(default_factory=Drafts)
    prefill_seconds: float = 0
    decode_seconds: float = 0

    def write(
        self, sampler: Sampler, max_tokens: int | None, stops: Collection[str], on_text: Callable[[str], object]
    ) -> None:
        room = self.decoder.engine.context - len(self.prompt) + 1
        transcript = Transcript(self.tokenizer.spell, self.tokenizer.stop_ids, stops, max_tokens, room)
        for token in self._timed_tokens(sampler):
            if settled := transcript.add(token):
                self.text += settled
                on_text(settled)
            if transcript.ending:
                self.ending = transcript.ending
                return

    def _timed_tokens(self, sampler: Sampler) -> Iterator[int]:
        if not self.prompt:
            raise InputError("The prompt has no tokens; give some text.")
        unread = self.decoder.engine.cache.rewind_for(self.prompt)
        self.cached_tokens = len(self.decoder.engine.cache)
        started = time.perf_counter()
        for token in self.decoder.decode(unread, sampler, self.drafts):
            if self.token_ids:
                self.decode_seconds += time.perf_counter() - started
            else:
                self.prefill_seconds = time.perf_counter() - started
            self.token_ids.append(token)
            yield token
            started = time.perf_counter()
