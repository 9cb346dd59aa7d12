"""The options of `trimtab decide` and `trimtab device`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trimtab.errors import InputError
from trimtab.options import MODEL, MOST_THREADS, THREADS, EncodingOptions, ModelOptions, RevisionOptions
from trimtab.values import Device, Location, Name, Names

REQUESTS = "A JSON or JSON Lines file of requests."
LABELLED = "A JSON or JSON Lines file of labelled requests."
BUNDLE = "A LiteRT bundle: a folder or a hub name."


class DecideTrainOptions(EncodingOptions, ModelOptions):
    model: Name = Field(description=MODEL)
    data: Names = Field(min_length=1, description=LABELLED)
    holdout: Names = Field(
        default=[], description="Requests to fit the temperature on. By default a tenth of --data is held out."
    )
    epochs: int = Field(default=2, ge=1, description="Passes over the data.")
    rank: int = Field(default=16, ge=1, le=1024, description="LoRA rank.")
    learning_rate: float = Field(default=5e-4, gt=0, description="Peak learning rate.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Seeds the first weights and the order of the data.")
    device: Device = Field(default="cpu", description="Where torch computes: auto, cpu, cuda or cuda:N.")
    out: Location = Field(description="The folder to write.")


class DeciderOptions(RevisionOptions):
    decider: Name = Field(description="A checkpoint with a head, a GGUF of one, or a LiteRT bundle.")
    device: Device = Field(default="cpu", description="Where a checkpoint runs: auto, cpu, cuda or cuda:N.")
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description=THREADS)


class DecideAskOptions(EncodingOptions, DeciderOptions):
    data: Names = Field(min_length=1, description=REQUESTS)
    out: Location | None = Field(default=None, description="A JSON Lines file for the responses.")


class DecideEvalOptions(EncodingOptions, DeciderOptions):
    data: Names = Field(min_length=1, description=LABELLED)
    out: Location | None = Field(default=None, description="A JSON Lines file for each question's probabilities.")


class DeviceRowsOptions(EncodingOptions, RevisionOptions):
    bundle: Name = Field(description=BUNDLE)
    data: Names = Field(min_length=1, description=REQUESTS)
    model: Name | None = Field(
        default=None,
        description="The checkpoint that gives the expected results. By default the one that was exported.",
    )
    results: Location | None = Field(
        default=None, description="The results of an fp16 run, whose broken rows join the precision subset."
    )
    device: Device = Field(default="cpu", description="Where the checkpoint runs: auto, cpu, cuda or cuda:N.")
    out: Location = Field(description="The folder to write.")


class DeviceRunOptions(RevisionOptions):
    bundle: Name = Field(description=BUNDLE)
    data: Names = Field(min_length=1, description="The folder that `device rows` wrote, or a file in it.")
    accelerator: Literal["cpu", "gpu"] = Field(default="cpu", description="The LiteRT back end to run on.")
    precision: Literal["fp16", "fp32"] | None = Field(
        default=None, description="The precision of the GPU delegate. By default fp16."
    )
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description=THREADS)
    out: Location = Field(description="The results file to write.")

    @model_validator(mode="after")
    def _check_accelerator(self) -> Self:
        if self.threads if self.accelerator == "gpu" else self.precision == "fp16":
            raise InputError("--threads is for the CPU, and --precision for the GPU; leave the other's out.")
        return self
