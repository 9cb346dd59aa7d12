"""What `route` measured, what that means in words, and its report."""

import math

from pydantic import BaseModel

from trimtab.engine.confidence import ConfidenceRule
from trimtab.evaluate.accuracy import TaskResult
from trimtab.evaluate.chart import Series, line_chart
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.report import render_page
from trimtab.evaluate.verdict import Published
from trimtab.routing.timing import RouteTiming


class Fit(BaseModel):
    """Holds the rule's figures on the problems that it was fitted on, which flatter it."""

    problems: int
    sent_to_large: float
    drop: float


class RouteResult(Published):
    """Every figure outside `fit` is of the held-out problems. One that is not finite is null in JSON."""

    pays: bool  # it sends fewer on than random routing, and takes less time than the large model alone
    small: str
    large: str
    rule: ConfidenceRule
    sent_to_large: float  # a share of the problems
    task: TaskResult  # the large model is the original, and the route the candidate
    small_accuracy: float
    random_sent_to_large: float  # the share that random routing sends on, for the same accuracy
    share_ratio: float  # sent_to_large / random_sent_to_large
    share_ratio_interval: tuple[float, float]  # 95%
    curve: list[tuple[float, float]]  # the share sent on and the accuracy, at each threshold on the rule's score
    timing: RouteTiming
    fit: Fit

    def headline(self) -> str:
        timing = self.timing
        speed = self.timing.seconds / self.timing.seconds_large
        if self.pays:
            return f"Routing pays: {self.sent_to_large:.0%} are sent on, in {speed:.0%} of the large model's time."
        if not self.sent_to_large:
            return f"Routing does not pay: no prompt is sent on, so it is the same as {self.small} alone."
        if self.sent_to_large == 1:
            return f"Routing does not pay: every prompt is sent on, so use {self.large} alone."
        faults = []
        if math.isinf(self.share_ratio):
            faults.append("in share, since the small model alone is as accurate")
        elif self.share_ratio >= 1:
            faults.append("in share, since choosing prompts at random does as well")
        if timing.seconds >= timing.seconds_large:
            faults.append(f"in time, since an answer takes {speed:.2f} times as long as the large model's alone")
        return f"Routing does not pay {', nor '.join(faults)}."

    def describe(self) -> list[str]:
        task = self.task
        timing = self.timing
        fit = self.fit
        return [
            f"{self.rule.describe()} On the {fit.problems:,} problems that the rule was fitted on, it sends "
            f"{fit.sent_to_large:.1%} on, for a drop of {fit.drop:.1%}.",
            f"On {task.problems:,} other problems it sends {self.sent_to_large:.1%} on. {task.measure.capitalize()} "
            f"({task.name}): the large model {task.original:.1%}, the route {task.candidate:.1%} and the small model "
            f"{self.small_accuracy:.1%}. With {task.lost} lost and {task.gained} gained, the drop is {task.drop:.1%} "
            f"(95% interval {task.drop_low:.1%} to {task.drop_high:.1%}).",
            *self._against_random(),
            f"An answer takes {timing.seconds:.3g} s, and the large model's alone {timing.seconds_large:.3g} s, "
            f"by timing {timing.problems} problems on {timing.threads} thread(s).",
            *task.caveats("large model"),
        ]

    def _against_random(self) -> list[str]:
        if math.isinf(self.share_ratio) or self.sent_to_large == 1:
            return []
        low, high = self.share_ratio_interval
        span = f"{low:.2f} to {high:.2f}" if math.isfinite(high) else f"from {low:.2f}, with no upper end"
        return [
            f"Random routing sends {self.random_sent_to_large:.1%} on for the same {self.task.measure}, so the rule "
            f"sends {self.share_ratio:.2f} times as many (95% interval {span})."
            + (" These problems are too few to tell it from chance." if low < 1 < high else "")
        ]


def render_route(result: RouteResult, examples: Examples | None) -> str:
    task = result.task
    series = [
        Series("by confidence", result.curve),
        Series("this route", [(result.sent_to_large, task.candidate)], "marks"),
        Series("at random", [(0, result.small_accuracy), (1, task.original)], "dashed"),
        Series("the limit", [(share, max(0, task.original - (task.max_drop or 0))) for share in (0, 1)], "dashed"),
    ]
    chart = line_chart(series, "share of prompts sent to the large model", task.measure, "{:.0%}", "{:.1%}")
    title = f"Routing from {result.small} to {result.large}"
    return render_page("routing/templates/route.html.jinja", title=title, result=result, chart=chart, examples=examples)
