"""What the functions behind `trimtab decide` and `trimtab device` return."""

from typing import Any

from pydantic import BaseModel

from trimtab.decider.calibration import Quality
from trimtab.decider.device.files import DeviceTiming
from trimtab.decider.parity import DecisionControl
from trimtab.decider.schema import DecisionResponse


class DecideTrainResult(Quality):
    """The figures are from the validation requests, on which the temperature was fitted."""

    out: str = ""
    trained_questions: int
    temperature: float
    seconds: float

    def describe(self) -> str:
        return (
            f"It was trained on {self.trained_questions:,} questions, and gets {self.accuracy:.1%} of "
            f"{self.questions:,} held-out ones right. Those set its temperature, {self.temperature:.2f}."
        )


class DecideAskResult(BaseModel):
    responses: list[DecisionResponse]
    answers: dict[str, dict[str, Any]] | None  # the response's, if there is only one
    out: str | None


class DecideEvalResult(Quality):
    types: dict[str, Quality]
    out: str | None


class DeviceRowsResult(BaseModel):
    out: str
    files: dict[str, int]  # the rows in each
    fit_no_graph: list[str]
    near_ties: int
    red_arm: DecisionControl


class DeviceRunResult(BaseModel):
    out: str
    rows: int
    broken: int  # of those, the non-finite or all-zero ones
    timings: list[DeviceTiming]
