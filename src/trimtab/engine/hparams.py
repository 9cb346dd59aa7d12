"""Reads and checks a GGUF's hyperparameters. Defaults and quirks are llama.cpp's, so that both agree."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import InputError
from trimtab.gguf.header import Gguf
from trimtab.models.families import ARCHITECTURES

# The most of each count. They keep the core's sizes inside an int.
MOST = {"block_count": 1024, "expert_count": 4096, "expert_used_count": 256, "attention.key_length": 1024}
MOST |= {"context_length": 1 << 30, "attention.head_count": 1024, "attention.head_count_kv": 1024}
MOST_OF_ANY = 1 << 20
EXPERT_WIDTH = "expert_feed_forward_length"
YARN_TURNS = (32, 1)  # over the original context: faster pairs are left alone, and slower ones are stretched


@dataclass(frozen=True)
class Hparams:
    """The fields up to `gelu` are those of the core's `Model`."""

    depth: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    rotated: int
    neurons: int
    experts: int
    active: int
    vocabulary: int
    epsilon: float
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    logit_scale: float
    rope_gain: float
    window: int
    rotates_halves: bool
    norms_heads_apart: bool
    renormalizes: bool
    gelu: bool

    routed: bool
    norms: tuple[str, ...]
    local: list[bool]
    frequencies: NDArray[np.float64]  # [global and local, rotated / 2]
    logit_cap: float
    trained_context: int


class _Keys:
    """Reads the keys under the architecture's name."""

    def __init__(self, file: Gguf) -> None:
        self.file, self.name = file, file.get("general.architecture", str)

    def raw(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"{self.name}.{key}", default)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.raw(key, default)
        if isinstance(value, list) and len(set(value)) == 1:  # one for each layer
            value = value[0]
        if type(value) is not int or not least <= value <= MOST.get(key, MOST_OF_ANY):
            raise self.invalid(key)
        return value

    def scale(self, key: str, default: float | None = None) -> float:
        """Return a positive number. Zero stands for the default."""
        value = self.raw(key) or default
        if not isinstance(value, float) or not (value == default or 1e-30 < value < 1e30):
            raise self.invalid(key)
        return value

    def invalid(self, key: str) -> InputError:
        return self.file.damaged(f"{self.name}.{key} is {str(self.raw(key, 'missing'))[:40]}, which cannot be run")


