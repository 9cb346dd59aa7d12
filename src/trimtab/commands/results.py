"""What the public functions return, and what `--json` prints."""

from typing import Literal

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


class ExportResult(BaseModel):
    out: str
    quant: str
    bytes: int
    calibration_tokens: int


class RunResult(BaseModel):
    text: str
    token_ids: list[int]  # the generated ones, with the end token if one came
    ending: Literal["end", "stop", "max_tokens", "context", "interrupted"]
    seed: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were not run again
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None  # None if there was only one token, which prefill gives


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
