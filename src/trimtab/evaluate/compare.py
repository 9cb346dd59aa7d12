"""Two models' predictions, compared token by token."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from trimtab.data.rows import Row
from trimtab.evaluate.predictor import Floats, Prediction

NEAR_TIE = 0.02  # in the original's probabilities, between its own first choice and the candidate's
UNREACHABLE = -1e4  # the log-probability of a spare embedding row that a converter dropped
SCORE = np.dtype(
    [
        ("kl", float),
        ("agrees", bool),
        ("near_tie", bool),
        ("nll_original", float),
        ("nll", float),
        ("sound_original", bool),
        ("sound", bool),
    ]
)
Scores = NDArray[np.void]  # one SCORE for each scored token


def compare(original: Iterable[Prediction], candidate: Iterable[Prediction], rows: Sequence[Row]) -> list[Scores]:
    """Score the candidate's predictions against the original's, and return one array for each row."""
    targets = np.array([token for row in rows for token, scored in zip(row.ids, row.scored, strict=True) if scored])
    scores = np.zeros(len(targets), SCORE)
    start = 0
    for expected, actual in zip(original, candidate, strict=True):
        block = slice(start, start + len(expected.log_probs))
        with np.errstate(all="ignore"):  # what is not finite is reported through "sound"
            _score(expected, actual, targets[block], into=scores[block])
        start = block.stop
    if start != len(targets):
        raise RuntimeError(f"{start} tokens were predicted, of {len(targets)}")
    return np.split(scores, np.cumsum([sum(row.scored) for row in rows])[:-1])


def _score(expected: Prediction, actual: Prediction, targets: NDArray[np.int_], into: Scores) -> None:
    width = max(expected.log_probs.shape[1], actual.log_probs.shape[1])
    log_p = _widened(expected.log_probs, width)
    log_q = _widened(actual.log_probs, width)
    p = np.exp(log_p)
    tokens = np.arange(len(targets))
    top_p = log_p.argmax(-1)
    top_q = log_q.argmax(-1)
    into["kl"] = np.maximum((p * (log_p - log_q)).sum(-1, dtype=float), 0)
    into["agrees"] = top_p == top_q
    into["near_tie"] = (top_p != top_q) & (p[tokens, top_p] - p[tokens, top_q] <= NEAR_TIE)
    into["nll_original"] = -log_p[tokens, targets]
    into["nll"] = -log_q[tokens, targets]
    into["sound_original"] = _sound(expected)
    into["sound"] = _sound(actual)


def _widened(log_probs: Floats, width: int) -> Floats:
    spare = width - log_probs.shape[1]
    return np.pad(log_probs, ((0, 0), (0, spare)), constant_values=UNREACHABLE) if spare else log_probs


def _sound(prediction: Prediction) -> NDArray[np.bool_]:
    """Say for each token whether its state and logits are finite, and neither is all zero (a flat softmax)."""
    states = prediction.states
    log_probs = prediction.log_probs
    spread = np.ptp(log_probs, axis=-1)
    return np.isfinite(states).all(-1) & states.any(-1) & np.isfinite(spread) & (spread > 0)
