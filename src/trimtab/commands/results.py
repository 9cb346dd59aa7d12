"""What the public functions return, and what `--json` prints."""

from pydantic import BaseModel

from trimtab.parity.verdict import GateResult
from trimtab.surgery.plan import Plan


class ObserveResult(BaseModel):
    out: str
    calibration_tokens: int


class PlanResult(BaseModel):
    """The result of a dry run."""

    plan: Plan
    parameters_kept: float  # as a share of the original's
    calibration_tokens: int


class ShrinkResult(PlanResult, GateResult):
    out: str | None  # None when the gate failed, and no model was published
    seconds_before_gate: float
