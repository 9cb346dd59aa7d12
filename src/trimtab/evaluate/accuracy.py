"""Task accuracy: how many problems two models get right, and how sure the difference between them is."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from trimtab.evaluate.answers import Answer
from trimtab.evaluate.marking import right_keys
from trimtab.evaluate.tasks import Task

Z = 1.959964  # of a two-sided 95% interval
MOST_PROBLEMS = 1_000_000
ALMOST_NOTHING = 0.05  # of the problems
MANY_CUT_OFF = 0.2  # of the answers
NO_CALL = "(no call)"


class Attempt(NamedTuple):
    """One problem with both models' marked answers. A mark is None if a judge's reply could not be read."""

    question: str
    reference: str
    original: Answer
    candidate: Answer
    was_right: bool | None  # the original's mark
    is_right: bool | None

    @property
    def is_marked(self) -> bool:
        return self.was_right is not None and self.is_right is not None

    @property
    def is_lost(self) -> bool:
        return self.was_right is True and self.is_right is False


class PartAccuracy(BaseModel):
    problems: int  # whose reference has this key, or calls this tool
    original: float
    candidate: float


class TaskResult(BaseModel):
    name: str
    is_chosen: bool  # by trimtab, where the user named no task
    measure: Literal["accuracy", "agreement"]  # under agreement, the original's own answers are the references
    problems: int
    unmarked: int  # more problems, for which a judge's reply could not be read
    solved: int  # by the original
    original: float  # the share of problems right
    candidate: float
    lost: int  # right by the original, and wrong by the candidate
    gained: int
    drop: float  # original - candidate
    drop_low: float  # the 95% interval of the drop
    drop_high: float
    max_drop: float | None = None
    problems_needed: int | None = None  # an estimate of how many would put `max_drop` outside the interval
    loops_original: int
    loops: int
    cut_off_original: int
    cut_off: int
    precision_original: str  # what each model answered in, such as q8_0 for a checkpoint's export
    precision: str
    keys: dict[str, PartAccuracy]  # for the json task
    tools: dict[str, PartAccuracy]  # for the tool task
    calling: "TaskResult | None" = None  # its figures on the turns that should call, where some should not

    def set_limit(self, max_drop: float | None) -> None:
        self.max_drop = max_drop
        self.problems_needed = None
        if max_drop is not None and self.problems:
            self.problems_needed = problems_needed(self.lost, self.gained, self.problems, max_drop)

    def describe(self) -> list[str]:
        lines = [
            f"{self.measure.capitalize()} on {self.problems:,} problems ({self.name}): the original "
            f"{self.original:.1%}, the candidate {self.candidate:.1%}, with {self.lost} lost and {self.gained} gained. "
            f"The drop is {self.drop:.1%} (95% interval {self.drop_low:.1%} to {self.drop_high:.1%})."
        ]
        if self.loops_original or self.cut_off_original or self.loops or self.cut_off:
            lines.append(
                f"Answers that loop: the original {self.loops_original}, the candidate {self.loops}. "
                f"Answers that were cut off: the original {self.cut_off_original}, the candidate {self.cut_off}."
            )
        return lines + self.caveats("original")

    def caveats(self, original: str) -> list[str]:
        """Return what weakens the figures. `original` is the word for the model that the drop is measured from."""
        lines = []
        if self.measure == "agreement":
            lines.append(f"The data has no answers, so each is marked against the {original}'s own, right or wrong.")
        if self.unmarked:
            lines.append(f"{self.unmarked:,} more problems are left out, since the judge's reply could not be read.")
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


def drop_interval(lost: float, gained: float, problems: float) -> tuple[float, float]:
    """Return the 95% interval of a difference of paired proportions, by Bonett and Price (2012).

    It is Wald's interval with one lost and one gained problem added, which keeps its coverage when counts are small.
    """
    count = problems + 2
    p_lost = (lost + 1) / count
    p_gained = (gained + 1) / count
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


def score(task: Task, attempts: Sequence[Attempt], is_agreement: bool, precisions: tuple[str, str]) -> TaskResult:
    result = _score(task, attempts, is_agreement, precisions)
    calling = [attempt for attempt in attempts if task.should_call(attempt.reference)]
    if 0 < len(calling) < len(attempts):
        result.calling = _score(task, calling, is_agreement, precisions)
    return result


def _score(task: Task, attempts: Sequence[Attempt], is_agreement: bool, precisions: tuple[str, str]) -> TaskResult:
    marked = [attempt for attempt in attempts if attempt.is_marked]
    solved = sum(bool(attempt.was_right) for attempt in marked)
    right = sum(bool(attempt.is_right) for attempt in marked)
    lost = sum(attempt.is_lost for attempt in marked)
    gained = right - solved + lost
    count = max(len(marked), 1)
    low, high = drop_interval(lost, gained, len(marked))
    return TaskResult(
        name=task.name,
        is_chosen=task.is_chosen,
        measure="agreement" if is_agreement else "accuracy",
        problems=len(marked),
        unmarked=len(attempts) - len(marked),
        solved=solved,
        original=solved / count,
        candidate=right / count,
        lost=lost,
        gained=gained,
        drop=(lost - gained) / count,
        drop_low=low,
        drop_high=high,
        loops_original=sum(attempt.original.loops for attempt in marked),
        loops=sum(attempt.candidate.loops for attempt in marked),
        cut_off_original=sum(attempt.original.never_stops for attempt in marked),
        cut_off=sum(attempt.candidate.never_stops for attempt in marked),
        precision_original=precisions[0],
        precision=precisions[1],
        keys=_by_key(marked) if task.rule == "json" else {},
        tools=_by_tool(marked) if task.rule == "tool" else {},
    )


def _by_key(attempts: Sequence[Attempt]) -> dict[str, PartAccuracy]:
    marks = defaultdict(list)
    for attempt in attempts:
        before = right_keys(attempt.original.final, attempt.reference)
        after = right_keys(attempt.candidate.final, attempt.reference)
        for key in before:
            marks[key].append((before[key], after[key]))
    return {key: _part_accuracy(pairs) for key, pairs in marks.items()}


def _by_tool(attempts: Sequence[Attempt]) -> dict[str, PartAccuracy]:
    """Count each turn for every tool that it should call."""
    marks = defaultdict(list)
    for attempt in attempts:
        names = {call["name"] for call in json.loads(attempt.reference)}
        for name in names or [NO_CALL]:
            marks[name].append((bool(attempt.was_right), bool(attempt.is_right)))
    return {name: _part_accuracy(marks[name]) for name in sorted(marks)}


def _part_accuracy(pairs: Sequence[tuple[bool, bool]]) -> PartAccuracy:
    original = sum(was_right for was_right, _ in pairs)
    candidate = sum(is_right for _, is_right in pairs)
    return PartAccuracy(problems=len(pairs), original=original / len(pairs), candidate=candidate / len(pairs))
