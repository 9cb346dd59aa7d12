"""Task accuracy: how many problems two models get right, and how sure the difference between them is."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from trimtab.evaluate.answers import Answer
from trimtab.evaluate.marking import Marker, TaskName, is_right, right_keys
from trimtab.values import share_of

Z = 1.959964  # of a two-sided 95% interval
MOST_PROBLEMS = 1_000_000
ALMOST_NOTHING = 0.05  # of the problems
MANY_CUT_OFF = 0.2  # likewise


class Attempt(NamedTuple):
    """One problem with both models' answers. The answers' `final` text and the reference hold no reasoning."""

    question: str
    reference: str
    original: Answer
    candidate: Answer


class KeyAccuracy(BaseModel):
    problems: int  # whose reference has this key
    original: float
    candidate: float


class TaskResult(BaseModel):
    name: str
    measure: Literal["accuracy", "agreement"]  # under agreement, the original's own answers are the references
    problems: int
    original: float  # the share of problems right
    candidate: float
    lost: int  # right by the original, and wrong by the candidate
    gained: int
    drop: float  # original - candidate
    drop_low: float  # the 95% interval of the drop
    drop_high: float
    max_drop: float | None
    problems_needed: int | None  # an estimate of how many would put `max_drop` outside the interval, if it is inside
    loops_original: int
    loops: int
    cut_off_original: int
    cut_off: int
    precision_original: str  # what each model answered in, such as q8_0 for a checkpoint's export
    precision: str
    keys: dict[str, KeyAccuracy]  # for the json task

    def describe(self) -> list[str]:
        return [
            f"{self.measure.capitalize()} on {self.problems:,} problems ({self.name}): the original "
            f"{self.original:.1%}, the candidate {self.candidate:.1%}, with {self.lost} lost and {self.gained} gained. "
            f"The drop is {self.drop:.1%} (95% interval {self.drop_low:.1%} to {self.drop_high:.1%}).",
            f"The original ({self.precision_original}) has {self.loops_original} answers that loop and "
            f"{self.cut_off_original} that were cut off; the candidate ({self.precision}) has {self.loops} and "
            f"{self.cut_off}.",
            *self.caveats("original"),
        ]

    def caveats(self, original: str) -> list[str]:
        """Return what weakens the figures. `original` is the word for the model that the drop is measured from."""
        lines = []
        if self.measure == "agreement":
            lines.append(f"The data has no answers, so each is marked against the {original}'s own, right or wrong.")
        is_better = self.drop_high < 0  # as after training, where a poor original is no fault
        if self.original <= ALMOST_NOTHING and not is_better:
            lines.append(
                f"The {original} itself gets almost nothing right, so the drop says little: the task or the answer's "
                "field is probably wrong, or the model must be taught the task first."
            )
        if self.cut_off_original > MANY_CUT_OFF * self.problems and not is_better:
            lines.append(f"Many of the {original}'s answers were cut off; --max-tokens gives them more room.")
        if self.max_drop is not None and self.drop_low < self.max_drop < self.drop_high:
            cure = (
                f"about {self.problems_needed:,} problems would" if self.problems_needed else "no number is likely to"
            )
            lines.append(
                f"The interval is too wide to tell whether the true drop is within {self.max_drop:.1%}; "
                f"at these rates {cure} settle it."
            )
        return lines


def drop_limit(max_drop: str, problems: int) -> float:
    """Return `--max-drop`, which is a count or a share, as a share of the problems."""
    return share_of(max_drop) if max_drop.endswith("%") else int(max_drop) / problems


def drop_interval(lost: float, gained: float, problems: float) -> tuple[float, float]:
    """Return the 95% interval of a difference of paired proportions, by Bonett and Price (2012).

    It is Wald's interval with one lost and one gained problem added, which keeps its coverage when counts are small.
    """
    count = problems + 2
    p_lost, p_gained = (lost + 1) / count, (gained + 1) / count
    centre = p_lost - p_gained
    radius = Z * math.sqrt((p_lost + p_gained - centre**2) / count)
    return max(centre - radius, -1), min(centre + radius, 1)


def problems_needed(lost: int, gained: int, problems: int, limit: float) -> int | None:
    """Estimate how many problems, lost and gained at the same rates, would put `limit` outside the drop's interval."""
    count = problems
    while count <= MOST_PROBLEMS:
        low, high = drop_interval(lost * count / problems, gained * count / problems, count)
        if not low < limit < high:
            return count if count > problems else None
        step = 10 ** max(0, len(str(count)) - 2)  # two significant digits
        count += step - count % step
    return None


def score(
    task: TaskName | Marker,
    attempts: Sequence[Attempt],
    is_agreement: bool,
    max_drop: float | None,
    precisions: tuple[str, str],
) -> tuple[TaskResult, list[Attempt]]:
    """Mark both models' answers, and return the figures and the problems that were lost."""
    before = [is_right(task, one.question, one.original.final, one.reference) for one in attempts]
    after = [is_right(task, one.question, one.candidate.final, one.reference) for one in attempts]
    lost = [one for one, was, now in zip(attempts, before, after, strict=True) if was and not now]
    count, gained = len(attempts), sum(after) - sum(before) + len(lost)
    low, high = drop_interval(len(lost), gained, count)
    result = TaskResult(
        name=getattr(task, "__name__", "function") if callable(task) else task,
        measure="agreement" if is_agreement else "accuracy",
        problems=count,
        original=sum(before) / count,
        candidate=sum(after) / count,
        lost=len(lost),
        gained=gained,
        drop=(len(lost) - gained) / count,
        drop_low=low,
        drop_high=high,
        max_drop=max_drop,
        problems_needed=None if max_drop is None else problems_needed(len(lost), gained, count, max_drop),
        loops_original=sum(one.original.loops for one in attempts),
        loops=sum(one.candidate.loops for one in attempts),
        cut_off_original=sum(one.original.never_stops for one in attempts),
        cut_off=sum(one.candidate.never_stops for one in attempts),
        precision_original=precisions[0],
        precision=precisions[1],
        keys=_by_key(attempts) if task == "json" else {},
    )
    return result, lost


def _by_key(attempts: Sequence[Attempt]) -> dict[str, KeyAccuracy]:
    marks: dict[str, list[tuple[bool, bool]]] = {}
    for one in attempts:
        before, after = (right_keys(answer.final, one.reference) for answer in (one.original, one.candidate))
        for key in before:
            marks.setdefault(key, []).append((before[key], after[key]))
    return {
        key: KeyAccuracy(
            problems=len(pairs),
            original=sum(was for was, _ in pairs) / len(pairs),
            candidate=sum(now for _, now in pairs) / len(pairs),
        )
        for key, pairs in marks.items()
    }
