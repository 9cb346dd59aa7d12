"""Continues a prompt, as a stream of text."""

import codecs
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trimtab.engine.model import Engine
from trimtab.engine.sampling import Sampler
from trimtab.errors import InputError
from trimtab.text.gguf_tokenizer import GgufTokenizer

Ending = Literal["end", "stop", "max_tokens", "context", "interrupted"]


def decode(engine: Engine, unread: Sequence[int], sampler: Sampler) -> Iterator[int]:
    """The tokens that follow the cache's and then these, until the context is full."""
    while True:
        [logits] = engine.logits(engine.feed(unread)[-1:])
        unread = [sampler.pick(logits, len(engine))]
        yield unread[0]
        if len(engine) == engine.context:
            return


@dataclass
class Answer:
    """What has been said so far. It is whole at every moment, so an interruption loses nothing."""

    engine: Engine
    tokenizer: GgufTokenizer
    prompt: Sequence[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # with the end token, if one came
    ending: Ending = "interrupted"
    cached_tokens: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0

    def write(
        self, sampler: Sampler, max_tokens: int | None, stops: Collection[str], on_text: Callable[[str], object]
    ) -> None:
        """Text that could be the start of a stop string is not shown until it is known not to be."""
        decoder, shown = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
        ending: Ending = "context"
        for token in self._timed_tokens(sampler):
            if token in self.tokenizer.stop_ids:
                ending = "end"
                break
            self.text += decoder.decode(self.tokenizer.spell(token))
            if found := [at for stop in stops if (at := self.text.find(stop, shown)) >= 0]:
                self.text, ending = self.text[: min(found)], "stop"
                decoder.reset()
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
        self.text, self.ending = self.text + decoder.decode(b"", final=True), ending
        if self.text[shown:]:
            on_text(self.text[shown:])

    def _timed_tokens(self, sampler: Sampler) -> Iterator[int]:
        if not self.prompt:
            raise InputError("The prompt has no tokens; give some text.")
        unread = self.engine.rewind_for(self.prompt)
        self.cached_tokens = len(self.engine)
        started = time.perf_counter()
        for token in decode(self.engine, unread, sampler):
            if self.token_ids:
                self.decode_seconds += time.perf_counter() - started
            else:
                self.prefill_seconds = time.perf_counter() - started
            self.token_ids.append(token)
            yield token
            started = time.perf_counter()
