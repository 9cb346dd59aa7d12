"""`trimtab observe`."""

from pydantic import BaseModel, Field

from trimtab.options import CalibrationOptions
from trimtab.values import Location


class ObserveOptions(CalibrationOptions):
    out: Location = Field(description="The observations file to write.")


class ObserveResult(BaseModel):
    out: str
    calibration_tokens: int


def observe(options: ObserveOptions) -> ObserveResult:
    """Record what a model's experts, neurons and layers do on the data, for `shrink` to reuse."""
    from trimtab.commands._observe import run

    return run(options)
