"""Our engine and llama.cpp behind one interface."""

from pathlib import Path

THREADS, CONTEXT = 2, 2304


class Ours:
    def __init__(self, file: Path) -> None:
        from trimtab.engine.gguf_model import GgufModel
        from trimtab.engine.model import Engine
        from trimtab.gguf.header import read_gguf

        self.engine = Engine(GgufModel(read_gguf(file)), THREADS, CONTEXT)

    def feed(self, ids: list[int], every: bool = False):
        """Return the logits of the last token, or of every one: [tokens, vocabulary]."""
        return self.engine.logits(self.engine.feed(ids)[0 if every else -1 :])

    def rewind(self, length: int) -> None:
        self.engine.cache.rewind(length)


class Peer:
    """Calls llama.cpp's C interface, so that the Python wrapper's own work is not counted against it."""

    def __init__(self, file: Path, flash_attention: bool = True) -> None:
        import llama_cpp

        self.c, self.length = llama_cpp, 0
        self.model = llama_cpp.Llama(
            str(file),
            n_ctx=CONTEXT,
            n_threads=THREADS,
            n_threads_batch=THREADS,
            flash_attn=flash_attention,
            verbose=False,
        )
        self.batch = llama_cpp.llama_batch_init(self.model.n_batch, 0, 1)

    def feed(self, ids: list[int], every: bool = False):
        import numpy as np

        for first in range(0, len(ids), self.model.n_batch):
            batch, some = self.batch, ids[first : first + self.model.n_batch]
            for place, token in enumerate(some):
                batch.token[place], batch.pos[place], batch.n_seq_id[place] = token, self.length + place, 1
                batch.seq_id[place][0], batch.logits[place] = 0, every or place == len(some) - 1
            batch.n_tokens, self.length = len(some), self.length + len(some)
            if self.c.llama_decode(self.model.ctx, batch):
                raise SystemExit("llama.cpp could not decode")
        shape = len(ids) if every else 1, self.model.n_vocab()
        return np.ctypeslib.as_array(self.c.llama_get_logits(self.model.ctx), shape).copy()

    def rewind(self, length: int) -> None:
        self.c.llama_memory_seq_rm(self.c.llama_get_memory(self.model.ctx), 0, length, -1)
        self.length = length
