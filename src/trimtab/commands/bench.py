"""`trimtab bench`."""

import itertools
import statistics
import time

from trimtab.commands.options import BenchOptions
from trimtab.commands.results import BenchResult
from trimtab.commands.runtime import open_plan
from trimtab.corpus.sample import python_sample
from trimtab.engine.answer import decode
from trimtab.engine.blueprint import Blueprint
from trimtab.engine.costs import bytes_per_token, measure_bandwidth
from trimtab.engine.model import Engine, choose_context, kernel_sets
from trimtab.engine.sampling import Sampler
from trimtab.errors import InputError
from trimtab.machine import cores, peak_memory
from trimtab.terminal import progress
from trimtab.text.gguf_tokenizer import GgufTokenizer

PROMPT_TOKENS, DECODED_TOKENS = 512, 128


def run(options: BenchOptions) -> BenchResult:
    plan, threads = open_plan(options), options.threads or cores()
    context = choose_context(plan.settings, options.context)
    read = options.prompt_tokens or min(PROMPT_TOKENS, max(1, context // 2))
    decoded = options.max_tokens or min(DECODED_TOKENS, max(1, context // 4))
    if read + decoded > context:
        raise InputError(
            f"The context holds {context:,} tokens, and not {read + decoded:,}; lower --prompt-tokens or --max-tokens."
        )
    prefill, speed, peak = _measure(plan, threads, context, read, decoded, options.repeats)
    moved, bandwidth = speed * bytes_per_token(plan, read + decoded // 2), measure_bandwidth(threads)
    return BenchResult(
        prompt_tokens=read,
        decoded_tokens=decoded,
        threads=threads,
        kernels=kernel_sets()[0],
        prefill_tokens_per_second=prefill,
        decode_tokens_per_second=speed,
        decode_bytes_per_second=moved,
        bandwidth_bytes_per_second=bandwidth,
        bandwidth_share=moved / bandwidth,
        peak_bytes=peak,
    )


def _measure(
    plan: Blueprint, threads: int, context: int, read: int, decoded: int, repeats: int
) -> tuple[float, float, int]:
    """Median tokens per second of prefill and of decoding, and the peak memory. Real text routes as real work does."""
    tokenizer, engine = GgufTokenizer(plan.file), Engine(plan, threads, context)
    ids = itertools.chain.from_iterable(tokenizer.encode(text[: 8 * read]) for _, text in python_sample())
    prompt, prefills, speeds = list(itertools.islice(itertools.cycle(ids), read)), [], []
    for _ in progress(range(1 + repeats), "Timing"):
        engine.rewind(0)
        started = time.perf_counter()
        times = [time.perf_counter() for _ in itertools.islice(decode(engine, prompt, Sampler()), 1 + decoded)]
        prefills.append(read / (times[0] - started))
        speeds.append(decoded / (times[-1] - times[0]))
    return statistics.median(prefills[1:]), statistics.median(speeds[1:]), peak_memory()
