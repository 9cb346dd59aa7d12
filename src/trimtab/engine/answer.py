"""Continues a prompt, as a stream of text."""

import codecs
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trimtab.engine.decoding import Decoder, Drafts
from trimtab.engine.sampling import Sampler
from trimtab.errors import InputError
from trimtab.text.gguf_tokenizer import GgufTokenizer

Ending = Literal["end", "stop", "max_tokens", "context", "interrupted"]


@dataclass
class Answer:
    """What has been said so far. It is whole at every moment, so an interruption loses nothing."""

    decoder: Decoder
    tokenizer: GgufTokenizer
    prompt: Sequence[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # with the end token, if one came
    ending: Ending = "interrupted"
    cached_tokens: int = 0
    drafts: Drafts = field(default_factory=Drafts)
    prefill_seconds: float = 0
    decode_seconds: float = 0

    def write(
        self, sampler: Sampler, max_tokens: int | None, stops: Collection[str], on_text: Callable[[str], object]
    ) -> None:
        """Text that could be the start of a stop string is not shown until it is known not to be."""
        utf8, shown = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
        ending: Ending = "context"
        for token in self._timed_tokens(sampler):
            if token in self.tokenizer.stop_ids:
                ending = "end"
                break
            self.text += utf8.decode(self.tokenizer.spell(token))
            if found := [at for stop in stops if (at := self.text.find(stop, shown)) >= 0]:
                self.text, ending = self.text[: min(found)], "stop"
                utf8.reset()
                break
            doubtful = (
                at for at in range(shown, len(self.text)) if any(stop.startswith(self.text[at:]) for stop in stops)
            )
            if (safe := next(doubtful, len(self.text))) > shown:
                on_text(self.text[shown:safe])
                shown = safe
            if len(self.token_ids) == max_tokens:
                ending = "max_tokens"
                break
        self.text, self.ending = self.text + utf8.decode(b"", final=True), ending
        if self.text[shown:]:
            on_text(self.text[shown:])

    def _timed_tokens(self, sampler: Sampler) -> Iterator[int]:
        if not self.prompt:
            raise InputError("The prompt has no tokens; give some text.")
        unread = self.decoder.engine.rewind_for(self.prompt)
        self.cached_tokens = len(self.decoder.engine)
        started = time.perf_counter()
        for token in self.decoder.decode(unread, sampler, self.drafts):
            if self.token_ids:
                self.decode_seconds += time.perf_counter() - started
            else:
                self.prefill_seconds = time.perf_counter() - started
            self.token_ids.append(token)
            yield token
            started = time.perf_counter()
