"""The gate for a decider: a candidate's probabilities against a float32 oracle's, by the limits of Kev's releases."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, computed_field

from trimtab.evaluate.compare import NEAR_TIE

MOST_ERROR = 0.02
MOST_MEAN_ERROR = 0.002
SHOWN = 3


class RowOutcome(BaseModel):
    """What one row gave."""

    key: str
    probabilities: list[float | None]  # None where it was not finite
    non_finite: NonNegativeInt  # of the row's real tokens, those with any such number in their state
    all_zero: NonNegativeInt

    @property
    def is_broken(self) -> bool:
        return bool(self.non_finite or self.all_zero) or not np.isfinite(np.array(self.probabilities, float)).all()

    def errors(self, expected: Sequence[float]) -> NDArray[np.float64]:
        """Return each option's absolute error, which is 1 if the answer is no distribution over these options."""
        found = np.array(self.probabilities, float)
        if len(found) != len(expected):
            return np.ones(len(expected))
        return np.nan_to_num(abs(found - expected), nan=1, posinf=1)

    def flips(self, expected: Sequence[float]) -> bool:
        return not self.probabilities or np.array(self.probabilities, float).argmax() != np.argmax(expected)


class DecisionControl(BaseModel):
    """An edited row, whose answer must be far from the oracle's answer to the unedited one."""

    key: str
    edit_of: str
    edit: str
    oracle_moves: float
    moves: float | None = None  # None if it was not run
    caught: bool = False

    def describe(self) -> str:
        moved = "" if self.moves is None else f", and the candidate by {self.moves:.3f}"
        control = f"The negative control, {self.edit_of} with {self.edit},"
        return f"{control} moves the oracle by {self.oracle_moves:.3f}{moved}."


class DecisionGateResult(BaseModel):
    passed: bool | None  # None if nothing failed, and the rows had no negative control
    failures: list[str]
    rows: int
    tokens: int
    max_error: float
    mean_error: float  # over all options of all rows, in the worst run
    top1: float
    near_ties: int
    near_tie_flips: int
    broken: list[str]  # the keys of the rows that are non-finite, all zero, flipped or over the limit
    missing: list[str]
    red_arm: DecisionControl  # the key's name is fixed
    left_out: int = 0  # rows of the data that fit no graph, or are in no file that was run
    report: str | None = None

    def findings(self) -> list[str]:
        lines = [
            f"Over {self.rows:,} rows, probabilities are off by at most {self.max_error:.2g} (limit {MOST_ERROR}), "
            f"and on average {self.mean_error:.2g} (limit {MOST_MEAN_ERROR}).",
            f"The top option agrees on {self.top1:.1%}. "
            f"Of {self.near_ties:,} near-ties, {self.near_tie_flips:,} flipped.",
            self.red_arm.describe(),
        ]
        if self.left_out:
            lines.append(f"{self.left_out:,} more rows were left out: no graph or file that was run has them.")
        return lines

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["passed", "failed"] | None:
        if self.passed is None:
            return None
        return "passed" if self.passed else "failed"

    def describe_verdict(self) -> str:
        if self.passed is None:
            return "No verdict: nothing failed, but these rows have no negative control."
        return "Passed." if self.passed else f"Failed: {'; '.join(self.failures)}."


def is_near_tie(expected: Sequence[float]) -> bool:
    return len(expected) > 1 and np.ptp(sorted(expected)[-2:]) <= NEAR_TIE


def judge(
    oracle: Mapping[str, Sequence[float]],
    runs: Mapping[str, Sequence[RowOutcome]],
    missing: Collection[str],
    control: DecisionControl,
    tokens: int,
) -> DecisionGateResult:
    """Judge the runs against the oracle. Each has its own mean error, so that a good run hides no bad one."""
    outcomes = [outcome for run in runs.values() for outcome in run]
    means = {
        name: np.concatenate(errors).mean()
        for name, run in runs.items()
        if (errors := [outcome.errors(oracle[outcome.key]) for outcome in run if outcome.key != control.key])
    }
    pairs = [(outcome, oracle[outcome.key]) for outcome in outcomes if outcome.key != control.key]
    worst = [
        (outcome.key, outcome.errors(oracle[outcome.key]).max()) for outcome in outcomes
    ]  # the control's own answer counts too
    flipped = [(outcome.key, is_near_tie(expected)) for outcome, expected in pairs if outcome.flips(expected)]
    faults = {
        "non-finite or all zero": [outcome.key for outcome in outcomes if outcome.is_broken],
        "with another top option": [key for key, is_tie in flipped if not is_tie],
        f"off by over {MOST_ERROR}": [key for key, error in worst if error > MOST_ERROR],
    }
    failures = [
        f"{len(keys):,} row(s) {fault}, such as {', '.join(list(keys)[:SHOWN])}"
        for fault, keys in (faults | {"missing": missing}).items()
        if keys
    ]
    failures += [
        f"the mean error of {name}, {mean:.2g}, is over {MOST_MEAN_ERROR}"
        for name, mean in means.items()
        if mean > MOST_MEAN_ERROR
    ]
    if not pairs:
        failures.append("no row was compared")
    moves = [float(outcome.errors(oracle[control.edit_of]).max()) for outcome in outcomes if outcome.key == control.key]
    if moves:
        control = control.model_copy(update={"moves": min(moves), "caught": min(moves) > MOST_ERROR})
        if not control.caught:
            failures.append("the negative control was missed, so the comparison does not see the text")
    return DecisionGateResult(
        passed=False if failures else control.caught or None,
        failures=failures,
        rows=len(pairs),
        tokens=tokens,
        max_error=max((error for _, error in worst), default=0),
        mean_error=max(means.values(), default=0),
        top1=1 - len(flipped) / max(len(pairs), 1),
        near_ties=sum(is_near_tie(expected) for _, expected in pairs),
        near_tie_flips=sum(is_tie for _, is_tie in flipped),
        broken=list(dict.fromkeys(key for keys in faults.values() for key in keys)),
        missing=list(missing),
        red_arm=control,
    )
