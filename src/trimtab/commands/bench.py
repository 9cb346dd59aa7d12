"""`trimtab bench`."""

from pydantic import BaseModel, Field

from trimtab.commands.engine_options import DecodingOptions
from trimtab.engine.lossy_config import LayerWork, LossyConfig
from trimtab.values import Name


class BenchOptions(DecodingOptions):
    draft: Name = Field(default="off", description="lookup, off, or a smaller model.")
    prompt_tokens: int | None = Field(default=None, ge=1, description="Tokens to prefill. By default 512.")
    max_tokens: int | None = Field(default=None, ge=1, description="Tokens to decode after them. By default 128.")
    repeats: int = Field(default=5, ge=1, description="Timed runs, after one to warm up.")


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
    setting: LossyConfig | None
    layers: list[LayerWork]  # empty if the model ran exactly


def bench(options: BenchOptions) -> BenchResult:
    """Measure prefill, decoding and peak memory."""
    from trimtab.commands._bench import run

    return run(options)
