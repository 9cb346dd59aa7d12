"""Turns an answer's tokens into text as they come, and finds where the answer ends."""

import codecs
from collections.abc import Callable, Collection
from typing import Literal

Ending = Literal["end", "stop", "max_tokens", "context"]


class Detokenizer:
    def __init__(
        self,
        spell: Callable[[int], bytes],
        end_ids: Collection[int],
        stops: Collection[str],
        max_tokens: int | None,
        room: int,
    ) -> None:
        """Follow an answer for which the context has `room` tokens. `spell` gives a token's bytes."""
        self._spell = spell
        self._end_ids = end_ids
        self._stops = stops
        self._max_tokens = max_tokens
        self._room = room
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""
        self.token_ids: list[int] = []  # with an end token, and those of a stop string
        self.text = ""
        self.stopped_at: str | None = None
        self.ending: Ending | None = "max_tokens" if max_tokens == 0 else None

    def add(self, token: int) -> None:
        """Append a token, and the text that it settles. What could be the start of a stop string is held back."""
        self.token_ids.append(token)
        count = len(self.token_ids)
        if token in self._end_ids:
            self.ending = "end"
        else:
            self._pending += self._utf8.decode(self._spell(token))
            self.ending = "max_tokens" if count == self._max_tokens else "context" if count >= self._room else None
        pending = self._pending
        found = [(pending.find(stop), stop) for stop in self._stops if stop in pending]
        if found:
            self.ending = "stop"
            safe, self.stopped_at = min(found)
        elif self.ending:
            pending += self._utf8.decode(b"", final=True)
            safe = len(pending)
        else:
            doubtful = (at for at in range(len(pending)) if any(stop.startswith(pending[at:]) for stop in self._stops))
            safe = next(doubtful, len(pending))
        self.text = self.text + pending[:safe]
        self._pending = pending[safe:]
