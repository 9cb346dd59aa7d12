"""The two ways in which `verify` runs a receipt's tokens: on the engine, and through the stream."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from trimtab.commands.engine_options import EngineOptions
from trimtab.commands.lossy import checked
from trimtab.commands.runtime import calibrated, open_plan
from trimtab.commands.verify import VerifyOptions
from trimtab.data.rows import Row
from trimtab.engine.lossy_config import LossyConfig
from trimtab.engine.model import Engine, Floats, choose_context
from trimtab.engine.shortcuts import Shortcuts
from trimtab.engine.tuned import read_tuning
from trimtab.errors import InputError
from trimtab.evaluate.predictor import BLOCK
from trimtab.paths import file_sha256
from trimtab.proofs.judging import Replay
from trimtab.proofs.receipt import Receipt
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.vocabulary import Vocabulary


class Replayer(Protocol):
    sha256: str | None  # None for a checkpoint, which is not one file
    size: int  # of the logits
    context: int

    @property
    def vocabulary(self) -> Vocabulary: ...

    def replay(self, receipts: Sequence[Receipt]) -> Iterator[Replay | InputError]:
        """In order. Each must be used up before the next is taken."""


class OnEngine:
    def __init__(self, options: VerifyOptions) -> None:
        self._plan = plan = open_plan(EngineOptions(model=options.model, quant=options.quant))
        self._threads, self.vocabulary = options.threads, GgufTokenizer(plan.file)
        self.sha256: str | None = file_sha256(plan.file.path)
        self.size, self.context = plan.hparams.vocabulary, plan.hparams.trained_context

    def replay(self, receipts: Sequence[Receipt]) -> Iterator[Replay | InputError]:
        plan, hparams = self._plan, [receipt.engine.setting for receipt in receipts]
        context = max(choose_context(plan.hparams, None), *(len(receipt.run_ids) for receipt in receipts))
        engine = Engine(plan, self._threads, context, shortlists=any(one and one.shortlist for one in hparams))

        @functools.cache
        def shortcuts_of(setting: LossyConfig, context: int) -> Shortcuts:
            return calibrated(checked(setting, plan), read_tuning(plan), engine, self.vocabulary, context)

        for receipt, setting in zip(receipts, hparams, strict=True):
            try:
                shortcuts = shortcuts_of(setting, min(receipt.engine.context, context)) if setting else None
                if shortcuts and shortcuts.digest != receipt.engine.thresholds:
                    raise InputError("its thresholds are not this file's; `trimtab tune` stores ones that all share.")
            except InputError as error:
                yield error
            else:
                yield replay_on(engine, receipt, shortcuts)


def replay_on(engine: Engine, receipt: Receipt, shortcuts: Shortcuts | None = None) -> Replay:
    """As it was generated: the prompt and the first token's logits exactly, and the rest with any shortcuts."""
    engine.cache.rewind(0)
    ids, first = receipt.run_ids, len(receipt.prompt_ids) - 1
    exact = first + 1 if shortcuts else len(ids)
    states = np.concatenate([engine.feed(ids[:exact]), engine.feed(ids[exact:], shortcuts)])

    def logits(start: int, stop: int, shortcuts: Shortcuts | None) -> Iterator[Floats]:
        for at in range(start, stop, BLOCK):
            yield from engine.logits(states[at : min(at + BLOCK, stop)], shortcuts)

    return Replay(states, itertools.chain(logits(first, exact, None), logits(exact, len(ids), shortcuts)))


class LayerwiseReplayer:
    def __init__(self, options: VerifyOptions) -> None:
        import torch

        from trimtab.layerwise.loading import open_model

        if options.threads:
            torch.set_num_threads(options.threads)
        self._model = open_model(options.model, "cpu")
        config, self.vocabulary = self._model.checkpoint.config, self._model.tokenizer
        self.sha256: str | None = None
        self.size: int = config.vocab_size
        self.context: int = config.max_position_embeddings

    def replay(self, receipts: Sequence[Receipt]) -> Iterator[Replay | InputError]:
        import torch

        from trimtab.layerwise.journal import Journal
        from trimtab.layerwise.outer import load_final_norm
        from trimtab.layerwise.workspace import CPU_STATE_BYTES, scratch

        layerwise = self._model.layerwise
        layerwise.dtype = torch.float32
        with scratch(CPU_STATE_BYTES) as work:
            forward = layerwise.over([Row(tuple(one.run_ids), (False,) * len(one.run_ids)) for one in receipts])
            chunks = zip(forward.chunks, forward.final_states(Journal(work, False), "replay", "Replaying"), strict=True)
            rows = (part for chunk, states in chunks for part in states.split([len(row.ids) for row in chunk.rows]))
            head, norm = (
                layerwise.load_head(),
                load_final_norm(layerwise.checkpoint, layerwise.device, layerwise.state_shape),
            )
            for receipt, states in zip(receipts, rows, strict=True):
                if receipt.engine.setting not in (None, LossyConfig()):
                    yield InputError("a checkpoint has no lossy techniques; name the GGUF.")
                    continue
                blocks = states[len(receipt.prompt_ids) - 1 :].split(BLOCK)
                yield Replay(norm(states).numpy(), (logits for block in blocks for logits in head(block).numpy()))
