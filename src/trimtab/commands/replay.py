"""Replays receipts on a checkpoint, layer by layer in torch, for `verify --tolerant`."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch

from trimtab.data.rows import Row
from trimtab.engine.lossy_config import LossyConfig
from trimtab.errors import InputError
from trimtab.evaluate.predictor import BLOCK
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.outer import load_final_norm
from trimtab.layerwise.workspace import scratch, state_budget
from trimtab.proofs import legacy
from trimtab.proofs.receipt import Receipt
from trimtab.proofs.replay import Replay, Replayer
from trimtab.text.chat import BaseTokenizer


class LayerwiseReplayer(Replayer):
    def __init__(self, name: str, threads: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._model = open_model(name, "cpu")
        config = self._model.checkpoint.config
        self._tokenizer_for = cache(partial(legacy.without_defaults, self._model.tokenizer))
        self.sha256 = None
        self.size = config.vocab_size
        self.context = self._model.checkpoint.context

    def vocabulary_for(self, receipt: Receipt) -> BaseTokenizer:
        return self._tokenizer_for(receipt.format_version)

    def replay(self, receipts: Sequence[Receipt]) -> Iterator[Replay | InputError]:
        layerwise = self._model.layerwise
        layerwise.dtype = torch.float32
        with scratch(state_budget(None, self._model.device)) as work:
            forward = layerwise.over(
                [Row(tuple(receipt.run_ids), (False,) * len(receipt.run_ids)) for receipt in receipts]
            )
            chunks = zip(forward.chunks, forward.final_states(Journal(work, False), "replay", "Replaying"), strict=True)
            rows = (states[places] for chunk, states in chunks for places in chunk.places)
            head = layerwise.load_head()
            norm = load_final_norm(layerwise.checkpoint, layerwise.device, layerwise.state_shape)
            for receipt, states in zip(receipts, rows, strict=True):
                if receipt.engine.setting not in (None, LossyConfig()):
                    yield InputError("a checkpoint has no lossy techniques; name the GGUF.")
                    continue
                blocks = states[len(receipt.prompt_ids) - 1 :].split(BLOCK)
                yield Replay(norm(states).numpy(), (logits for block in blocks for logits in head(block).numpy()))
