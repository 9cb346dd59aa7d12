"""`trimtab export`."""

import re
from typing import Literal, Self, get_args

from pydantic import BaseModel, Field, model_validator

from trimtab.decider.litert.lengths import Lengths
from trimtab.decider.parity import DecisionGateResult
from trimtab.errors import InputError, needs_extra
from trimtab.gguf.types import Quant
from trimtab.options import DATA, CalibrationOptions
from trimtab.values import Location, Names


class ExportOptions(CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Rounding then compensates its own error on this text.")
    to: Literal["gguf", "litert"] = Field(default="gguf", description="The format: gguf, or for a decider litert.")
    quant: Literal[Quant, "int8", "int4"] | None = Field(
        default=None,
        description="For gguf: f16, q8_0 (the default) or q4_0. For litert: f16 (the default), int8 or int4.",
    )
    lengths: Lengths = Field(default=[], description="For litert: the graphs' lengths. By default 512,1024,2048.")
    out: Location | None = Field(default=None, description="By default NAME-QUANT.gguf or NAME-litert, here.")

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        quants = get_args(Quant) if self.to == "gguf" else ("f16", "int8", "int4")
        if self.quant not in (None, *quants):
            raise InputError(f"--to {self.to} has no {self.quant}; give --quant one of {', '.join(quants)}.")
        if self.to == "gguf":
            self.reject_if_set("lengths", because="A GGUF takes any length")
        else:
            self.reject_if_set("field", "state_memory", because="--to litert reads requests, and loads the model whole")
            if self.data:
                self.reject_if_set("quant", because="--data chooses each matrix's precision")
        return self

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data and self.quant == "f16":
            raise InputError("--data guides rounding, and f16 needs none; leave it out, or use q8_0 or q4_0.")
        if not self.data and (self.tokens or self.field or self.holdout):
            raise InputError("--tokens, --field and --holdout are for calibration; give --data too.")
        return self


class ExportResult(BaseModel):
    out: str
    quant: str
    bytes: int
    calibration_tokens: int


class BundleResult(ExportResult):
    """`bytes` are the graphs'."""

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


def export(options: ExportOptions) -> ExportResult:
    """Write a checkpoint as a GGUF, or a decider as a LiteRT bundle, which gives a `BundleResult`."""
    if options.to == "litert":
        with needs_extra("litert"):
            from trimtab.decider.litert import export
        return export.run(options)
    from trimtab.commands._export import run

    return run(options)
