"""`trimtab fit`. It reads configs and headers, and never a weight."""

import math
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from trimtab.commands.fit import Estimate, FitOptions, FitResult, Machine
from trimtab.engine.costs import expected_speed, measure_bandwidth, memory_needed
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import choose_context, kernel_sets, weight_bytes
from trimtab.engine.packing import packed_bytes
from trimtab.engine.tuned import read_tuning
from trimtab.errors import InputError
from trimtab.gguf.header import Gguf, is_gguf, read_gguf
from trimtab.gguf.types import DEFAULT_QUANT, HEAD, Quant, type_under
from trimtab.machine import cores, free_memory
from trimtab.paths import expanded
from trimtab.terminal import note
from trimtab.values import bytes_of

STORED = "stored"
SMALLEST: Quant = "q4_0"
LEAST_KEPT = 0.1  # of the MLPs. Below this there is no model left to advise
MARGIN = 1.05  # of the cut, since some of what goes is not worth its share of bytes


def run(options: FitOptions) -> FitResult:
    plans, asked = _plans(options.model), options.quant or (STORED if is_gguf(options.model) else DEFAULT_QUANT)
    context, threads = choose_context(plans[asked].hparams, options.context), options.threads or cores()
    memory = bytes_of(options.memory) if options.memory else free_memory(without_us=True)
    shortlists, bandwidth = STORED in plans and _shortlists(plans[STORED]), measure_bandwidth(threads)
    estimates = {
        name: Estimate(
            bytes_needed=(needed := memory_needed(plan, context, shortlists and name == STORED)),
            fits=needed <= memory,
            decode_tokens_per_second=expected_speed(plan, 0, bandwidth),
            full_context_tokens_per_second=expected_speed(plan, context, bandwidth),
        )
        for name, plan in plans.items()
    }
    return FitResult(
        **dict(estimates[asked]),
        quant=asked,
        context=context,
        machine=Machine(
            threads=threads, memory_bytes=memory, kernels=kernel_sets(), bandwidth_bytes_per_second=bandwidth
        ),
        quants=estimates,
        advice=[] if estimates[asked].fits else _advice(options.model, estimates, plans[SMALLEST], memory),
    )


def _shortlists(plan: GgufModel) -> bool:
    try:
        tuning = read_tuning(plan)
    except InputError:
        note("The file's tuning cannot be read, so this is the estimate for running it with --exact.")
        return False
    return bool(tuning and tuning.setting.shortlist)


def _plans(model: str) -> dict[str, GgufModel]:
    """From the finest quantization down."""
    header: Callable[[Quant], Gguf]
    if is_gguf(model):
        file = read_gguf(expanded(model))
        plans, header = {STORED: GgufModel(file)}, lambda quant: _requantized(file, quant)
    else:
        from trimtab.checkpoint.reader import Checkpoint
        from trimtab.models.source import find_model
        from trimtab.quantize.export import Export

        export = Export(Checkpoint(find_model(model)))
        blanks = {"tokenizer.ggml.tokens": [""] * export.checkpoint.config.vocab_size}  # only their count matters
        plans, header = {}, lambda quant: export.header(quant, blanks)
    return plans | {quant: GgufModel(header(quant)) for quant in get_args(Quant)}


def _requantized(file: Gguf, quant: Quant) -> Gguf:
    tied = HEAD not in file.tensors
    tensors = {name: replace(one, type=type_under(quant, name, one.shape, tied)) for name, one in file.tensors.items()}
    return replace(file, tensors=tensors)


def _advice(model: str, estimates: dict[str, Estimate], smallest: GgufModel, memory: int) -> list[str]:
    source = "ITS_CHECKPOINT" if is_gguf(model) else shlex.quote(model)
    if quant := next((quant for quant in get_args(Quant) if estimates[quant].fits), None):
        return ["Quantize it, which loses less than cutting:", f"  trimtab export {source} --to gguf --quant {quant}"]
    mlps = [fused for layer in smallest.layers for expert in layer.experts for fused in expert]
    cut = MARGIN * (estimates[SMALLEST].bytes_needed - memory) / sum(map(packed_bytes, mlps))
    if cut > 1 - LEAST_KEPT:
        rest = estimates[SMALLEST].bytes_needed - weight_bytes(smallest)
        return [
            f"No cut would make it fit. {rest / 1e9:.2f} GB is not weights; lower --context, or use a smaller model."
        ]
    removed = cut * sum(math.prod(part.weight.shape) for fused in mlps for part in fused)
    share = math.floor(100 * (1 - removed / sum(math.prod(one.shape) for one in smallest.file.tensors.values())))
    layers = " --layers 100%" * bool(smallest.hparams.window)  # a GGUF needs Gemma's layers in their period
    return [
        f"Quantizing comes first, but even {SMALLEST} does not fit. Shrink it on your own text, and then quantize:",
        f"  trimtab shrink {source} --data YOUR_TEXT --keep {share}%{layers} --out small",
        f"  trimtab export small --to gguf --quant {SMALLEST} --data YOUR_TEXT",
    ]
