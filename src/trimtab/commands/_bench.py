"""`trimtab bench`."""

import itertools
import statistics
import time
from typing import NamedTuple

from trimtab.commands.bench import BenchOptions, BenchResult
from trimtab.commands.runtime import load, open_plan
from trimtab.data.sample import python_sample
from trimtab.engine.costs import bytes_per_token, measure_bandwidth
from trimtab.engine.decoding import Decoder, Drafts
from trimtab.engine.lossy_config import LayerWork
from trimtab.engine.model import choose_context, kernel_sets
from trimtab.engine.sampling import Sampler
from trimtab.engine.shortcuts import Tally
from trimtab.errors import InputError
from trimtab.machine import cores, peak_memory
from trimtab.terminal import progress

PROMPT_TOKENS, DECODED_TOKENS = 512, 128


class _Run(NamedTuple):
    prefill: float  # tokens per second
    decode: float
    prompt: list[int]
    generated: list[int]
    drafts: Drafts


def run(options: BenchOptions) -> BenchResult:
    plan, threads = open_plan(options), options.threads or cores()
    context = choose_context(plan.hparams, options.context)
    read = options.prompt_tokens or min(PROMPT_TOKENS, max(1, context // 2))
    decoded = options.max_tokens or min(DECODED_TOKENS, max(1, context // 4))
    if read + decoded > context:
        raise InputError(
            f"The context holds {context:,} tokens, and not {read + decoded:,}; lower --prompt-tokens or --max-tokens."
        )
    decoder, tokenizer = load(options, plan)
    ids = itertools.chain.from_iterable(tokenizer.encode(text[: 8 * read]) for _, text in python_sample())
    prompt = list(itertools.islice(itertools.cycle(ids), read))  # real text routes as real work does
    runs = [_timed(decoder, prompt, decoded) for _ in progress(range(1 + options.repeats), "Timing")][1:]
    speed, setting, layers = statistics.median(run.decode for run in runs), decoder.setting, _work(decoder, runs[-1])
    peak, moved = peak_memory(), speed * bytes_per_token(plan, read + decoded // 2)
    del decoder  # so that measuring the bandwidth has its memory
    bandwidth = measure_bandwidth(threads)
    return BenchResult(
        prompt_tokens=read,
        decoded_tokens=decoded,
        threads=threads,
        kernels=kernel_sets()[0],
        prefill_tokens_per_second=statistics.median(run.prefill for run in runs),
        decode_tokens_per_second=speed,
        decode_bytes_per_second=moved,
        bandwidth_bytes_per_second=bandwidth,
        bandwidth_share=moved / bandwidth,
        peak_bytes=peak,
        drafted_tokens=runs[-1].drafts.drafted,
        accepted_tokens=runs[-1].drafts.accepted,
        setting=setting,
        layers=layers,
    )


def _timed(decoder: Decoder, prompt: list[int], decoded: int) -> _Run:
    decoder.engine.cache.rewind(0)
    tokens, started = decoder.decode(prompt, Sampler(), drafts := Drafts()), time.perf_counter()
    first, prefilled = next(tokens), time.perf_counter()
    rest = list(itertools.islice(tokens, decoded))
    seconds = time.perf_counter() - prefilled
    return _Run(len(prompt) / (prefilled - started), decoded / seconds, prompt, [first, *rest[:-1]], drafts)


def _work(decoder: Decoder, run: _Run) -> list[LayerWork]:
    """Counting takes time, so it has a pass of its own."""
    if not decoder.shortcuts:
        return []
    decoder.engine.cache.rewind(len(run.prompt))
    decoder.engine.feed(run.generated, decoder.shortcuts, tally := Tally(decoder.engine.hparams.depth))
    return tally.work()
