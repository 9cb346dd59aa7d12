"""The limits that a model is held to, the least evidence on which each can pass, and the verdict that follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel

from trimtab.data.splits import FEWEST_GATE_GROUPS
from trimtab.evaluate.accuracy import TaskResult
from trimtab.values import share_of

Verdict = Literal["passed", "failed", "inconclusive"]

DEFAULT_MAX_KL = 0.25
DEFAULT_MAX_LOSS = 1 / 5  # of the problems that the original solves
FEWEST_SOLVED = 30  # by the original. With fewer, a model that lost half of them would pass too often by chance
FEWEST_TELLING_LOSSES = 3  # that hold a model back on a task that trimtab chose, where the original solves fewer
MOST_UNMARKED = 0.1  # of the problems


class Finding(NamedTuple):
    verdict: Verdict
    reason: str


class Evidence(NamedTuple):
    """What the original solves. Of tool calls only the calls count, since any nonsense rightly makes none."""

    solved: int
    problems: int
    unmarked: int
    is_of_calls: bool

    @classmethod
    def of(cls, task: TaskResult) -> "Evidence":
        counted = task.calling or task
        return cls(counted.solved, counted.problems + counted.unmarked, counted.unmarked, task.calling is not None)

    def describe(self) -> str:
        kind = "problems that need a call" if self.is_of_calls else "problems"
        return f"the original solves {self.solved:,} of {self.problems:,} {kind}"


class Judged(BaseModel):
    """What every result that has a verdict holds."""

    verdict: Verdict | None = None  # None when no limit applies and nothing is broken
    passed: bool | None = None  # False when it failed or is inconclusive
    reasons: list[str] = []  # for the verdict
    failures: list[str] = []  # the same, if it failed
    forced: bool = False  # it was published though it did not pass
    report: str | None = None  # where the HTML report was written

    def decide(self, findings: Sequence[Finding]) -> None:
        """Take the worst of the findings as the verdict."""
        worst_first: list[Verdict] = ["failed", "inconclusive", "passed"]
        self.verdict = min((finding.verdict for finding in findings), key=worst_first.index, default=None)
        self.passed = None if self.verdict is None else self.verdict == "passed"
        self.reasons = [finding.reason for finding in findings if finding.verdict == self.verdict]
        self.failures = self.reasons if self.verdict == "failed" else []

    def describe_verdict(self) -> str:
        """Return the sentence that the terminal, the report and the card all give."""
        if self.verdict is None:
            return "No limit was set, so this is a measurement and not a verdict; --max-kl or --max-drop sets one."
        forced = " It was published all the same, with --force." if self.forced else ""
        return f"{self.verdict.capitalize()}: {'; '.join(self.reasons)}.{forced}"


class Published(Judged):
    out: str | None = None  # None if it did not pass, and so was not published
    card: str | None = None  # where the model card was written


class InconclusiveResult(Published):
    """The held-out records could never pass a limit, so the run stopped before its long work."""

    kl: None = None
    top1: None = None
    tokens: int = 0

    @classmethod
    def of(cls, doubts: Sequence[str]) -> "InconclusiveResult":
        result = cls()
        result.decide([Finding("inconclusive", doubt) for doubt in doubts])
        return result


@dataclass(frozen=True)
class Limits:
    max_kl: float | None = None
    max_drop: str | None = None  # a count, or a share of all the problems
    max_loss: float | None = None  # a share of the problems that the original solves

    def or_default(self) -> "Limits":
        """Return the limits of a model that should match its original. Any that the user gave replaces them all."""
        return Limits(max_kl=DEFAULT_MAX_KL, max_loss=DEFAULT_MAX_LOSS) if self == Limits() else self

    def drop_share(self, problems: int) -> float | None:
        if self.max_drop is None:
            return None
        return share_of(self.max_drop) if self.max_drop.endswith("%") else int(self.max_drop) / max(problems, 1)


def kl_doubt(limits: Limits, groups: int) -> str | None:
    """Say why these records could not pass a limit on the KL, if so."""
    if limits.max_kl is None or groups >= FEWEST_GATE_GROUPS:
        return None
    return (
        f"the held-out records make only {groups} distinct groups, and a limit on the KL needs {FEWEST_GATE_GROUPS}; "
        "give more records that are unlike each other"
    )


def task_doubt(limits: Limits, evidence: Evidence) -> str | None:
    """Say why these problems could not pass a limit on the task, if so."""
    solved, problems, unmarked, _ = evidence
    max_drop = limits.drop_share(problems)
    if max_drop is None and limits.max_loss is None:
        return None
    if unmarked > MOST_UNMARKED * problems:
        return f"the judge's reply could not be read for {unmarked:,} of {problems:,} problems; use a better judge"
    if solved < FEWEST_SOLVED:
        cure = "check the task and the answers' field" if 10 * solved < problems else "give more distinct problems"
        return f"{evidence.describe()}, and a verdict needs {FEWEST_SOLVED}; {cure}"
    if max_drop is not None and solved / problems <= max_drop:
        return f"losing all {solved:,} problems that the original solves would be within --max-drop; lower that"
    return None


def judge_kl(limits: Limits, kl: float, groups: int) -> list[Finding]:
    if limits.max_kl is None:
        return []
    if not kl <= limits.max_kl:
        return [Finding("failed", f"KL {kl:.4g} is over the limit of {limits.max_kl:g}")]
    doubt = kl_doubt(limits, groups)
    if doubt:
        return [Finding("inconclusive", doubt)]
    return [Finding("passed", f"KL {kl:.4g} is within the limit of {limits.max_kl:g}")]


def judge_task(limits: Limits, task: TaskResult) -> list[Finding]:
    """Hold the net loss of problems to its limit. On too little evidence, only a clear loss decides anything."""
    evidence = Evidence.of(task)
    doubt = task_doubt(limits, evidence)
    if task.max_drop is not None:
        return [_judge_drop(task, task.max_drop, doubt)]
    if limits.max_loss is None:
        return []
    losses = [_judge_loss(task, limits.max_loss, "problems")]
    if task.calling:
        losses.append(_judge_loss(task.calling, limits.max_loss, "calls"))
    if not doubt:
        return losses
    failures = [finding for finding in losses if finding.verdict == "failed"]
    if not task.is_chosen:
        return [*failures, Finding("inconclusive", doubt)]
    # A task that nobody asked for holds a model back only where it shows a loss.
    counted = task.calling or task
    if max(task.lost - task.gained, counted.lost - counted.gained) >= FEWEST_TELLING_LOSSES:
        failures += [finding for finding in losses if finding.verdict == "inconclusive"]
    return [*failures, Finding("passed", f"the task is not judged, since {evidence.describe()}")]


def _judge_drop(task: TaskResult, limit: float, doubt: str | None) -> Finding:
    drop = f"the drop of {task.drop:.1%} in {task.measure}"
    if task.drop_low > limit or (task.drop > limit and not doubt):
        return Finding("failed", f"{drop} is over the limit of {limit:.1%}")
    if doubt:
        return Finding("inconclusive", doubt)
    return Finding("passed", f"{drop} is within the limit of {limit:.1%}")


def _judge_loss(task: TaskResult, share: float, noun: str) -> Finding:
    allowed = share * task.solved
    net = task.lost - task.gained
    loss = f"the net loss is {max(net, 0):,} of the {task.solved:,} {noun} that the original gets right"
    if task.drop_low * task.problems > allowed:
        return Finding("failed", f"{loss}, clearly over the limit of {share:.0%}")
    if net > allowed:
        return Finding(
            "inconclusive", f"{loss}, over the limit of {share:.0%} but perhaps by chance; give more problems"
        )
    return Finding("passed", f"{loss}, within the limit of {share:.0%}")
