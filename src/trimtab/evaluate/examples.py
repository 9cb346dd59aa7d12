"""The user's text that a report quotes under `--examples`, and that no result holds."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from trimtab.data.rows import Row
from trimtab.evaluate.accuracy import Attempt
from trimtab.evaluate.compare import Scores

WORST_PASSAGES = 5


@dataclass(frozen=True)
class Passage:
    domain: str
    kl: float
    pieces: list[tuple[str, float | None]]  # text, and its KL if it was scored


class Examples(BaseModel):
    lost: list[Attempt] = []
    passages: list[Passage] = []


def worst_passages(scored_rows: Sequence[tuple[Row, Scores]], decode: Callable[[Sequence[int]], str]) -> list[Passage]:
    def loss(scores: Scores) -> float:
        return float(np.nan_to_num(scores["kl"].mean(), nan=math.inf))

    worst = sorted(scored_rows, key=lambda pair: -loss(pair[1]))[:WORST_PASSAGES]
    return [Passage(row.domain, scores["kl"].mean(), _pieces(row, scores, decode)) for row, scores in worst]


def _pieces(row: Row, scores: Scores, decode: Callable[[Sequence[int]], str]) -> list[tuple[str, float | None]]:
    """Split the row's text by token. Tokens that spell one character between them make one piece."""
    losses = iter(scores["kl"].tolist())
    by_token = [next(losses) if scored else None for scored in row.scored]
    whole = [end for end in range(1, len(row.ids)) if not decode(row.ids[max(0, end - 4) : end]).endswith("\ufffd")]
    pieces = []
    for before, (start, end) in zip([0, 0, *whole], itertools.pairwise([0, *whole, len(row.ids)]), strict=False):
        # Some tokenizers drop the space that opens a text, so each piece is decoded after the one before it.
        text = decode(row.ids[before:end])[len(decode(row.ids[before:start])) :]
        pieces.append((text, max((kl for kl in by_token[start:end] if kl is not None), default=None)))
    return pieces
