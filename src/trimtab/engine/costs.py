"""Estimates a model's memory and speed from its header alone, and says what would make it fit."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from trimtab.engine.core import ffi, lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import BATCH, describe, kernel_sets, weight_bytes
from trimtab.engine.packing import packed_bytes, zeroed
from trimtab.engine.tuned import read_tuning
from trimtab.errors import InputError
from trimtab.gguf.presets import Preset, preset_types
from trimtab.machine import free_memory
from trimtab.terminal import note

# These three were fitted to real runs; `benchmarks/engine.py --work fit` checks them.
PYTHON_BYTES = 55_000_000
BYTES_PER_TOKEN = 900  # of the vocabulary
BANDWIDTH_SHARE = 0.72

PROBE_BYTES = 768_000_000  # more than any cache holds
PROBES = 7

# The presets that are advised to a user with no text, the finest first.
ADVISED: tuple[Preset, ...] = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "iq4_xs", "q3_k_m")
SMALLEST: Preset = "iq2_xxs"
LEAST_KEPT = 0.3  # of the smallest preset's bytes. Below this there is no model left to advise
MARGIN = 1.05  # for a mix of types that the engine packs less tightly than any preset


def memory_needed(model: GgufModel, context: int, shortlists: bool) -> int:
    """Estimate the process's peak in bytes, with the context full. It counts every expert."""
    sizes = describe(model.hparams)
    buffers = lib.cache_bytes(sizes, context) + lib.scratch_bytes(sizes, min(context, BATCH))
    states = 4 * context * model.hparams.hidden
    python = PYTHON_BYTES + BYTES_PER_TOKEN * model.hparams.vocabulary
    return weight_bytes(model, shortlists) + buffers + states + python


def bytes_per_token(model: GgufModel, position: int) -> int:
    """Return the bytes that decoding one token reads: the active experts, the other weights, and the KV cache."""
    hparams = model.hparams
    seen = sum(min(position, hparams.window) if local else position for local in hparams.local)
    kv_cache = lib.cache_bytes(describe(hparams), 1) * seen // hparams.depth
    return sum(map(packed_bytes, model.matrices(hparams.active))) + kv_cache


def expected_speed(model: GgufModel, position: int, bandwidth: float) -> float:
    """Estimate the tokens per second of decoding, given the memory's bytes per second."""
    return BANDWIDTH_SHARE * bandwidth / bytes_per_token(model, position)


def measure_bandwidth(threads: int) -> float:
    """Return the memory's bytes per second, in the best of several plain reads."""
    words = np.frombuffer(zeroed(min(PROBE_BYTES, free_memory() // 2) // 8 * 8, huge=True), np.uint64)
    words.fill(1)
    kernels, seconds = lib.find_kernels(kernel_sets()[0].encode()), []
    shares = [ffi.from_buffer("uint64_t[]", share) for share in np.array_split(words, threads)]
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(PROBES):
            started = time.perf_counter()
            list(pool.map(lambda share: lib.read_memory(kernels, share, len(share)), shares))
            seconds.append(time.perf_counter() - started)
    return words.nbytes / min(seconds)


def has_shortlist(model: GgufModel) -> bool:
    try:
        tuning = read_tuning(model)
    except InputError:
        note("The file's tuning cannot be read, so this is the estimate for running it with --exact.")
        return False
    return bool(tuning and tuning.setting.shortlist)


def requantized(model: GgufModel, preset: Preset) -> GgufModel:
    """Return the header that the model would have under another quantization."""
    tensors = model.file.tensors
    types = preset_types(preset, {name: one.shape for name, one in tensors.items()})
    return GgufModel(
        replace(model.file, tensors={name: replace(one, type=types[name]) for name, one in tensors.items()})
    )


def advise(source: str, models: dict[str, GgufModel], needed: dict[str, int], memory: int) -> list[str]:
    """Return the commands that would fit `source` into `memory` bytes. Both dictionaries are by quantization."""
    files = {name: sum(tensor.size for tensor in one.file.tensors.values()) for name, one in models.items()}
    rest = needed[SMALLEST] - weight_bytes(models[SMALLEST])
    packing = max(weight_bytes(models[preset]) / files[preset] for preset in (*ADVISED[1:], SMALLEST))
    if (size := (memory - rest) / packing / MARGIN) < LEAST_KEPT * files[SMALLEST]:
        return [
            f"No cut would make it fit. {rest / 1e9:.2f} GB is not weights; lower --context, or use a smaller model."
        ]
    megabytes = math.floor(size / 1e6) if size > 1e8 else math.floor(size / 1e4) / 100
    advice = [
        "Shrink it to this machine, on your own text:",
        f"  trimtab shrink {source} --data YOUR_TEXT --size {megabytes}MB --out small.gguf",
    ]
    if quant := next((quant for quant in ADVISED if needed[quant] <= memory), None):
        advice += ["Or, with no text and more loss:", f"  trimtab export {source} --to gguf --quant {quant}"]
    return advice
