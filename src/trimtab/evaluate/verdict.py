"""The gate's result, the limits that decide it, and what it means in words."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from trimtab.evaluate.accuracy import TaskResult
from trimtab.evaluate.answers import Generation
from trimtab.evaluate.compare import Scores
from trimtab.evaluate.features import FeatureAudit
from trimtab.evaluate.figures import Figures
from trimtab.evaluate.negative_control import NegativeControl
from trimtab.evaluate.trimmed import Trimming

NARROW = 1.5  # times the KL on the user's text, past which that on the general sample is called a loss


class Rival(BaseModel):
    """Holds one model's line in the comparison."""

    name: str
    bytes: int
    kl: float
    kl_interval: tuple[float, float] | None
    top1: float
    task: TaskResult | None
    decode_tokens_per_second: float | None


class GateResult(Figures):
    passed: bool | None  # None when no limit was set and nothing is broken
    max_kl: float | None
    failures: list[str]
    domains: dict[str, Figures]
    red_arm: NegativeControl  # the key is released under this name
    name: str = ""  # the candidate's
    bytes: int = 0
    bytes_original: int = 0
    decode_tokens_per_second: float | None = None  # of a GGUF, measured only beside rivals
    general: Figures | None = None  # on a small sample of many kinds of text
    vocabulary: Trimming | None = None
    task: TaskResult | None = None
    rivals: list[Rival] = Field(default_factory=list)
    generation: Generation | None = None
    features: FeatureAudit | None = None
    report: str | None = None  # where the HTML report was written


def stored_figures(result: GateResult) -> dict[str, Any]:
    """Return what `trimtab.json` keeps of the gate, which is none of the user's text."""
    left_out = {"generation", "report", "features", "name", "rivals", "decode_tokens_per_second"}
    return json.loads(result.model_dump_json(include=set(GateResult.model_fields) - left_out))


def as_rival(result: GateResult) -> Rival:
    return Rival(**{name: getattr(result, name) for name in Rival.model_fields})


def judge(result: GateResult, scores: Sequence[Scores]) -> None:
    """Fill in `failures` and `passed`."""
    tokens, task, failures = np.concatenate(scores), result.task, result.failures
    for model, sound in (("original", tokens["sound_original"]), ("candidate", tokens["sound"])):
        if not sound.all():
            failures.append(f"the {model} gave non-finite or all-zero states on {(~sound).sum()} tokens")
    if not failures and not result.red_arm.caught:
        failures.append("the negative control was missed, so the comparison does not see the text")
    if result.max_kl is not None and result.kl > result.max_kl:
        failures.append(f"KL {result.kl:.4g} is over the limit of {result.max_kl:g}")
    if task and task.max_drop is not None and task.drop > task.max_drop:
        failures.append(f"the drop of {task.drop:.1%} in {task.measure} is over the limit of {task.max_drop:.1%}")
    result.passed = False if failures else True if _limits_met(result) else None


def verdict(result: GateResult) -> str:
    if result.failures:
        return f"Failed: {'; '.join(result.failures)}."
    if result.passed:
        return f"Passed: {' and '.join(_limits_met(result))}."
    flags = "--max-drop or --max-kl" if result.task else "--max-kl"
    return f"No limit was set, so this is a measurement and not a verdict; {flags} sets one."


def headline(result: GateResult) -> str:
    """Say in one sentence what the candidate saved and what it lost."""
    if not math.isfinite(result.kl):
        loss = "gives output that is not finite"
    elif (task := result.task) and task.measure == "accuracy":
        right, before = (round(share * task.problems) for share in (task.candidate, task.original))
        loss = f"gets {right:,} of {task.problems:,} problems right, where the original gets {before:,}"
    elif task:
        loss = f"agrees with the original on {round(task.candidate * task.problems):,} of {task.problems:,} prompts"
    else:
        loss = f"picks the original's next token {result.top1:.1%} of the time"
    closer = min((rival for rival in result.rivals if rival.kl < result.kl), key=lambda rival: rival.kl, default=None)
    if closer:
        loss += f"; by KL, {closer.name} stays closer to the original"
    elif result.rivals and math.isfinite(result.kl):
        loss += "; by KL, no rival stays closer to the original"
    outcome = {True: "Passed: ", False: "Failed: ", None: ""}[result.passed]
    return (
        f"{outcome}{result.name} takes {result.bytes / result.bytes_original:.0%} of the original's bytes and {loss}."
    )


def meaning(figures: Figures) -> str:
    """Put the KL into words: exp(-KL) is the geometric mean of q/p over tokens drawn from the original."""
    if not math.isfinite(figures.kl):
        return "The loss cannot be measured, because a model's output is not finite."
    return (
        f"A KL of {figures.kl:.3f} means that a token the original would write is typically "
        f"{math.exp(-figures.kl):.0%} as likely under the candidate, whose first choice differs "
        f"on {100 * (1 - figures.top1):.0f} tokens in 100."
    )


def other_text(result: GateResult) -> list[str]:
    """Say what the candidate does to text that is unlike the user's."""
    lines = [result.vocabulary.describe()] if result.vocabulary else []
    if (general := result.general) and math.isfinite(general.kl):
        worse = general.kl > max(NARROW * result.kl, 0.01)
        lines.append(
            f"On a small general sample of prose, code and other languages the KL is {general.kl:.3f}"
            + (
                f": outside your kind of work it is worse, and differs on {1 - general.top1:.0%} of tokens."
                if worse
                else "."
            )
        )
    return lines


def negative_control_line(control: NegativeControl) -> str:
    shift = f"from {control.kl_unchanged:.3g} to {control.kl:.3g}"
    outcome = "caught" if control.caught else "MISSED"
    return f"Negative control {outcome}: one changed word moves the next token's KL {shift}."


def _limits_met(result: GateResult) -> list[str]:
    limits = [] if result.max_kl is None else [f"KL {result.kl:.4g} is within the limit of {result.max_kl:g}"]
    if (task := result.task) and task.max_drop is not None:
        limits.append(f"the drop of {task.drop:.1%} in {task.measure} is within the limit of {task.max_drop:.1%}")
    return limits
