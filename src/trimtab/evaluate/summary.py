"""What the gate's figures mean, in the words that the terminal, the report and the card share."""

import math
from typing import NamedTuple

from trimtab.evaluate.figures import Figures
from trimtab.evaluate.negative_control import NegativeControl
from trimtab.evaluate.result import GateResult, Rival, as_rival
from trimtab.evaluate.verdict import DEFAULT_MAX_KL, DEFAULT_MAX_LOSS

NARROW = 1.5  # times the KL on the user's text, past which that on the general sample is called a loss
# By the most KL that each is said of.
DAMAGE = {
    0.01: "practically unchanged",
    0.05: "slightly damaged",
    DEFAULT_MAX_KL: "noticeably damaged",
    0.6: "badly damaged",
    math.inf: "ruined",
}
UNKNOWN_CALIBRATION = (
    "The gate cannot tell which records a model was calibrated on, since they are listed under another user's or "
    "machine's secret. If any are among these, the figures flatter it."
)


class Comparison(NamedTuple):
    headings: list[str]
    rows: list[list[str]]  # the original's, the candidate's, and then any rivals'


def comparison(result: GateResult) -> Comparison:
    """Return the table of size, accuracy and speed."""
    task = result.task
    headings = ["", "Size", "Same next token"]
    original = ["The original", _megabytes(result.bytes_original), ""]
    if task:
        headings.append("Right answers" if task.measure == "accuracy" else "Same answers")
        original.append(_count(task.original, task.problems))
    if result.timed_as:
        headings.append("Speed")
        original.append(_speed(result.decode_tokens_per_second_original, result.timed_as[0]))

    def row(model: Rival, precision: str) -> list[str]:
        cells = [model.name, _megabytes(model.bytes), f"{model.top1:.1%}"]
        if task:
            cells.append(_count(model.task.candidate, model.task.problems) if model.task else "")
        if result.timed_as:
            cells.append(_speed(model.decode_tokens_per_second, precision))
        return cells

    candidate = row(as_rival(result), result.timed_as[1] if result.timed_as else "")
    return Comparison(headings, [original, candidate, *(row(rival, "as stored") for rival in result.rivals)])


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _count(share: float, problems: int) -> str:
    return f"{round(share * problems):,} of {problems:,}"


def _speed(tokens_per_second: float | None, precision: str) -> str:
    if tokens_per_second is None:
        return "not measured"
    return f"{tokens_per_second:,.1f} tokens/s" + ("" if precision == "as stored" else f" as {precision}")


def plain_findings(result: GateResult, should_match: bool = True) -> list[str]:
    """Return what follows the verdict. A fine-tuned model should not match its original, and so has no damage."""
    lines = []
    if should_match:
        lines.append(_damage_on_own_work(result))
        lines += _outside_own_work(result)
    else:
        lines.append(
            f"On held-out text its perplexity is {result.perplexity:.4g}, and the original's "
            f"{result.perplexity_original:.4g}; lower is better."
        )
    if result.vocabulary:
        lines.append(result.vocabulary.describe())
    if result.task:
        lines += result.task.describe()
    if result.rivals and math.isfinite(result.kl):
        closest = min(result.rivals, key=lambda rival: rival.kl if math.isfinite(rival.kl) else math.inf)
        lines.append(f"{closest.name if closest.kl < result.kl else 'No rival'} stays closer to the original.")
    lines.append(_basis(result))
    if not result.knows_calibration:
        lines.append(UNKNOWN_CALIBRATION)
    return lines


def _damage(kl: float) -> str:
    return next((words for most, words in DAMAGE.items() if kl <= most), DAMAGE[math.inf])


def _damage_on_own_work(result: GateResult) -> str:
    if not math.isfinite(result.kl):
        return "The loss cannot be measured, because a model's output is not finite."
    kl = result.kl
    task = result.task
    if task and task.drop_low * task.problems > DEFAULT_MAX_LOSS * task.solved:  # whatever its KL
        kl = max(kl, 2 * DEFAULT_MAX_KL)
    share = result.bytes / result.bytes_original
    return f"It takes {share:.0%} of the original's bytes, and on your kind of work it is {_damage(kl)}."


def _outside_own_work(result: GateResult) -> list[str]:
    general = result.general
    if not general or not math.isfinite(general.kl):
        return []
    sample = "a small sample of prose, code and other languages"
    if general.kl <= max(NARROW * result.kl, 0.01):
        return [f"It loses no more on {sample}."]
    return [
        f"Outside your kind of work it loses more, and is {_damage(general.kl)}: on {sample}, its next token differs "
        f"from the original's {1 - general.top1:.0%} of the time."
    ]


def _basis(result: GateResult) -> str:
    basis = f"This rests on {result.tokens:,} tokens from {result.groups:,} distinct groups of held-out records"
    task = result.task
    if not task:
        return f"{basis}."
    return f"{basis}, and on a problem from each of {task.problems + task.unmarked:,} groups."


def kl_in_words(figures: Figures) -> str:
    """Put the KL into words: exp(-KL) is the geometric mean of q/p over tokens drawn from the original."""
    if not math.isfinite(figures.kl):
        return "The KL is not finite."
    return (
        f"A KL of {figures.kl:.3f} nats means that a token the original would write is typically "
        f"{math.exp(-figures.kl):.0%} as likely under the candidate."
    )


def negative_control_line(control: NegativeControl) -> str:
    shift = f"from {control.kl_unchanged:.3g} to {control.kl:.3g}"
    outcome = "caught" if control.caught else "MISSED"
    return f"Negative control {outcome}: one changed word moves the next token's KL {shift}."
