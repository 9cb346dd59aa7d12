"""What the functions behind `trimtab decide` and `trimtab device` return."""

import re
from typing import Any

from pydantic import BaseModel

from trimtab.decider.calibration import Quality
from trimtab.decider.device.files import DeviceTiming
from trimtab.decider.parity import DecisionControl, DecisionGateResult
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


class BundleSummary(BaseModel):
    bytes: int  # of the file of graphs alone
    calibration_tokens: int
    lengths: list[int]
    share_of_16_bit: float
    matrices: dict[str, int]  # how many are of each type
    unquantized: list[str]
    gate: DecisionGateResult | None  # with --data

    def describe(self) -> str:
        kinds = sorted({re.sub(r"\.\d+\.", ".N.", name) for name in self.unquantized})
        matrices = ", ".join(f"{count} {type}" for type, count in self.matrices.items())
        return (
            f"The graphs of {', '.join(map(str, self.lengths))} tokens take {self.bytes / 1e6:,.1f} MB, which is "
            f"{self.share_of_16_bit:.0%} of the weights in 16 bits. Matrices: {matrices}. "
            f"Left unquantized, in float32: {', '.join(kinds)}."
        )
