"""A GGUF as a decider sees it."""

from collections.abc import Iterator, Sequence

from trimtab.engine.model import Engine, Floats


class EngineBackbone:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.context = engine, engine.context
        self.hidden, self.vocabulary = engine.hparams.hidden, engine.hparams.vocabulary

    def states(self, rows: Sequence[Sequence[int]], shared: int = 0) -> Iterator[Floats]:
        cache = self.engine.cache
        for row in rows:
            cache.rewind(min(shared, cache.reusable(row)))
            yield self.engine.feed(row[len(cache) :])
