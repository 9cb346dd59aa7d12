"""`trimtab fit`."""

from pydantic import BaseModel, Field

from trimtab.commands.engine_options import EngineOptions
from trimtab.gguf.types import Quant
from trimtab.values import Size


class FitOptions(EngineOptions):
    quant: Quant | None = Field(default=None, description="The one to judge. By default q8_0, or a GGUF as it is.")
    memory: Size | None = Field(default=None, description="Judge against this much memory, and not what is free here.")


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


def fit(options: FitOptions) -> FitResult:
    """Estimate the memory and the speed of each quantization on this machine, without reading any weights."""
    from trimtab.commands._fit import run

    return run(options)
