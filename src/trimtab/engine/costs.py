"""What a model takes of memory and of its bandwidth, from the header alone; and the bandwidth that there is."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from trimtab.engine.core import ffi, lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import BATCH, describe, kernel_sets, weight_bytes
from trimtab.engine.packing import packed_bytes, zeroed
from trimtab.machine import free_memory

# These three were fitted to real runs; `benchmarks/engine.py --work fit` checks them.
PYTHON_BYTES = 55_000_000
BYTES_PER_TOKEN = 900  # of the vocabulary
BANDWIDTH_SHARE = 0.72

PROBE_BYTES = 768_000_000  # more than any cache holds
PROBES = 7


def memory_needed(plan: GgufModel, context: int, shortlists: bool) -> int:
    """An estimate of the process's peak, with the context full. It counts every expert."""
    model = describe(plan.hparams)
    buffers = lib.cache_bytes(model, context) + lib.scratch_bytes(model, min(context, BATCH))
    states = 4 * context * plan.hparams.hidden
    python = PYTHON_BYTES + BYTES_PER_TOKEN * plan.hparams.vocabulary
    return weight_bytes(plan, shortlists) + buffers + states + python


def bytes_per_token(plan: GgufModel, position: int) -> int:
    """What decoding one token reads: the active experts, the other weights, and the cache so far."""
    hparams = plan.hparams
    seen = sum(min(position, hparams.window) if local else position for local in hparams.local)
    return (
        sum(map(packed_bytes, plan.matrices(hparams.active)))
        + lib.cache_bytes(describe(hparams), 1) * seen // hparams.depth
    )


def expected_speed(plan: GgufModel, position: int, bandwidth: float) -> float:
    """An estimate of tokens per second."""
    return BANDWIDTH_SHARE * bandwidth / bytes_per_token(plan, position)


def measure_bandwidth(threads: int) -> float:
    """Bytes per second, in the best of several plain reads."""
    words = np.frombuffer(zeroed(min(PROBE_BYTES, free_memory() // 2) // 8 * 8, huge=True), np.uint64)
    words.fill(1)
    kernels, shares = lib.find_kernels(kernel_sets()[0].encode()), np.array_split(words, threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(PROBES):
            started = time.perf_counter()
            list(
                pool.map(
                    lambda share: lib.read_memory(kernels, ffi.from_buffer("uint64_t[]", share), len(share)), shares
                )
            )
            seconds.append(time.perf_counter() - started)
    return words.nbytes / min(seconds)
