"""What the public functions return, and what `--json` prints."""

from pydantic import BaseModel

from trimtab.parity.verdict import GateResult
from trimtab.surgery.plan import Plan

UNMEASURED = "What it lost was not measured, because there was no data; `trimtab gate` measures it."


class ObserveResult(BaseModel):
    out: str
    calibration_tokens: int


class PlanResult(BaseModel):
    """The result of a dry run."""

    plan: Plan
    parameters_kept: float  # as a share of the original's
    calibration_tokens: int


class CutResult(PlanResult):
    """A model that was cut from saved observations. With no data there was no gate, so its figures are null."""

    out: str | None
    seconds_before_gate: float
    kl: None = None
    top1: None = None
    tokens: int = 0
    passed: None = None


class ShrinkResult(PlanResult, GateResult):
    out: str | None  # None when the gate failed, and no model was published
    seconds_before_gate: float
