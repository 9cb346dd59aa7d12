"""Runs the comparison, applies the limit, and says what the result means."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trimtab.data.rows import Row
from trimtab.evaluate.answers import Generation
from trimtab.evaluate.compare import Scores, compare
from trimtab.evaluate.features import FeatureAudit
from trimtab.evaluate.figures import Figures, summarize
from trimtab.evaluate.negative_control import NegativeControl, change_words, judge
from trimtab.evaluate.predictor import Predictor


class GateResult(Figures):
    passed: bool | None  # None when no limit was set and nothing is broken
    max_kl: float | None
    failures: list[str]
    domains: dict[str, Figures]
    red_arm: NegativeControl  # the key is released under this name
    generation: Generation | None = None
    features: FeatureAudit | None = None
    report: str | None = None  # where the HTML report was written


def run_gate(
    original: Predictor,
    candidate: Predictor,
    rows: list[Row],
    decode: Callable[[Sequence[int]], str],
    max_kl: float | None,
) -> tuple[GateResult, list[tuple[Row, Scores]]]:
    """Score both models on the rows, and return the result and each row with its tokens' scores."""
    changes = change_words(rows, decode)
    unchanged = rows + [change.unchanged for change in changes]
    changed = rows + [change.changed for change in changes]
    scores = compare(original.predict(unchanged), candidate.predict(changed), unchanged)
    control = judge(changes, scores[len(rows) :], scores)
    scored_rows = list(zip(rows, scores[: len(rows)], strict=True))
    overall = summarize(scored_rows)

    failures = _broken_states(np.concatenate(scores[: len(rows)]))
    if not failures and not control.caught:
        failures.append("the negative control was missed, so the comparison does not see the text")
    if max_kl is not None and overall.kl > max_kl:
        failures.append(f"KL {overall.kl:.4g} is over the limit of {max_kl:g}")
    result = GateResult(
        **dict(overall),
        passed=False if failures else None if max_kl is None else True,
        max_kl=max_kl,
        failures=failures,
        domains={
            domain: summarize([pair for pair in scored_rows if pair[0].domain == domain])
            for domain in sorted({row.domain for row in rows})
        },
        red_arm=control,
    )
    return result, scored_rows


def verdict(result: GateResult) -> str:
    if result.failures:
        return f"Failed: {'; '.join(result.failures)}."
    if result.passed:
        return f"Passed: KL {result.kl:.4g} is within the limit of {result.max_kl:g}."
    return "No limit was set, so this is a measurement and not a verdict; --max-kl sets one."


def meaning(figures: Figures) -> str:
    """Put the KL into words: exp(-KL) is the geometric mean of q/p over tokens drawn from the original."""
    if not math.isfinite(figures.kl):
        return "The loss cannot be measured, because a model's output is not finite."
    return (
        f"A KL of {figures.kl:.3f} means that a token the original would write is typically "
        f"{math.exp(-figures.kl):.0%} as likely under the candidate, whose first choice differs "
        f"on {100 * (1 - figures.top1):.0f} tokens in 100."
    )


def negative_control_line(control: NegativeControl) -> str:
    shift = f"from {control.kl_unchanged:.3g} to {control.kl:.3g}"
    outcome = "caught" if control.caught else "MISSED"
    return f"Negative control {outcome}: one changed word moves the next token's KL {shift}."


def _broken_states(scores: Scores) -> list[str]:
    counts = {"original": (~scores["sound_original"]).sum(), "candidate": (~scores["sound"]).sum()}
    return [
        f"the {model} gave non-finite or all-zero states on {count} tokens" for model, count in counts.items() if count
    ]
