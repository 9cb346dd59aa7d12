"""Estimates a model's memory and speed from its header alone, and says what would make it fit."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

from trimtab.engine.core import ffi, lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import KVType, LossyConfig
from trimtab.engine.memory import memory_needed, tensor_bytes, weight_bytes
from trimtab.engine.packing import packed_bytes
from trimtab.engine.parts import Kernel
from trimtab.engine.structs import CoreModel
from trimtab.engine.tuned import read_tuning
from trimtab.errors import InputError
from trimtab.formats.gguf.presets import Preset, preset_types
from trimtab.system.terminal import note

# These were fitted to real runs; `benchmarks/engine.py --work fit` checks them.
KERNEL_SHARE = 0.93  # of a token's time, which the products and attention take
EXPERT_SECONDS = 1e-5  # that are lost in starting to read a chosen expert

# The presets that are advised to a user with no text, the finest first.
ADVISED: tuple[Preset, ...] = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "iq4_xs", "q3_k_m")
SMALLEST: Preset = "iq2_xxs"
LEAST_KEPT = 0.6  # of the smallest preset's bytes. SmolLM2-135M is damaged at 0.75, and writes nonsense at 0.45
MARGIN = 1.05  # for a mix of types that the engine packs less tightly than any preset


def bytes_per_token(model: GgufModel, position: int, kv_cache: KVType) -> int:
    """Return the bytes that decoding one token reads: the active experts, the other weights, and the cache."""
    return sum(map(packed_bytes, model.matrices(active_only=True))) + _cache_read(model, position, kv_cache)


def expected_speed(
    model: GgufModel, position: int, kv_cache: KVType, bandwidth: float, speeds: Mapping[Kernel, float]
) -> float:
    """Estimate the tokens per second of decoding, from the memory's bytes per second and each type's weights."""
    parts = (part for fused in model.matrices(active_only=True) for part in fused)
    products = sum(math.prod(part.weight.shape) / speeds[part.kernel] for part in parts)
    starts = EXPERT_SECONDS * sum(layer.mlp.active for layer in model.layers if layer.mlp.router)
    return KERNEL_SHARE / (products + starts + _cache_read(model, position, kv_cache) / bandwidth)


def _cache_read(model: GgufModel, position: int, kv_cache: KVType) -> int:
    """Return the bytes of keys and values that a token reads, and of recurrent states that it reads and writes."""
    sizes = CoreModel(model, kv_cache)
    moved = 0
    for layer in sizes.struct.layers[0 : model.hparams.depth]:
        seen = min(position, layer.attention.window or position)
        moved += seen * lib.position_bytes(sizes.struct, ffi.addressof(layer))
        moved += 2 * ffi.sizeof("float") * layer.recurrence.heads * layer.recurrence.head_size**2
    return moved


def stored_setting(model: GgufModel) -> LossyConfig:
    try:
        tuning = read_tuning(model)
    except InputError:
        note("The file's tuning cannot be read, so this is the estimate for running it with --exact.")
        return LossyConfig()
    return tuning.setting if tuning else LossyConfig()


def requantized(model: GgufModel, preset: Preset) -> GgufModel:
    """Return the header that the model would have under another quantization."""
    tensors = model.file.tensors
    types = preset_types(preset, {name: tensor.shape for name, tensor in tensors.items()})
    return GgufModel(
        replace(model.file, tensors={name: replace(tensor, type=types[name]) for name, tensor in tensors.items()})
    )


def largest_file(model: GgufModel, context: int, kv_cache: KVType, memory: int) -> int:
    """Estimate the most bytes that the model's file may take, in any mix of types. It is negative if none fits."""
    variants = [requantized(model, preset) for preset in (*ADVISED[1:], SMALLEST)]
    packing = max(weight_bytes(variant) / tensor_bytes(variant) for variant in variants)
    rest = memory_needed(variants[-1], context, False, kv_cache) - weight_bytes(variants[-1])
    return math.floor((memory - rest) / packing / MARGIN)


def advise(source: str, size: int, smallest: int, fitting: Container[str]) -> list[str]:
    """Say how `source` gets within `size`. `smallest` is its size in `SMALLEST`, and `fitting` has presets."""
    megabytes = math.floor(size / 1e6) if size > 1e8 else math.floor(size / 1e4) / 100
    if size <= 0:
        return [
            "Nothing would make it fit, since the context alone takes more; lower --context, or use a smaller model."
        ]
    if size < LEAST_KEPT * smallest:
        return [
            f"There is room for only {megabytes} MB of weights, and the smallest types take {smallest / 1e6:,.0f} MB. "
            "Pruning that much would ruin the model; lower --context, or use a smaller model."
        ]
    advice = [
        "Shrink it to this machine, on your own text:",
        f"  trimtab shrink {source} --data YOUR_TEXT --size {megabytes}MB --out small.gguf",
    ]
    if size < smallest:
        advice.append("That needs pruning, which only narrow work may survive; a smaller model may lose less.")
    quant = next((quant for quant in ADVISED if quant in fitting), None)
    if quant:
        advice += ["Or, with no text and more loss:", f"  trimtab export {source} --to gguf --quant {quant}"]
    return advice
