"""Chooses a rule from marked answers, and says how it compares with sending prompts on at random."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.confidence import SCORES, ConfidenceRule
from trimtab.evaluate.figures import RESAMPLES
from trimtab.routing.outcomes import AnswerOutcome

EARLY_TOKENS = 32
# In standard errors of the fitted drop. The held-out drop has one too, and stays under this 9 times in 10.
MARGIN = 1.28 * math.sqrt(2)


class Point(NamedTuple):
    threshold: float
    sent: int  # problems that are sent on
    right: int
    differing: int = 0  # problems that are kept, and that just one of the models gets right


def curve(rule: ConfidenceRule, outcomes: Sequence[AnswerOutcome]) -> list[Point]:
    """Return what each threshold on the rule's score gives, from sending every problem on to sending none."""
    points = [Point(math.inf, len(outcomes), sum(outcome.large_is_right for outcome in outcomes))]
    scored = sorted(
        ((outcome.score(rule), outcome.small_is_right - outcome.large_is_right) for outcome in outcomes), reverse=True
    )
    for score, tied in groupby(scored, key=lambda pair: pair[0]):
        gains = [gain for _, gain in tied]
        points.append(
            Point(
                score,
                points[-1].sent - len(gains),
                points[-1].right + sum(gains),
                points[-1].differing + sum(map(abs, gains)),
            )
        )
    return [*points[:-1], points[-1]._replace(threshold=-math.inf)]


def fit_rule(outcomes: Sequence[AnswerOutcome], max_drop: float, max_tokens: int) -> ConfidenceRule:
    """Return the rule that sends the fewest problems on, while its drop plus a margin for chance is within the limit.

    A few problems decide where a curve crosses the limit. So the score is chosen by the area under its whole curve,
    and the threshold stops at the first crossing: a later return within the limit is luck, which would not repeat.
    Of equal scores, the one that decides sooner wins.
    """
    windows = (min(EARLY_TOKENS, max_tokens), False), (max_tokens, True)
    rules = [
        ConfidenceRule(score=name, tokens=tokens, must_end=must_end) for tokens, must_end in windows for name in SCORES
    ]
    rule = max(rules, key=lambda rule: _area(curve(rule, outcomes)))
    points = curve(rule, outcomes)

    def is_within(point: Point) -> bool:
        margin = MARGIN * math.sqrt(point.differing + 1) if point.sent < len(outcomes) else 0
        return (points[0].right - point.right + margin) / len(outcomes) <= max_drop

    chosen = points[-1] if is_within(points[-1]) else list(takewhile(is_within, points))[-1]
    return rule.model_copy(update={"threshold": chosen.threshold})


def _area(points: Sequence[Point]) -> float:
    return sum((point.sent - other.sent) * (point.right + other.right) / 2 for point, other in pairwise(points))


class AgainstRandom(NamedTuple):
    random_share: float  # that random routing sends on, for the rule's accuracy
    ratio: float  # of the rule's share to that. It is infinite if the small model alone is as accurate
    interval: tuple[float, float]  # 95%, by resampling the problems


def against_random(rule: ConfidenceRule, outcomes: Sequence[AnswerOutcome]) -> AgainstRandom:
    """Compare with random routing, whose accuracy rises in a line from the small model's to the large one's."""
    sent = np.array([outcome.is_sent_on(rule) for outcome in outcomes], float)
    gains = np.array([outcome.large_is_right - outcome.small_is_right for outcome in outcomes], float)
    count = len(outcomes)

    def shares(weights: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return random routing's share and the ratio, given how often each problem is drawn, [samples, problems]."""
        won = weights @ (sent * gains)
        gap = weights @ gains
        with np.errstate(all="ignore"):
            random = np.where(won > 0, won / np.maximum(gap, won), 0)  # past the large model, it is held to be 1
            return random, np.where(won > 0, weights @ sent / count / random, math.inf)

    [random], [ratio] = shares(np.ones((1, count), np.int64))
    _, ratios = shares(np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES))
    low, high = np.percentile(ratios, [2.5, 97.5], method="nearest")
    return AgainstRandom(float(random), float(ratio), (float(low), float(high)))
