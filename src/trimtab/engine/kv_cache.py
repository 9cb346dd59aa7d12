"""One sequence's KV cache and recurrent state, and the tokens that they hold. Memory is taken only as it fills.

Keys and values can be rewound to any length. A recurrent state can go back only over the last tokens that were fed as
`undoable`, to a checkpoint, or to the start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.core import ffi, lib
from trimtab.engine.packing import zeroed
from trimtab.engine.structs import CoreModel

UNDOABLE: int = lib.UNDOABLE
CHECKPOINTS = 2  # the latest are kept: where a prompt left the others, and its end
LEAST_BRANCH = 2 * UNDOABLE  # tokens. A shorter shared prefix is not worth a checkpoint


class RecurrentSnapshot(NamedTuple):
    """A recurrent state, from which a sequence can go on at any length from `settled` to `length`."""

    settled: int
    length: int
    memory: NDArray[np.uint8]


def sequence_bytes(model: CoreModel, context: int) -> int:
    """Return the most that one sequence's cache takes, with all of its checkpoints."""
    return int(lib.kv_bytes(model.struct, context) + (1 + CHECKPOINTS) * lib.recurrent_bytes(model.struct))


class KVCache:
    def __init__(self, model: CoreModel, room: int, keeps_states: bool) -> None:
        self._model = model
        self._room = room
        sizes = model.struct
        self._kv = _lazy(lib.kv_bytes(sizes, room))
        self._recurrent = _lazy(lib.recurrent_bytes(sizes))
        pointers = ffi.from_buffer("uint8_t[]", self._kv), ffi.from_buffer("float[]", self._recurrent)
        self.core = ffi.new("Cache *", pointers)
        self.tokens: list[int] = []
        self.branch = 0  # where the latest prompt left another sequence's tokens, if that deserves a checkpoint
        self._exact = 0  # the first tokens, which no lossy technique changed
        self._checkpoints: list[RecurrentSnapshot] = []
        self._states = _lazy(4 * room * sizes.hidden * keeps_states).view(np.float32).reshape(-1, sizes.hidden)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def states(self) -> NDArray[np.float32]:
        """The states after the final norm, [tokens, hidden]. It has no rows if they are not kept."""
        return self._states[: len(self)]

    def prepare(self, count: int, undoable: int) -> None:
        """Tell the core how far to settle the recurrent state, when `count` more tokens are run."""
        if not 0 <= undoable <= UNDOABLE or self._live().settled > len(self):
            raise ValueError("Too many tokens are to stay undoable, or the cache was interrupted and not rewound")
        self.core.settles = max(self._live().settled, len(self) + count - undoable)

    def extend(self, tokens: Sequence[int], states: NDArray[np.float32], exact: bool) -> None:
        """Count in the tokens that the core has run."""
        if len(self._states):
            self._states[len(self) : len(self) + len(tokens)] = states
        if exact and self._exact == len(self):
            self._exact += len(tokens)
        self.tokens += tokens

    def checkpoint(self) -> None:
        """Keep every length that it can now be rewound to, however many tokens follow."""
        live = self._live()
        if len(live.memory) and not any(checkpoint[:2] == live[:2] for checkpoint in self._checkpoints):
            del self._checkpoints[: 1 - CHECKPOINTS]
            self._checkpoints.append(live._replace(memory=live.memory.copy()))

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens, which must be a length that the recurrent state can go back to."""
        length = min(length, len(self))
        self._restore(self, length)
        del self.tokens[length:]
        self._exact = min(self._exact, length)
        kept = (checkpoint for checkpoint in self._checkpoints if length and checkpoint.settled <= length)
        self._checkpoints = [checkpoint._replace(length=min(checkpoint.length, length)) for checkpoint in kept]

    def shared(self, tokens: Sequence[int]) -> int:
        """Return how many of these tokens it ran exactly, as a prefix. The last never counts: its logits are wanted."""
        differing = (place for place, pair in enumerate(zip(self.tokens, tokens, strict=False)) if pair[0] != pair[1])
        return min(next(differing, len(self)), len(tokens) - 1, self._exact)

    def reusable(self, tokens: Sequence[int]) -> int:
        """Return the most of the `shared` tokens that it can be rewound to."""
        shared = self.shared(tokens)
        return max(
            (min(checkpoint.length, shared) for checkpoint in self._resumable() if checkpoint.settled <= shared),
            default=0,
        )

    def rewind_for(self, tokens: Sequence[int], *others: "KVCache") -> Sequence[int]:
        """Keep what is reusable for these tokens, here or in other caches of the same engine. Return the rest."""
        source = max((self, *others), key=lambda cache: cache.reusable(tokens))
        length = source.reusable(tokens)
        branch = max(cache.shared(tokens) for cache in (self, *others))
        if source is self:
            self.rewind(length)
        else:
            self.rewind(0)
            lib.copy_kv(self._model.struct, self._room, self.core.kv, source.core.kv, length)
            self._restore(source, length)
            self.extend(tokens[:length], source.states[:length], exact=True)
        self.branch = branch if len(self._recurrent) and LEAST_BRANCH <= branch < len(tokens) - UNDOABLE else 0
        return tokens[length:]

    def _live(self) -> RecurrentSnapshot:
        return RecurrentSnapshot(self.core.settled if len(self._recurrent) else 0, len(self), self._recurrent)

    def _resumable(self) -> list[RecurrentSnapshot]:
        return [self._live(), *self._checkpoints]

    def _restore(self, source: "KVCache", length: int) -> None:
        found = next(
            (checkpoint for checkpoint in source._resumable() if checkpoint.settled <= length <= checkpoint.length),
            None,
        )
        if not length:  # the core then starts from zeros
            self.core.settled = 0
        elif not found:
            raise ValueError(f"The recurrent state cannot go back to {length} tokens")
        elif found.memory is not self._recurrent:
            self._recurrent[:] = found.memory
            self.core.settled = found.settled


def _lazy(size: int) -> NDArray[np.uint8]:
    return np.frombuffer(zeroed(size, huge=False), np.uint8) if size else np.zeros(0, np.uint8)
