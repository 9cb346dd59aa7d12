"""What the gate needs of a model. Anything that can do this can be compared with anything else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trimtab.data.rows import Row

BLOCK = 128  # tokens in one prediction, so that rows x vocabulary is never in memory


@dataclass(frozen=True)
class Prediction:
    log_probs: NDArray[np.float32]  # [tokens, vocabulary]
    states: NDArray[np.float32]  # [tokens, hidden], from the last layer


class Predictor(Protocol):
    def predict(self, rows: Sequence[Row]) -> Iterator[Prediction]:
        """Yield the predictions of the rows' scored tokens, in order, `BLOCK` at a time."""


class Generator(Predictor, Protocol):
    """What `--generate` needs besides."""

    def why_not_generate(self) -> str | None: ...

    def generate(self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: set[int]) -> list[list[int]]:
        """Greedy answers. One that stopped ends with its stop token."""
