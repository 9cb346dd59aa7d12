"""How sure a model is of its own answer, and the rule by which a route keeps that answer or sends its prompt on."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, field_validator

from trimtab.engine.detokenizer import Ending
from trimtab.engine.lossy_config import Data
from trimtab.engine.model import Floats

ScoreName = Literal["lowest_logprob", "total_logprob", "mean_logprob", "mean_entropy", "mean_margin"]


class Confidence(NamedTuple):
    """Describes one token under the model itself, before any logits processor or temperature."""

    logprob: float
    entropy: float  # of the distribution that it was drawn from, in nats
    margin: float  # its probability, less that of the likeliest other token


class Score(NamedTuple):
    of: Callable[[Sequence[Confidence]], float]  # higher is surer
    words: str
    only_falls: bool = False  # as tokens are added, so the first token that takes it under a threshold decides


SCORES: dict[ScoreName, Score] = {
    "lowest_logprob": Score(lambda tokens: min(token.logprob for token in tokens), "lowest log probability", True),
    "total_logprob": Score(lambda tokens: math.fsum(token.logprob for token in tokens), "total log probability", True),
    "mean_logprob": Score(lambda tokens: fmean(token.logprob for token in tokens), "mean log probability"),
    "mean_entropy": Score(lambda tokens: -fmean(token.entropy for token in tokens), "negated mean entropy"),
    "mean_margin": Score(lambda tokens: fmean(token.margin for token in tokens), "mean margin"),
}


def confidence_of(logits: Floats, token: int) -> Confidence:
    """Return the confidence in a token that was drawn from these logits, [vocabulary]."""
    shifted = logits - logits.max()
    odds = np.exp(shifted)
    total = float(odds.sum())
    entropy = math.log(total) - float((odds * shifted).sum()) / total
    own = float(odds[token])
    odds[token] = 0
    return Confidence(float(shifted[token]) - math.log(total), entropy, (own - float(odds.max())) / total)


class ConfidenceRule(Data):
    """Keeps an answer unless its score is under the threshold. At -inf it keeps all, and at +inf none."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    score: ScoreName
    tokens: int = Field(ge=1)  # the answer's first, which are scored. The rule has decided by then
    must_end: bool  # an answer that has not ended by then scores -inf
    threshold: float = Field(default=-math.inf, allow_inf_nan=True)

    @field_validator("threshold")
    @classmethod
    def _check_threshold(cls, threshold: float) -> float:
        if math.isnan(threshold):
            raise ValueError("it is not a number")
        return threshold

    def score_of(self, confidences: Sequence[Confidence], is_cut_off: bool) -> float:
        return -math.inf if self.must_end and is_cut_off else SCORES[self.score].of(confidences[: self.tokens])

    def keeps(self, confidences: Sequence[Confidence], ending: Ending | None) -> bool | None:
        """Judge an answer after each token, and return None while later tokens could change the verdict.

        An answer that its request's own, lower limit ends is not cut off, since the large model's would be too.
        """
        if math.isinf(self.threshold):
            return self.threshold < 0
        if not confidences:
            return False if ending else None
        is_full = len(confidences) >= self.tokens
        if ending or is_full:
            is_cut_off = ending == "context" or (is_full and ending not in ("end", "stop"))
            return self.score_of(confidences, is_cut_off) >= self.threshold
        return False if SCORES[self.score].only_falls and self.score_of(confidences, False) < self.threshold else None

    def describe(self) -> str:
        if math.isinf(self.threshold):
            return f"{'No' if self.threshold < 0 else 'Every'} prompt is sent on."
        low = f"{SCORES[self.score].words} under {self.threshold:.4g}"
        if self.must_end:
            return f"A prompt is sent on if the small model's answer has a {low}, or is over {self.tokens:,} tokens."
        return f"A prompt is sent on if the first {self.tokens:,} tokens of the small model's answer have a {low}."
