"""The options of `trimtab decide` and `trimtab device`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trimtab.errors import InputError
from trimtab.options import MODEL, MOST_THREADS, EncodingOptions, ModelOptions, RevisionOptions
from trimtab.values import Device, Location, Name, Names

REQUESTS = "JSON or JSON Lines of requests. Repeats."
BUNDLE = "A LiteRT bundle: a folder or a hub name."


class DecideTrainOptions(EncodingOptions, ModelOptions):
    model: Name = Field(description=MODEL)
    data: Names = Field(min_length=1, description=f"Labelled {REQUESTS}")
    holdout: Names = Field(default=[], description="Requests to fit the temperature on, in place of a tenth of --data.")
    epochs: int = Field(default=2, ge=1, description="Passes over the data.")
    rank: int = Field(default=16, ge=1, le=1024, description="The LoRA's.")
    learning_rate: float = Field(default=5e-4, gt=0, description="At its peak.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Of the first weights, and of the rows' order.")
    device: Device = Field(default="cpu", description="cpu, cuda or cuda:N.")
    out: Location = Field(description="The folder to write.")


class DeciderOptions(RevisionOptions):
    decider: Name = Field(description="A checkpoint with a head, a GGUF of one, or a LiteRT bundle.")
    device: Device = Field(default="cpu", description="For a checkpoint: cpu, cuda or cuda:N.")
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description="By default, one for each core.")


class DecideAskOptions(EncodingOptions, DeciderOptions):
    data: Names = Field(min_length=1, description=REQUESTS)
    out: Location | None = Field(default=None, description="A JSON Lines file for the responses.")


class DecideEvalOptions(EncodingOptions, DeciderOptions):
    data: Names = Field(min_length=1, description=f"Labelled {REQUESTS}")
    out: Location | None = Field(default=None, description="A JSON Lines file for each question's probabilities.")


class DeviceRowsOptions(EncodingOptions, RevisionOptions):
    bundle: Name = Field(description=BUNDLE)
    data: Names = Field(min_length=1, description=REQUESTS)
    model: Name | None = Field(default=None, description="The oracle. By default, the checkpoint that was exported.")
    results: Location | None = Field(
        default=None, description="An fp16 run, whose broken rows join the precision subset."
    )
    device: Device = Field(default="cpu", description="The oracle's: cpu, cuda or cuda:N.")
    out: Location = Field(description="The folder to write.")


class DeviceRunOptions(RevisionOptions):
    bundle: Name = Field(description=BUNDLE)
    data: Names = Field(min_length=1, description="The folder that `device rows` wrote, or a file in it. Repeats.")
    accelerator: Literal["cpu", "gpu"] = Field(default="cpu", description="cpu or gpu.")
    precision: Literal["fp16", "fp32"] | None = Field(
        default=None, description="The GPU's: fp16, the default, or fp32."
    )
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description="The CPU's. By default, one a core.")
    out: Location = Field(description="The results file to write.")

    @model_validator(mode="after")
    def _check_accelerator(self) -> Self:
        if self.threads if self.accelerator == "gpu" else self.precision == "fp16":
            raise InputError("--threads is for the CPU, and --precision for the GPU; leave the other's out.")
        return self
