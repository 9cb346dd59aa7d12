"""What the gate needs of a model. Anything that offers this can be compared with anything else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trimtab.data.rows import Row, RowMaker

BLOCK = 128  # tokens in one prediction, so that rows x vocabulary is never in memory

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Prediction:
    log_probs: Floats  # [tokens, vocabulary]
    states: Floats  # [tokens, hidden], which the head turns into `log_probs`


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    max_tokens: int  # of its answer
    seed: int | None = None  # with one, the answer is sampled at a temperature of 1, and not greedy


class Generator(Protocol):
    precision: str  # what it computes in, for the result: "q8_0", "as stored"
    context: int  # the most tokens of a prompt and its answer. An export's can be less than its checkpoint's

    @property
    def identity(self) -> str:
        """Return a text that changes whenever the answers could."""

    def check(self) -> None:
        """Raise if it cannot answer, without loading the weights."""

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[int], bool]]:
        """Yield each prompt as it finishes, with its answer less any end token, and whether that stopped."""

    def decode_speed(self) -> float | None:
        """Measure the tokens per second of one sequence on the engine, or return None if that does not run it."""


class Predictor(Protocol):
    """A checkpoint or a GGUF. Making one reads no weights."""

    name: str
    context: int  # the most tokens that it takes
    seen: set[str]  # the keys of the records that it was calibrated on

    @property
    def bytes(self) -> int: ...

    @property
    def parameters(self) -> int: ...

    @property
    def tokens(self) -> list[str]:
        """Return the vocabulary by id, with "" for a spare row."""

    @property
    def row_maker(self) -> RowMaker: ...

    @property
    def identity(self) -> str:
        """Return a text that changes whenever the predictions could."""

    @property
    def generator(self) -> Generator: ...

    def predict(
        self, rows: Sequence[Row], label: str, work: Path, states: Floats | None = None
    ) -> Iterator[Prediction]:
        """Yield predictions of the rows' scored tokens in order, `BLOCK` at a time.

        Given the `states` of an earlier call, only the head runs. `work` is a folder from which a long pass resumes.
        """
