"""Reads and checks a GGUF's hyperparameters. Defaults and quirks are llama.cpp's, so that both agree."""

import math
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


class Hparams:
    """A model's sizes and scales. The core's `Model` takes its numbers from the attributes of the same names."""

    def __init__(self, file: Gguf) -> None:
        if file.get("split.count", int, 1) > 1:
            cure = "join the parts with `llama-gguf-split --merge`"
            raise InputError(f"{file.path} is one part of a split GGUF; {cure}.")
        keys = _Keys(file)
        if not (architecture := ARCHITECTURES.get(keys.name)):
            name, known = keys.name[:40], ", ".join(ARCHITECTURES)
            raise InputError(f"{file.path} has the architecture {name!r}, which is not supported; use {known}.")
        self.norms, self.norms_heads_apart = architecture.norms, architecture.norms_heads_apart
        self.rotates_halves, self.renormalizes = architecture.rotates_halves, architecture.renormalizes
        self.gelu = architecture.gemma

        self.depth, self.hidden = keys.count("block_count"), keys.count("embedding_length")
        self.heads = keys.count("attention.head_count")
        self.kv_heads = keys.count("attention.head_count_kv", self.heads)
        self.head_size = keys.count("attention.key_length", self.hidden // self.heads)
        self.rotated = keys.count("rope.dimension_count", self.head_size)
        self.frequencies, self.rope_gain = _rope(keys, self.rotated)
        self.window, self.local = 0, [False] * self.depth  # the layers that attend only within the window
        self.trained_context = keys.count("context_length")
        self.vocabulary = len(file.array("tokenizer.ggml.tokens", str))

        experts = keys.count("expert_count", 0, least=0)
        self.routed, self.experts = bool(experts), experts or 1  # a dense MLP is one expert
        self.active = keys.count("expert_used_count") if experts else 1
        self.neurons = keys.count(EXPERT_WIDTH if experts and keys.raw(EXPERT_WIDTH) else "feed_forward_length")

        self.epsilon = keys.scale("attention.layer_norm_rms_epsilon")
        self.embedding_scale = keys.scale("embedding_scale", 1.0)
        self.attention_scale = keys.scale("attention.scale", self.head_size**-0.5)
        self.residual_scale = keys.scale("residual_scale", 1.0)
        self.logit_scale, self.logit_cap = keys.scale("logit_scale", 1.0), keys.scale("final_logit_softcapping", 0.0)
        self._check(keys)
        if architecture.gemma:
            self._read_gemma(keys)

    def _check(self, keys: _Keys) -> None:
        faults = {
            "attention.head_count_kv": self.heads % self.kv_heads,
            "attention.value_length": keys.count("attention.value_length", self.head_size) != self.head_size,
            "rope.dimension_count": self.rotated % 2 or self.rotated > self.head_size,
            "expert_used_count": self.active > self.experts,
        }
        for key in filter(faults.get, faults):
            raise keys.invalid(key)
        if not 0 < self.vocabulary <= MOST_OF_ANY:
            raise keys.file.damaged(f"it has {self.vocabulary:,} tokens")

    def _read_gemma(self, keys: _Keys) -> None:
        file = keys.file
        if keys.raw("rope.global.freq_base") or any(name.startswith(("v.", "mm.")) for name in file.tensors):
            raise InputError(f"{file.path} is Gemma 3 in Ollama's own layout; use a GGUF that was made for llama.cpp.")
        self.window = keys.count("attention.sliding_window", 0, least=0)
        if not isinstance(local := keys.raw("attention.sliding_window_pattern"), list):
            period = keys.count("attention.sliding_window_pattern", 6, least=0)
            local = [period == 0 or index % period < period - 1 for index in range(self.depth)]
        if len(local) != self.depth:
            raise keys.invalid("attention.sliding_window_pattern")
        self.local, self.embedding_scale = [bool(self.window and flag) for flag in local], self.hidden**0.5
        # The 27B model has a scale of its own, and is known by its depth.
        self.attention_scale = (max(1, self.hidden // self.heads) if self.depth == 62 else self.head_size) ** -0.5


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
