"""The negative control: evidence, in every run, that the gate notices a difference.

The candidate reads a few rows with one word changed, and is scored against the original's predictions for the
unchanged rows. If its loss at the next token does not move, the comparison is blind and a pass means nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from trimtab.data.rows import Row
from trimtab.evaluate.compare import Scores

ROWS = 4
DEPTH = 24  # the changed word is looked for among a row's first scored tokens, to keep the control short
LEAST_SHIFT = 1e-4  # of the unchanged rows' KL, which is large in a fine-tuned model
ROUNDING = 1e-6


class NegativeControl(BaseModel):
    kl: float  # at the token after the changed word
    kl_unchanged: float  # at the same tokens, in the real rows
    caught: bool


@dataclass(frozen=True)
class Change:
    unchanged: Row  # the row's start, scored at its last token only
    changed: Row
    token: int  # which of the whole row's scored tokens that is


def change_words(rows: Sequence[Row], decode: Callable[[Sequence[int]], str]) -> list[Change]:
    """Change one word in each of the first rows."""
    return [_change_word(row, decode) for row in rows[:ROWS]]


def judge(changes: Sequence[Change], changed: Sequence[Scores], whole_rows: Sequence[Scores]) -> NegativeControl:
    control = np.concatenate(changed)["kl"]
    usual = np.array([scores["kl"][change.token] for change, scores in zip(changes, whole_rows, strict=False)])
    caught = np.abs(control - usual).mean() > LEAST_SHIFT * usual.mean() + ROUNDING
    return NegativeControl(kl=control.mean(), kl_unchanged=usual.mean(), caught=bool(caught))


def _change_word(row: Row, decode: Callable[[Sequence[int]], str]) -> Change:
    words = [token for token in dict.fromkeys(row.ids) if decode([token]).strip().isalpha()]
    scored = [position for position, flag in enumerate(row.scored) if flag][:DEPTH]
    position = max(scored, key=lambda position: (row.ids[position - 1] in words, position))
    old = row.ids[position - 1]
    new = next(token for token in (*reversed(words), 0, 1) if token != old)
    unchanged = replace(row.head(position + 1), scored=(False,) * position + (True,))
    changed = replace(unchanged, ids=(*row.ids[: position - 1], new, row.ids[position]))
    return Change(unchanged, changed, scored.index(position))