def read_hparams(file: Gguf) -> Hparams:
    if file.get("split.count", int, 1) > 1:
        raise InputError(f"{file.path} is one part of a split GGUF; join the parts with `llama-gguf-split --merge`.")
    keys = _Keys(file)
    if not (architecture := ARCHITECTURES.get(keys.name)):
        raise InputError(
            f"{file.path} has the architecture {keys.name[:40]!r}, which is not supported; "
            f"use {', '.join(ARCHITECTURES)}."
        )
    depth, hidden, heads = map(keys.count, ("block_count", "embedding_length", "attention.head_count"))
    head_size, experts = keys.count("attention.key_length", hidden // heads), keys.count("expert_count", 0, least=0)
    rotated = keys.count("rope.dimension_count", head_size)
    frequencies, rope_gain = _rope(keys, rotated)
    hparams = Hparams(
        depth=depth,
        hidden=hidden,
        heads=heads,
        kv_heads=keys.count("attention.head_count_kv", heads),
        head_size=head_size,
        rotated=rotated,
        neurons=keys.count(EXPERT_WIDTH if experts and keys.raw(EXPERT_WIDTH) else "feed_forward_length"),
        experts=experts or 1,
        active=keys.count("expert_used_count") if experts else 1,
        vocabulary=len(file.array("tokenizer.ggml.tokens", str)),
        epsilon=keys.scale("attention.layer_norm_rms_epsilon"),
        embedding_scale=keys.scale("embedding_scale", 1.0),
        attention_scale=keys.scale("attention.scale", head_size**-0.5),
        residual_scale=keys.scale("residual_scale", 1.0),
        logit_scale=keys.scale("logit_scale", 1.0),
        rope_gain=rope_gain,
        window=0,
        rotates_halves=architecture.rotates_halves,
        norms_heads_apart=architecture.norms_heads_apart,
        renormalizes=architecture.renormalizes,
        gelu=architecture.gemma,
        routed=bool(experts),
        norms=architecture.norms,
        local=[False] * depth,
        frequencies=frequencies,
        logit_cap=keys.scale("final_logit_softcapping", 0.0),
        trained_context=keys.count("context_length"),
    )
    faults = {
        "attention.head_count_kv": heads % hparams.kv_heads,
        "attention.value_length": keys.count("attention.value_length", head_size) != head_size,
        "rope.dimension_count": rotated % 2 or rotated > head_size,
        "expert_used_count": hparams.active > hparams.experts,
    }
    for key in filter(faults.get, faults):
        raise keys.invalid(key)
    if not 0 < hparams.vocabulary <= MOST_OF_ANY:
        raise file.damaged(f"it has {hparams.vocabulary:,} tokens")
    return _as_gemma(keys, hparams) if architecture.gemma else hparams


def _as_gemma(keys: _Keys, hparams: Hparams) -> Hparams:
    if keys.raw("rope.global.freq_base") or any(name.startswith(("v.", "mm.")) for name in keys.file.tensors):
        raise InputError(f"{keys.file.path} is Gemma 3 in Ollama's own layout; use a GGUF that was made for llama.cpp.")
    window, depth = keys.count("attention.sliding_window", 0, least=0), hparams.depth
    local = keys.raw("attention.sliding_window_pattern")
    if not isinstance(local, list):
        period = keys.count("attention.sliding_window_pattern", 6, least=0)
        local = [period == 0 or index % period < period - 1 for index in range(depth)]
    if len(local) != depth:
        raise keys.invalid("attention.sliding_window_pattern")
    return replace(
        hparams,
        window=window,
        local=[bool(window and flag) for flag in local],
        embedding_scale=hparams.hidden**0.5,
        # The 27B model has a scale of its own, and is known by its depth.
        attention_scale=(max(1, hparams.hidden // hparams.heads) if depth == 62 else hparams.head_size) ** -0.5,
    )


def _rope(keys: _Keys, rotated: int) -> tuple[NDArray[np.float64], float]:
    """Return RoPE's radians per position, [global and local, pairs], and the gain of YaRN (Peng et al., 2023)."""
    pairs, base = np.arange(rotated // 2), keys.scale("rope.freq_base", 10_000.0)
    frequencies = np.array([[base], [keys.scale("rope.freq_base_swa", 10_000.0)]]) ** (-2 * pairs / rotated)
    kind, gain = keys.raw("rope.scaling.type", "linear"), keys.scale("rope.scaling.attn_factor", 1.0)
    factor = keys.scale("rope.scaling.factor", keys.scale("rope.scale_linear", 1.0))
    if keys.name.startswith("granite") and keys.raw("rope.scaling.finetuned") is False:  # its switch for any rotation
        frequencies[0] = 0
    elif kind == "linear":
        frequencies[0] /= factor
    elif kind == "yarn" and base > 1:
        original = keys.count("rope.scaling.original_context_length", keys.raw("context_length"))
        fast, slow = (rotated * math.log(original / (2 * math.pi * turns), base) / 2 for turns in YARN_TURNS)
        first, last = max(0, math.floor(fast)), min(rotated - 1, math.ceil(slow))
        stretched = np.clip((pairs - first) / max(0.001, last - first), 0, 1)
        frequencies[0] *= 1 - stretched + stretched / factor
        gain *= 1 + 0.1 * math.log(max(factor, 1))
    elif kind != "none":
        raise keys.invalid("rope.scaling.type")
    return frequencies, gain
