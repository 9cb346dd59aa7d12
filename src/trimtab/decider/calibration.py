"""Measures a decider's accuracy and calibration, and fits its temperature (Guo et al., 2017, arXiv:1706.04599)."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from trimtab.decider.head import softmax
from trimtab.decider.schema import Probabilities

BINS = 10
TEMPERATURES = np.geomspace(0.25, 4, 121)
EPSILON = 1e-12


class Quality(BaseModel):
    questions: int
    accuracy: float
    calibration_error: float  # the expected calibration error (ECE), over ten equal bins
    log_loss: float


def quality(probabilities: Sequence[Probabilities], labels: Sequence[int]) -> Quality:
    confidence = np.array([distribution.max() for distribution in probabilities])
    hits = np.array([distribution.argmax() for distribution in probabilities]) == labels
    gaps = np.bincount(np.minimum(confidence * BINS, BINS - 1).astype(int), confidence - hits)
    loss = -np.log(
        [max(distribution[label], EPSILON) for distribution, label in zip(probabilities, labels, strict=True)]
    ).mean()
    return Quality(
        questions=len(hits), accuracy=hits.mean(), calibration_error=abs(gaps).sum() / len(hits), log_loss=loss
    )


def quality_by_type(answers: Sequence[Probabilities], labels: Sequence[int], types: list[str]) -> dict[str, Quality]:
    members = {name: [n for n, own_type in enumerate(types) if own_type == name] for name in sorted(set(types))}
    return {name: quality([answers[n] for n in own], [labels[n] for n in own]) for name, own in members.items()}


def best_temperature(logits: Sequence[Probabilities], labels: Sequence[int]) -> float:
    return float(
        min(
            TEMPERATURES,
            key=lambda t: quality([softmax(question_logits / t) for question_logits in logits], labels).log_loss,
        )
    )
