"""An answer's tokens as text, and where the answer ends."""

import codecs
from collections.abc import Callable, Collection
from typing import Literal

Ending = Literal["end", "stop", "max_tokens", "context"]


class Transcript:
    def __init__(
        self,
        spell: Callable[[int], bytes],
        end_ids: Collection[int],
        stops: Collection[str],
        max_tokens: int | None,
        room: int,
    ) -> None:
        """`room` counts the tokens that the context allows."""
        self._spell, self._end_ids, self._stops = spell, end_ids, stops
        self._max_tokens, self._room = max_tokens, room
        self._utf8, self._held = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
        self.token_ids: list[int] = []  # with an end token, and those of a stop string
        self.text = ""
        self.stopped_at: str | None = None
        self.ending: Ending | None = "max_tokens" if max_tokens == 0 else None

    def add(self, token: int) -> str:
        """The text that this token settles. What could be the start of a stop string is held back."""
        self.token_ids.append(token)
        count = len(self.token_ids)
        if token in self._end_ids:
            self.ending = "end"
        else:
            self._held += self._utf8.decode(self._spell(token))
            self.ending = "max_tokens" if count == self._max_tokens else "context" if count >= self._room else None
        held = self._held
        if found := [(at, stop) for stop in self._stops if (at := held.find(stop)) >= 0]:
            self.ending, (safe, self.stopped_at) = "stop", min(found)
        elif self.ending:
            held += self._utf8.decode(b"", final=True)
            safe = len(held)
        else:
            doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
            safe = next(doubtful, len(held))
        self.text, self._held = self.text + held[:safe], held[safe:]
        return held[:safe]
