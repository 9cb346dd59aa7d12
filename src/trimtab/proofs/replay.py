"""Runs a receipt's tokens again, for the states and logits that the judges compare it with."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy import LossyThresholds, checked
from trimtab.engine.lossy_config import KVType, LossyConfig
from trimtab.engine.model import Engine, Floats, choose_context
from trimtab.engine.tuned import read_tuning
from trimtab.engine.tuning.thresholds import calibrated
from trimtab.errors import InputError
from trimtab.evaluate.predictor import BLOCK
from trimtab.proofs import legacy
from trimtab.proofs.receipt import Receipt
from trimtab.text.chat import BaseTokenizer
from trimtab.text.gguf_tokenizer import GgufTokenizer


class Replay(NamedTuple):
    states: Floats  # [the receipt's `run_ids`, hidden], after the final norm
    logits: Iterable[Floats]  # [vocabulary] for each output token


class Replayer(Protocol):
    sha256: str | None  # None for a checkpoint, which is not one file
    size: int  # of the logits
    context: int

    def vocabulary_for(self, receipt: Receipt) -> BaseTokenizer:
        """Return the tokenizer as the receipt's server read it."""

    def replay(self, receipts: Sequence[Receipt]) -> Iterator[Replay | InputError]:
        """Yield each receipt's replay, or why it has none. Each must be used up before the next is taken."""


class EngineReplayer(Replayer):
    def __init__(self, model: GgufModel, threads: int | None) -> None:
        self._file = model.file
        self._threads = threads
        self._tokenizer_for = functools.cache(self._read_tokenizer)
        self.sha256 = model.file.sha256()
        self.size = model.hparams.vocabulary
        self.context = model.hparams.trained_context
        self._short_context = model.hparams.short_context

    def vocabulary_for(self, receipt: Receipt) -> GgufTokenizer:
        return self._tokenizer_for(receipt.format_version)

    def _read_tokenizer(self, format_version: int) -> GgufTokenizer:
        return GgufTokenizer(self._file, legacy.conventions_of(self._file, format_version))

    def replay(self, receipts: Sequence[Receipt]) -> Iterator[Replay | InputError]:
        for (version, kv_cache, is_long), alike in itertools.groupby(receipts, self._arithmetic):
            yield from self._replay(GgufModel(self._file, legacy.native_types(version)), kv_cache, is_long, list(alike))

    def _arithmetic(self, receipt: Receipt) -> tuple[int, KVType, bool]:
        """Return all that the engine must be loaded for. The server's context chose LongRoPE's factors."""
        return *receipt.arithmetic, min(receipt.engine.context, self.context) > self._short_context

    def _replay(
        self, model: GgufModel, kv_cache: KVType, is_long: bool, receipts: Sequence[Receipt]
    ) -> Iterator[Replay | InputError]:
        configs = [receipt.engine.setting for receipt in receipts]
        context = max(choose_context(model.hparams, None), *(len(receipt.run_ids) for receipt in receipts))
        context = max(context, self._short_context + 1) if is_long else min(context, self._short_context)
        shortlists = any(config and config.shortlist for config in configs)
        engine = Engine(model, self._threads, context, shortlists=shortlists, kv_cache=kv_cache)
        tokenizer = self.vocabulary_for(receipts[0])

        @functools.cache
        def thresholds_of(config: LossyConfig, context: int) -> LossyThresholds:
            return calibrated(checked(config, model), read_tuning(model), engine, tokenizer, context)

        for receipt, config in zip(receipts, configs, strict=True):
            try:
                lossy = thresholds_of(config, min(receipt.engine.context, context)) if config else None
                if lossy and lossy.digest != receipt.engine.thresholds:
                    raise InputError("its thresholds are not this file's; `trimtab tune` stores ones that all share.")
            except InputError as error:
                yield error
            else:
                yield replay_on(engine, receipt, lossy)


def replay_on(engine: Engine, receipt: Receipt, lossy: LossyThresholds | None = None) -> Replay:
    """Run the tokens as they were generated: the prompt and the first token's logits exactly, and the rest lossy."""
    engine.cache.rewind(0)
    ids = receipt.run_ids
    first = len(receipt.prompt_ids) - 1
    exact = first + 1 if lossy else len(ids)
    states = np.concatenate([engine.feed(ids[:exact]), engine.feed(ids[exact:], lossy)])

    def logits(start: int, stop: int, lossy: LossyThresholds | None) -> Iterator[Floats]:
        for at in range(start, stop, BLOCK):
            yield from engine.logits(states[at : min(at + BLOCK, stop)], lossy)

    return Replay(states, itertools.chain(logits(first, exact, None), logits(exact, len(ids), lossy)))
