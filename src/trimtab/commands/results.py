"""What the public functions return, and what `--json` prints."""

import re
from typing import Literal

from pydantic import BaseModel, Field

from trimtab.engine.setting import LayerWork, Setting, Trial
from trimtab.parity.decisions import DecisionGateResult
from trimtab.parity.verdict import GateResult
from trimtab.proofs.verdict import Verdict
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


class RunResult(BaseModel):
    text: str
    token_ids: list[int]  # the generated ones, with the end token if one came
    ending: Literal["end", "stop", "max_tokens", "context", "interrupted"]
    seed: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were not run again
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None  # None if there was only one token, which prefill gives
    drafted_tokens: int
    accepted_tokens: int
    setting: Setting | None  # None if the model ran exactly


class ChatResult(BaseModel):
    answers: list[RunResult]


class BenchResult(BaseModel):
    prompt_tokens: int
    decoded_tokens: int
    threads: int
    kernels: str
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    decode_bytes_per_second: float
    bandwidth_bytes_per_second: float
    bandwidth_share: float
    peak_bytes: int
    drafted_tokens: int
    accepted_tokens: int
    setting: Setting | None
    layers: list[LayerWork]  # empty if the model ran exactly


class TuneResult(BaseModel):
    """The figures are the held-out text's. If nothing gained, they are the exact model's, and `tokens` is 0."""

    out: str = ""
    report: str = ""
    max_kl: float
    setting: Setting = Field(default_factory=Setting)
    speedup: float = 1
    kl: float = 0
    kl_interval: tuple[float, float] | None = None
    top1: float = 1
    tokens: int = 0
    layers: list[LayerWork] = []
    trials: list[Trial]

    def describe(self) -> str:
        if not self.tokens:
            return f"Nothing that was tried is faster within a KL of {self.max_kl:g}, so nothing is enabled."
        interval = " (95% interval {:.3f} to {:.3f})".format(*self.kl_interval) if self.kl_interval else ""
        return (
            f"Enabled: {self.setting.describe()}. On {self.tokens:,} held-out tokens it decodes "
            f"{self.speedup:.2f} times as fast, with a KL of {self.kl:.4f}{interval} and the same first choice on "
            f"{self.top1:.1%}."
        )


class ServeResult(BaseModel):
    url: str


class VerifyResult(BaseModel):
    passed: bool
    verdicts: list[Verdict]  # one for each answer
    unchecked: list[str]  # what was taken on trust, in sentences


class Machine(BaseModel):
    threads: int
    memory_bytes: int
    kernels: list[str]
    bandwidth_bytes_per_second: float


class Estimate(BaseModel):
    bytes_needed: int  # with the context full
    fits: bool
    decode_tokens_per_second: float  # at the start of the context
    full_context_tokens_per_second: float


class FitResult(Estimate):
    """The estimate for `quant`, which is "stored" for a GGUF as it is."""

    quant: str
    context: int
    machine: Machine
    quants: dict[str, Estimate]
    advice: list[str]
