"""`trimtab bench`: how fast a model runs here, against what the memory's bandwidth allows."""

from pydantic import BaseModel, Field

from trimtab.commands.engine_options import DecodingOptions, load
from trimtab.engine.lossy_config import LayerWork, LossyConfig
from trimtab.system.machine import cores
from trimtab.values import Name


class BenchOptions(DecodingOptions):
    draft: Name = Field(default="off", description="Speculative decoding: lookup, off, or a smaller model's name.")
    prompt_tokens: int | None = Field(default=None, ge=1, description="Tokens to prefill. By default 512.")
    max_tokens: int | None = Field(
        default=None, ge=1, description="Tokens to decode after the prefill. By default 128."
    )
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
    from trimtab.engine.benchmark import choose_lengths, time_decoder
    from trimtab.engine.loading import open_gguf
    from trimtab.engine.model import choose_context, kernel_sets
    from trimtab.engine.speeds import measure_bandwidth

    model = open_gguf(options.model, options.quant)
    threads = options.threads or cores()
    context = choose_context(model.hparams, options.context)
    read, decoded = choose_lengths(context, options.prompt_tokens, options.max_tokens)
    figures = time_decoder(*load(options, model), read, decoded, options.repeats)
    bandwidth = measure_bandwidth(threads)  # now that the weights' memory is free again
    return BenchResult(
        **figures,
        prompt_tokens=read,
        decoded_tokens=decoded,
        threads=threads,
        kernels=kernel_sets()[0],
        bandwidth_bytes_per_second=bandwidth,
        bandwidth_share=figures["decode_bytes_per_second"] / bandwidth,
    )
