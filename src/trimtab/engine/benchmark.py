"""Times prefill and greedy decoding, on the path that every answer takes."""

import itertools
import statistics
from typing import Any

from trimtab.data.sample import python_sample
from trimtab.engine.costs import bytes_per_token
from trimtab.engine.decoding import Decoder
from trimtab.engine.lossy import Tally
from trimtab.engine.request import GenerationRequest
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.sequence import Sequence
from trimtab.errors import InputError
from trimtab.system.machine import peak_memory
from trimtab.system.progress import progress
from trimtab.text.chat import BaseTokenizer

PROMPT_TOKENS = 512
DECODED_TOKENS = 128


def choose_lengths(context: int, prompt_tokens: int | None, max_tokens: int | None) -> tuple[int, int]:
    """Return how many tokens to prefill, and how many to decode."""
    read = prompt_tokens or min(PROMPT_TOKENS, max(1, context // 2))
    decoded = max_tokens or min(DECODED_TOKENS, max(1, context // 4))
    if read + decoded > context:
        raise InputError(
            f"The context holds {context:,} tokens, and not {read + decoded:,}; lower --prompt-tokens or --max-tokens."
        )
    return read, decoded


def time_decoder(decoder: Decoder, tokenizer: BaseTokenizer, read: int, decoded: int, repeats: int) -> dict[str, Any]:
    """Return the figures of `BenchResult` that need the model. Speeds are medians, after a run to warm up."""
    ids = itertools.chain.from_iterable(tokenizer.encode(text[: 8 * read]) for _, text in python_sample())
    prompt = list(itertools.islice(itertools.cycle(ids), read))  # real text routes as real work does
    request = GenerationRequest(prompt_ids=prompt, max_tokens=1 + decoded, ignore_eos=True)  # prefill gives one
    engine = decoder.engine
    scheduler = Scheduler(decoder, tokenizer)
    runs = list[Sequence]()
    for _ in progress(range(1 + repeats), "Timing"):
        scheduler.reset_prefix_cache()
        runs += scheduler.generate([request])
    peak = peak_memory()
    layers = []
    if decoder.lossy:  # counting takes time, so it has a pass of its own
        engine.feed(engine.cache.rewind_for(prompt))
        tally = Tally(engine.hparams.depth)
        engine.feed(runs[-1].output.token_ids[:-1], decoder.lossy, tally)
        layers = tally.work()
    speed = statistics.median(decoded / run.decode_seconds for run in runs[1:])
    return {
        "prefill_tokens_per_second": statistics.median(read / run.prefill_seconds for run in runs[1:]),
        "decode_tokens_per_second": speed,
        "decode_bytes_per_second": speed * bytes_per_token(engine.model, read + decoded // 2, engine.kv_cache),
        "peak_bytes": peak,
        "drafted_tokens": runs[-1].drafted_tokens,
        "accepted_tokens": runs[-1].accepted_tokens,
        "setting": decoder.lossy_config,
        "layers": layers,
    }
