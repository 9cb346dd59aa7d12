"""A loaded model and its KV cache. A token's results are the same bits in any batch and on any number of threads."""

import math
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.architectures import Settings
from trimtab.engine.blueprint import Blueprint, LayerPlan
from trimtab.engine.core import ffi, lib
from trimtab.engine.packing import Packer, packed_bytes, padded, zeroed
from trimtab.errors import InputError
from trimtab.machine import cores, free_memory
from trimtab.terminal import counted

Floats = NDArray[np.float32]

BATCH: int = lib.BATCH
DEFAULT_CONTEXT = 8192
TASKS_PER_THREAD = 2  # so that a fast thread can take over from a slow one


def kernel_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""
    return [name for name in ("avx2", "neon", "plain") if lib.find_kernels(name.encode())]


def choose_context(settings: Settings, wanted: int | None) -> int:
    if wanted and wanted > settings.trained_context:
        raise InputError(f"--context {wanted} is more than the model takes; give at most {settings.trained_context}.")
    return wanted or min(settings.trained_context, DEFAULT_CONTEXT)


def weight_bytes(plan: Blueprint) -> int:
    return sum(map(packed_bytes, plan.matrices())) + (plan.embedding is not plan.head) * packed_bytes(plan.embedding)


def describe(settings: Settings) -> Any:
    """The core's `Model`, with its sizes and no weights."""
    return ffi.new(
        "Model *",
        {name: getattr(settings, name) for name, field in ffi.typeof("Model").fields if field.type.kind == "primitive"},
    )


class Engine:
    def __init__(
        self, plan: Blueprint, threads: int | None = None, context: int | None = None, kernels: str | None = None
    ) -> None:
        self.settings, self.context = plan.settings, choose_context(plan.settings, context)
        self.threads, self.kernels = threads or cores(), kernels or kernel_sets()[0]
        if self.kernels not in kernel_sets():
            raise ValueError(f"This CPU does not run the {self.kernels} kernels")
        if (needed := weight_bytes(plan)) > (free := free_memory()):
            raise InputError(
                f"{plan.file.path} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free; "
                "`trimtab fit` says what would fit."
            )
        self._model = describe(plan.settings)
        room = padded(self.context)
        self._cache = ffi.from_buffer("uint16_t[]", zeroed(lib.cache_bytes(self._model, room), huge=False))
        with closing(Packer(plan.file, needed)) as self._packer:
            self._load(plan)
        core = lib.engine_new(self._model, lib.find_kernels(self.kernels.encode()), self.threads, room)
        if not core:
            raise InputError(f"{self.threads} threads and their memory cannot be had; lower --threads or --context.")
        self._core = ffi.gc(core, lib.engine_free)
        self._tokens: list[int] = []
        self._lock = threading.Lock()  # the core has one set of buffers

    def __len__(self) -> int:
        """The tokens in the cache."""
        return len(self._tokens)

    def feed(self, tokens: Sequence[int]) -> Floats:
        """Append tokens to the cache, and return their states after the final norm: [tokens, hidden]."""
        if not all(0 <= token < self.settings.vocabulary for token in tokens):
            raise InputError(f"A token id is outside the model's {self.settings.vocabulary:,}; use its own tokenizer.")
        states = np.empty((len(tokens), self.settings.hidden), np.float32)
        with self._lock:
            self.check_room(len(self) + len(tokens))
            for first in counted(range(0, len(tokens), BATCH), "Reading", f"/{math.ceil(len(tokens) / BATCH)} batches"):
                batch = list(tokens[first : first + BATCH])
                lib.forward(self._core, self._cache, len(self), batch, len(batch), _pointer(states[first:]))
                self._tokens += batch
        return states

    def logits(self, states: Floats) -> Floats:
        """[tokens, hidden] to [tokens, vocabulary]."""
        states = np.ascontiguousarray(states, np.float32)
        if states.shape[1:] != (self.settings.hidden,):
            raise ValueError(f"States of shape {states.shape} do not fit the model")
        logits = np.empty((len(states), self._model.head.outputs), np.float32)
        with self._lock:
            for first in range(0, len(states), BATCH):
                batch = states[first : first + BATCH]
                lib.project(self._core, _pointer(batch), len(batch), _pointer(logits[first:]))
        logits, cap = logits[:, : self.settings.vocabulary], self.settings.logit_cap
        return np.tanh(logits / cap, dtype=np.float32) * np.float32(cap) if cap else logits

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        with self._lock:
            del self._tokens[length:]

    def rewind_for(self, tokens: Sequence[int]) -> Sequence[int]:
        """Keep what the cache has of these tokens' start, and return the rest, which always holds the last."""
        differing = (place for place, pair in enumerate(zip(self._tokens, tokens, strict=False)) if pair[0] != pair[1])
        self.rewind(min(next(differing, len(self)), len(tokens) - 1))
        return tokens[len(self) :]

    def check_room(self, tokens: int) -> None:
        if tokens > self.context:
            most = self.settings.trained_context
            cure = f", or raise --context, which can be up to {most:,}" * (self.context < most)
            raise InputError(
                f"The text has {tokens:,} tokens, and the context holds {self.context:,}; shorten it{cure}."
            )

    def _load(self, plan: Blueprint) -> None:
        model, packer, frequencies = self._model, self._packer, plan.settings.frequencies.copy()
        if plan.rope_divisors:
            with np.errstate(all="ignore"):
                frequencies[0] /= packer.floats(plan.rope_divisors)
        model.frequencies = packer.array("double", frequencies)
        model.final_norm = packer.array("float", packer.floats(plan.final_norm))
        model.layers = packer.array("Layer", list(map(self._layer, plan.layers, plan.settings.local)))
        model.head = packer.matrix(plan.head, TASKS_PER_THREAD * self.threads)
        model.embedding = model.head if plan.embedding is plan.head else packer.matrix(plan.embedding, 1)
        packer.fill(self.threads)

    def _layer(self, plan: LayerPlan, local: bool) -> dict[str, Any]:
        packer, tasks = self._packer, TASKS_PER_THREAD * self.threads
        each = tasks // math.gcd(tasks, self.settings.active)
        return {
            **{name: packer.array("float", packer.floats(tensor)) for name, tensor in plan.norms.items()},
            "qkv": packer.matrix(plan.qkv, tasks),
            "out": packer.matrix(plan.out, tasks),
            "router": packer.matrix(plan.router, 1),
            "experts": packer.array("Expert", [[packer.matrix(one, each) for one in pair] for pair in plan.experts]),
            "local": local,
        }


def _pointer(array: Floats) -> Any:
    return ffi.from_buffer("float[]", array)
