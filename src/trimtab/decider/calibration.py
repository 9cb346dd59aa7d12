"""How right, and how well calibrated, a decider is on labelled questions."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from trimtab.decider.head import softmax
from trimtab.decider.schema import Probabilities

BINS = 10
TEMPERATURES = np.geomspace(0.25, 4, 121)
LEAST = 1e-12


class Quality(BaseModel):
    questions: int
    accuracy: float
    calibration_error: float  # between the top option's probability and its being right, over ten equal bins
    log_loss: float


def quality(probabilities: Sequence[Probabilities], rights: Sequence[int]) -> Quality:
    sure = np.array([one.max() for one in probabilities])
    hits = np.array([one.argmax() for one in probabilities]) == rights
    gaps = np.bincount(np.minimum(sure * BINS, BINS - 1).astype(int), sure - hits)
    loss = -np.log([max(one[right], LEAST) for one, right in zip(probabilities, rights, strict=True)]).mean()
    return Quality(
        questions=len(hits), accuracy=hits.mean(), calibration_error=abs(gaps).sum() / len(hits), log_loss=loss
    )


def best_temperature(logits: Sequence[Probabilities], rights: Sequence[int]) -> float:
    return float(min(TEMPERATURES, key=lambda t: quality([softmax(one / t) for one in logits], rights).log_loss))
