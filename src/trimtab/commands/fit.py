"""`trimtab fit`: whether a model fits this machine. It reads configs and headers, and never a weight."""

import shlex
from typing import TYPE_CHECKING, Annotated, get_args

from pydantic import BaseModel, Field

from trimtab.commands.engine_options import KV_CACHE, EngineOptions
from trimtab.engine.lossy_config import KVType
from trimtab.formats.gguf.presets import Preset, PresetName
from trimtab.formats.gguf.types import DEFAULT_QUANT
from trimtab.system.machine import cores, free_memory
from trimtab.values import Size, bytes_of

if TYPE_CHECKING:
    from trimtab.engine.gguf_model import GgufModel

STORED = "stored"


class FitOptions(EngineOptions):
    quant: Annotated[Preset, PresetName] | None = Field(  # type: ignore[assignment]
        default=None, description="The llama.cpp preset to judge. By default q8_0, or a GGUF as it is stored."
    )
    memory: Size | None = Field(
        default=None, description="The memory to judge against, like 8GB. By default what is free here."
    )
    kv_cache: KVType = Field(default="f16", description=KV_CACHE)


class Machine(BaseModel):
    threads: int
    memory_bytes: int
    kernels: list[str]
    bandwidth_bytes_per_second: float


class FitEstimate(BaseModel):
    file_bytes: int = 0  # of the tensors. The tokenizer adds a few MB
    bytes_needed: int  # with the context full
    fits: bool
    decode_tokens_per_second: float  # at the start of the context
    full_context_tokens_per_second: float


class FitResult(FitEstimate):
    """The estimate for `quant`, which is "stored" for a GGUF as it is."""

    quant: str
    context: int
    machine: Machine
    quants: dict[str, FitEstimate]
    advice: list[str]


def fit(options: FitOptions) -> FitResult:
    """Estimate the memory and the speed of each quantization on this machine, without reading any weights."""
    from trimtab.engine import costs
    from trimtab.engine.lossy_config import LossyConfig
    from trimtab.engine.memory import compacted, laid_out, memory_needed, tensor_bytes
    from trimtab.engine.model import choose_context, kernel_sets
    from trimtab.engine.speeds import measure_bandwidth, measure_kernels

    models = _headers(options.model)
    asked = options.quant or (STORED if STORED in models else DEFAULT_QUANT)
    context = choose_context(models[asked].hparams, options.context)
    threads = options.threads or cores()
    memory = bytes_of(options.memory) if options.memory else free_memory(without_us=True)
    kv_cache = options.kv_cache
    needed = {}
    as_run = {}
    for name, model in models.items():
        setting = costs.stored_setting(model) if name == STORED else LossyConfig()
        least = model if setting.is_sparse else compacted(model, kernel_sets()[0])
        needed[name] = memory_needed(least, context, setting.shortlist > 0, kv_cache)
        as_run[name] = laid_out(least, kernel_sets()[0], context, kv_cache, memory)
    bandwidth = measure_bandwidth(threads)
    kernels = {part.kernel for model in as_run.values() for fused in model.matrices() for part in fused}
    speeds = measure_kernels(kernels, threads)
    estimates = {
        name: FitEstimate(
            file_bytes=tensor_bytes(model),
            bytes_needed=needed[name],
            fits=needed[name] <= memory,
            decode_tokens_per_second=costs.expected_speed(model, 0, kv_cache, bandwidth, speeds),
            full_context_tokens_per_second=costs.expected_speed(model, context, kv_cache, bandwidth, speeds),
        )
        for name, model in as_run.items()
    }
    source = "ITS_CHECKPOINT" if STORED in models else shlex.quote(options.model)
    advice = []
    if not estimates[asked].fits:
        size = costs.largest_file(models[asked], context, kv_cache, memory)
        fitting = [name for name, estimate in estimates.items() if estimate.fits]
        advice = costs.advise(source, size, estimates[costs.SMALLEST].file_bytes, fitting)
    machine = Machine(threads=threads, memory_bytes=memory, kernels=kernel_sets(), bandwidth_bytes_per_second=bandwidth)
    return FitResult(
        **dict(estimates[asked]), quant=asked, context=context, machine=machine, quants=estimates, advice=advice
    )


def _headers(name: str) -> dict[str, "GgufModel"]:
    """Return the model's header under each quantization, from the finest down."""
    from trimtab.engine.costs import requantized
    from trimtab.engine.gguf_model import GgufModel
    from trimtab.models.gguf_source import is_gguf, peek_gguf

    if is_gguf(name):
        stored = GgufModel(peek_gguf(name))
        return {STORED: stored} | {quant: requantized(stored, quant) for quant in get_args(Preset)}
    from trimtab.formats.gguf.convert.conversion import Conversion
    from trimtab.formats.safetensors.reader import Checkpoint
    from trimtab.models.source import find_model

    export = Conversion(Checkpoint(find_model(name)))
    blanks = {"tokenizer.ggml.tokens": [""] * export.checkpoint.config.vocab_size}  # only their count matters
    return {quant: GgufModel(export.preset_header(quant, blanks)) for quant in get_args(Preset)}
