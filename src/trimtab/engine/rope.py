"""Rotary position embeddings: each pair's frequency, from a GGUF's keys."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.keys import Keys

DEFAULT_BASE = 10_000.0
FACTORS = "rope_freqs.weight"
# LongRoPE's tensors (Ding et al., 2024).
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
YARN_TURNS = {"fast": 32.0, "slow": 1.0}  # over the original context. Faster pairs are left alone, and slower stretched


class Rope(NamedTuple):
    frequencies: NDArray[np.float64]  # [pairs], in radians for each position
    gain: float = 1


def original_context(keys: Keys) -> int:
    return keys.count("rope.scaling.original_context_length", keys.raw("context_length"))


def plain_rope(rotated: int, base: float) -> Rope:
    return Rope(base ** (-2 * np.arange(rotated // 2) / rotated))


def scaled_rope(keys: Keys, rotated: int, base: float) -> Rope:
    """Return RoPE as the file stretches it: evenly, or by YaRN (Peng et al., 2023)."""
    frequencies = plain_rope(rotated, base).frequencies
    kind = keys.raw("rope.scaling.type", "linear")
    gain = keys.scale("rope.scaling.attn_factor", 1.0)
    factor = keys.scale("rope.scaling.factor", keys.scale("rope.scale_linear", 1.0))
    if keys.raw("rope.scaling.finetuned") is False:  # Granite's switch for any rotation
        return Rope(0 * frequencies, gain)
    if kind == "linear" or (kind == "longrope" and LONG_FACTORS in keys.file.tensors):
        return Rope(frequencies / factor, gain)
    if kind == "yarn" and base > 1:
        turns = (keys.scale(f"rope.scaling.yarn_beta_{name}", default) for name, default in YARN_TURNS.items())
        fast, slow = (rotated * math.log(original_context(keys) / (2 * math.pi * each), base) / 2 for each in turns)
        first = max(0, math.floor(fast))
        last = min(rotated - 1, math.ceil(slow))
        stretched = np.clip((np.arange(rotated // 2) - first) / max(0.001, last - first), 0, 1)
        growth = 0.1 * math.log(max(factor, 1))
        cancelled = keys.scale("rope.scaling.yarn_log_multiplier", 0.0)
        gain *= (1 + growth) / (1 + cancelled * growth)
        return Rope(frequencies * (1 - stretched + stretched / factor), gain)
    keys.refuse_if("rope.scaling.type", kind != "none")
    return Rope(frequencies, gain)
