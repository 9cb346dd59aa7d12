"""Our engine and llama.cpp behind one interface."""

import itertools
from pathlib import Path

import llama_cpp
import numpy as np

from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.formats.gguf.header import read_gguf

THREADS = 2


class Ours:
    def __init__(self, file: Path, context: int, sequences: int = 1, kv_cache: str = "f16") -> None:
        self.engine = Engine(GgufModel(read_gguf(file)), THREADS, context, kv_cache=kv_cache, maps=True)
        self.caches = [self.engine.new_cache() for _ in range(sequences)]

    def feed(self, runs: list[list[int]], every: bool = False) -> np.ndarray:
        """Append a run of tokens to each sequence. Return the logits of each run's last token, or of every one."""
        states = self.engine.feed_each(dict(zip(self.caches, runs, strict=True)))
        length = len(runs[0])
        return self.engine.logits(states if every else states[length - 1 :: length])

    def rewind(self, length: int) -> None:
        for cache in self.caches:
            cache.rewind(length)


class Peer:
    """Calls llama.cpp's C interface, so that the Python wrapper's own work is not counted against it."""

    def __init__(
        self, file: Path, context: int, sequences: int = 1, flash_attention: bool = True, watcher=None
    ) -> None:
        """A `watcher` is llama.cpp's `cb_eval`, which sees each tensor that is computed."""
        self.model = llama_cpp.Llama(str(file), n_ctx=32, verbose=False)
        self.length = 0
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = context * sequences
        params.n_threads = params.n_threads_batch = THREADS
        params.n_seq_max = sequences
        params.flash_attn_type = flash_attention
        if watcher:
            params.cb_eval = watcher
        self.context = llama_cpp.llama_init_from_model(self.model.model, params)
        self.batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)

    def __del__(self) -> None:
        llama_cpp.llama_free(self.context)

    def feed(self, runs: list[list[int]], every: bool = False) -> np.ndarray:
        batch = self.batch
        length = len(runs[0])
        for place, token in enumerate(itertools.chain(*runs)):
            sequence, within = divmod(place, length)
            batch.token[place] = token
            batch.pos[place] = self.length + within
            batch.n_seq_id[place] = 1
            batch.seq_id[place][0] = sequence
            batch.logits[place] = every or within == length - 1
        batch.n_tokens = len(runs) * length
        self.length = self.length + length
        if llama_cpp.llama_decode(self.context, batch):
            raise SystemExit("llama.cpp could not decode")
        shape = batch.n_tokens if every else len(runs), self.model.n_vocab()
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape).copy()

    def rewind(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, length, -1)
        self.length = length
