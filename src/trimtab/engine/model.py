"""The forward pass. A token's results are the same bits in any batch and on any number of threads."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.core import ffi, lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.hparams import Hparams
from trimtab.engine.kv_cache import KVCache
from trimtab.engine.lossy import LossyThresholds, Tally
from trimtab.engine.lossy_config import KVType, LossyConfig
from trimtab.engine.memory import check_memory, compacted, laid_out
from trimtab.engine.packing import Packer, can_skip, choose_paneling, padded
from trimtab.engine.structs import CoreModel
from trimtab.errors import InputError, TooLong
from trimtab.system.machine import cores, free_memory
from trimtab.system.progress import counted

Floats = NDArray[np.float32]

BATCH: int = lib.BATCH
DEFAULT_CONTEXT = 8192
KERNEL_SETS = "avx512", "avx512vnni", "avx512bw", "avxvnni", "avx2", "dotprod", "neon", "plain"


def kernel_sets() -> list[str]:
    """Return the names of the kernel sets that this CPU runs, fastest first, from any that is asked for."""
    names = [name for name in KERNEL_SETS if lib.find_kernels(name.encode())]
    first = os.environ.get("TRIMTAB_KERNELS") or names[0]
    if first not in names:
        raise InputError(f"TRIMTAB_KERNELS is {first!r}; unset it, or name one of this CPU's: {', '.join(names)}.")
    return names[names.index(first) :]


def choose_context(hparams: Hparams, wanted: int | None) -> int:
    if wanted and wanted > hparams.trained_context:
        raise InputError(f"--context {wanted} is more than the model takes; give at most {hparams.trained_context}.")
    return wanted or min(hparams.short_context, hparams.trained_context, DEFAULT_CONTEXT)


def start_core(model: Any, kernels: str, threads: int, context: int) -> Any:
    core = lib.engine_new(model, lib.find_kernels(kernels.encode()), threads, padded(context))
    if not core:
        raise InputError(f"{threads} threads and their memory cannot be had; lower --threads or --context.")
    return ffi.gc(core, lib.engine_free)


class Engine:
    def __init__(
        self,
        model: GgufModel,
        threads: int | None = None,
        context: int | None = None,
        kernels: str | None = None,
        shortlists: bool = False,
        sparse: bool = False,
        kv_cache: KVType = "f16",
        maps: bool = False,
    ) -> None:
        """Load the weights. With `shortlists`, a planar head is held twice: scoring single tokens needs its rows.

        A `sparse` engine is laid out for activation sparsity. Any other gives the same logits, and may gain nothing.
        One that `maps` keeps its packed weights in the cache.
        """
        self.hparams = model.hparams
        self.context = choose_context(model.hparams, context)
        self.threads = threads or cores()
        self.kernels = kernels or kernel_sets()[0]
        if self.kernels not in kernel_sets():
            raise ValueError(f"This CPU does not run the {self.kernels} kernels")
        self._head_skips = can_skip(model.head)
        shortlists &= self._head_skips
        if not sparse:
            model = compacted(model, self.kernels)
        check_memory(model, shortlists)
        self.model = model = laid_out(model, self.kernels, self.context, kv_cache, free_memory())
        self.kv_cache = kv_cache
        self._model = CoreModel(model, kv_cache)
        self._struct = self._model.struct
        self.cache = self.new_cache()  # for those who have only one sequence
        paneling = choose_paneling(self.kernels, sparse)
        with closing(Packer(model.file, paneling)) as packer:
            self._model.load(packer, self.context, paneling.tasks_per_thread * self.threads)
            packer.fill(self.threads, maps)
            self._head_rows = packer.unpacked(model.head[0]) if shortlists else None
        self._core = start_core(self._struct, self.kernels, self.threads, self.context)
        self._exact = LossyThresholds(model.hparams.depth, LossyConfig())
        self._lock = threading.Lock()  # the core has one set of buffers

    def new_cache(self, keeps_states: bool = False) -> KVCache:
        return KVCache(self._model, padded(self.context), keeps_states)

    def feed(
        self, tokens: Sequence[int], lossy: LossyThresholds | None = None, tally: Tally | None = None, undoable: int = 0
    ) -> Floats:
        """Append tokens to the engine's own cache, and return their states after the final norm: [tokens, hidden]."""
        return self.feed_each({self.cache: tokens}, lossy, tally, undoable)

    def feed_each(
        self,
        runs: Mapping[KVCache, Sequence[int]],
        lossy: LossyThresholds | None = None,
        tally: Tally | None = None,
        undoable: int = 0,
    ) -> Floats:
        """Append tokens to several KV caches in one batch, and return their states, one cache's after another.

        A recurrent model can then be rewound over each cache's last `undoable` tokens, as far as it could be before.
        """
        lossy = lossy or self._exact
        tallies = tally.core if tally else ffi.NULL
        if len(lossy.layers) != self.hparams.depth or (tally and len(tallies) != self.hparams.depth):
            raise ValueError("The thresholds or the tally are another model's")
        with self._lock:
            placed = []
            size = self.hparams.vocabulary
            for cache, tokens in runs.items():
                if not all(0 <= token < size for token in tokens):
                    raise InputError(f"A token id is outside the model's {size:,}; use its own tokenizer.")
                self.check_room(len(cache) + len(tokens))
                cache.prepare(len(tokens), undoable)
                placed += [(token, position, cache.core) for position, token in enumerate(tokens, len(cache))]
            states = np.empty((len(placed), self.hparams.hidden), np.float32)
            for first in counted(range(0, len(placed), BATCH), "Reading", f"/{math.ceil(len(placed) / BATCH)} batches"):
                batch = placed[first : first + BATCH]
                lib.forward(self._core, batch, len(batch), lossy.core, tallies, _pointer(states[first:]))
            first = 0
            for cache, tokens in runs.items():
                cache.extend(tokens, states[first : first + len(tokens)], exact=not lossy.changes_states)
                first += len(tokens)
        return states

    def logits(self, states: Floats, lossy: LossyThresholds | None = None) -> Floats:
        """Return the logits, [tokens, vocabulary], of states after the final norm, [tokens, hidden]."""
        states = np.ascontiguousarray(states, np.float32)
        if states.shape[1:] != (self.hparams.hidden,):
            raise ValueError(f"States of shape {states.shape} do not fit the model")
        logits = np.empty((len(states), self._struct.head.outputs), np.float32)
        config = (lossy or self._exact).config
        thresholds = np.zeros(len(states), np.float32)
        shortlist = config.shortlist if self._head_skips else 0
        if shortlist:
            place = int(config.head_sparsity * self.hparams.hidden)
            thresholds[:] = np.partition(np.abs(states), place)[:, place]
        with self._lock:
            for first in range(0, len(states), BATCH):
                batch = states[first : first + BATCH]
                out = _pointer(logits[first:])
                lib.project(self._core, _pointer(batch), _pointer(thresholds[first:]), len(batch), out)
            for state, scores in zip(states, logits, strict=True) if shortlist else ():
                self._rescore(state, scores[: self.hparams.vocabulary], shortlist)
        logits = logits[:, : self.hparams.vocabulary]
        cap = self.hparams.logit_cap
        return np.tanh(logits / cap, dtype=np.float32) * np.float32(cap) if cap else logits

    def check_room(self, tokens: int) -> None:
        if tokens > self.context:
            most = self.hparams.trained_context
            cure = f", or raise --context, which can be up to {most:,}" if self.context < most else ""
            raise TooLong(f"The text has {tokens:,} tokens, and the context holds {self.context:,}; shorten it{cure}.")

    def _rescore(self, state: Floats, logits: Floats, count: int) -> None:
        if self._head_rows is None:
            raise ValueError("This engine was not loaded for shortlists")
        place = max(0, len(logits) - count)
        ids = np.flatnonzero(logits >= np.partition(logits, place)[place]).astype(np.int32)
        listed = ffi.from_buffer("int32_t[]", ids)
        lib.rescore(self._core, self._head_rows, _pointer(state), listed, len(ids), _pointer(logits))


def _pointer(array: Floats) -> Any:
    return ffi.from_buffer("float[]", array)
