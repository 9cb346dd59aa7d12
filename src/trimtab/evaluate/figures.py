"""Token scores summed up into the figures that the gate reports."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from trimtab.data.rows import Row
from trimtab.evaluate.compare import Scores

RESAMPLES = 2000


class Figures(BaseModel):
    """Holds the figures of some scored tokens. One that is not finite is null in JSON."""

    kl: float  # the mean of KL(original || candidate), in nats
    kl_interval: tuple[float, float] | None  # 95%; there is none for a single group
    kl_p99: float
    top1: float  # the share of tokens on which both models' first choice is the same
    near_ties: float  # the share on which it differs, but the original liked both about equally
    perplexity_original: float
    perplexity: float
    tokens: int
    records: int
    groups: int  # of records that are unlike each other


def summarize(scored_rows: Sequence[tuple[Row, Scores]]) -> Figures:
    scores = np.concatenate([row_scores for _, row_scores in scored_rows])
    by_group: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for row, row_scores in scored_rows:
        if len(row_scores):  # a budget can end inside a prompt
            by_group[row.group or row.record] += (row_scores["kl"].sum(), len(row_scores))
    with np.errstate(all="ignore"):
        return Figures(
            kl=scores["kl"].mean(),
            kl_interval=_interval(np.array(list(by_group.values()))),
            kl_p99=np.percentile(scores["kl"], 99),
            top1=scores["agrees"].mean(),
            near_ties=scores["near_tie"].mean(),
            perplexity_original=np.exp(scores["nll_original"].mean()),
            perplexity=np.exp(scores["nll"].mean()),
            tokens=len(scores),
            records=len({row.record for row, row_scores in scored_rows if len(row_scores)}),
            groups=len(by_group),
        )


def _interval(groups: np.ndarray) -> tuple[float, float] | None:
    """Bootstrap the mean KL over groups, `[groups, (KL sum, tokens)]`, since a group's tokens are correlated."""
    count = len(groups)
    if count < 2 or not np.isfinite(groups).all():
        return None
    totals = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES) @ groups
    low, high = np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5])
    return float(low), float(high)
