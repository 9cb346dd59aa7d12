"""One sequence's KV cache, and the tokens that it holds. Its memory is taken only as it fills."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.core import ffi, lib
from trimtab.engine.packing import zeroed


class KVCache:
    def __init__(self, model: Any, room: int, keeps_states: bool) -> None:
        self._model, self._room = model, room
        self.core = ffi.from_buffer("uint8_t[]", zeroed(lib.cache_bytes(model, room), huge=False))
        self.tokens: list[int] = []
        self._exact = 0  # the first tokens, which no lossy technique changed
        memory = zeroed(4 * room * model.hidden, huge=False) if keeps_states else b""
        self._states = np.frombuffer(memory, np.float32).reshape(-1, model.hidden)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def states(self) -> NDArray[np.float32]:
        """The states after the final norm, [tokens, hidden]. It has no rows if they are not kept."""
        return self._states[: len(self)]

    def extend(self, tokens: Sequence[int], states: NDArray[np.float32], exact: bool) -> None:
        """Count in the tokens that the core has run."""
        if len(self._states):
            self._states[len(self) : len(self) + len(tokens)] = states
        if exact and self._exact == len(self):
            self._exact += len(tokens)
        self.tokens += tokens

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        del self.tokens[length:]
        self._exact = min(self._exact, len(self))

    def reusable(self, tokens: Sequence[int]) -> int:
        """Return how many of these tokens it ran exactly, as a prefix. The last never counts: its logits are wanted."""
        differing = (place for place, pair in enumerate(zip(self.tokens, tokens, strict=False)) if pair[0] != pair[1])
        return min(next(differing, len(self)), len(tokens) - 1, self._exact)

    def rewind_for(self, tokens: Sequence[int], source: "KVCache | None" = None) -> Sequence[int]:
        """Keep what is reusable for these tokens, here or in another cache of the same engine. Return the rest."""
        if source is not None and (length := source.reusable(tokens)) > self.reusable(tokens):
            self.rewind(0)
            lib.copy_cache(self._model, self._room, self.core, source.core, length)
            self.extend(tokens[:length], source.states[:length], exact=True)
        self.rewind(self.reusable(tokens))
        return tokens[len(self) :]
