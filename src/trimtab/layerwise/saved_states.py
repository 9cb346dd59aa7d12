"""The states that enter each layer, which wait on disk for the backward pass.

Where they would take much room, only every few layers' are kept, and those between are computed again
(Chen et al., 2016).
"""

import math

from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import LayerLoop
from trimtab.layerwise.model import Pass

MOST_BYTES = 8_000_000_000


def saving_stride(layers: int, state_bytes: int) -> int:
    """Return one in how many layers' states are kept. Past the root, those between would take more than the kept."""
    return max(1, min(math.ceil(layers * state_bytes / MOST_BYTES), math.isqrt(layers)))


class SavedStates:
    def __init__(self, rows: Pass, loop: LayerLoop, like: ChunkedTensor) -> None:
        """`loop` is the forward pass, and `like` has the rows' chunks."""
        layerwise = rows.layerwise
        tokens = sum(chunk.size for chunk in rows.chunks)
        state_bytes = tokens * math.prod(layerwise.state_shape) * layerwise.dtype.itemsize
        self._stride = saving_stride(len(layerwise.checkpoint.layers), state_bytes)
        self._rows = rows
        self._loop = loop
        self._like = like
        self._at_hand: dict[int, ChunkedTensor] = {}

    def offer(self, index: int, states: ChunkedTensor) -> None:
        """Take the states that enter the layer that the loop is at."""
        if index % self._stride == 0:
            self._loop.keep(states)

    def entering(self, index: int) -> ChunkedTensor:
        """Return the states that enter a layer. Asked for from the last layer down, each is computed only once."""
        if index not in self._at_hand:
            first = index - index % self._stride
            self._at_hand = {first: self._loop.kept(first, self._like)}
            for layer in range(first, index):
                self._at_hand[layer + 1] = self._rows.run(self._rows.layerwise.load(layer), self._at_hand[layer])
        return self._at_hand[index]

    def discard(self) -> None:
        self._at_hand = {}
        self._loop.drop_kept()
