"""Continues a prompt, as a stream of text."""

import codecs
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trimtab.engine.model import Engine
from trimtab.engine.sampling import Sampler
from trimtab.errors import InputError
from trimtab.text.gguf_tokenizer import GgufTokenizer

Ending = Literal["end", "stop", "max_tokens", "context", "interrupted"]


def decode(engine: Engine, prompt: Sequence[int], sampler: Sampler) -> Iterator[int]:
    """Tokens, until the context is full. Only what the cache lacks of the prompt is run."""
    if not prompt:
        raise InputError("The prompt has no tokens; give some text.")
    engine.check_room(len(prompt))
    unread = engine.rewind_for(prompt)
    while len(engine) + len(unread) <= engine.context:
        [logits] = engine.logits(engine.feed(unread)[-1:])
        unread = [sampler.pick(logits, len(engine))]
        yield unread[0]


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

    def stream(self, sampler: Sampler, max_tokens: int | None, stops: Collection[str]) -> Iterator[str]:
        """Text that could be the start of a stop string is held back until it is known not to be."""
        decoder, held = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
        ending: Ending = "context"
        for token in self._timed_tokens(sampler):
            if token in self.tokenizer.stop_ids:
                ending = "end"
                break
            held += decoder.decode(self.tokenizer.spell(token))
            if found := [held.index(stop) for stop in stops if stop in held]:
                held, ending = held[: min(found)], "stop"
                decoder.reset()
                break
            doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops))
            safe = next(doubtful, len(held))
            yield from self._say(held[:safe])
            held = held[safe:]
            if len(self.token_ids) == max_tokens:
                ending = "max_tokens"
                break
        yield from self._say(held + decoder.decode(b"", final=True))
        self.ending = ending

    def _say(self, text: str) -> Iterator[str]:
        self.text += text
        if text:
            yield text

    def _timed_tokens(self, sampler: Sampler) -> Iterator[int]:
        self.cached_tokens = len(self.prompt) - len(self.engine.rewind_for(self.prompt))
        started = time.perf_counter()
        for token in decode(self.engine, self.prompt, sampler):
            if self.token_ids:
                self.decode_seconds += time.perf_counter() - started
            else:
                self.prefill_seconds = time.perf_counter() - started
            self.token_ids.append(token)
            yield token
            started = time.perf_counter()
