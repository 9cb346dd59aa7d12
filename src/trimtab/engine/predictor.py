"""A GGUF as the gate sees it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trimtab.data.rows import Row
from trimtab.engine.decoding import Decoder
from trimtab.engine.model import Engine, Floats
from trimtab.engine.sampling import Sampler
from trimtab.evaluate.predictor import BLOCK, Prediction
from trimtab.terminal import progress

UNREACHABLE = -1e4  # the logit of a spare embedding row that the converter dropped


def prediction_of(logits: Floats, states: Floats) -> Prediction:
    with np.errstate(all="ignore"):  # the gate reports what is not finite
        logits = logits - logits.max(-1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return Prediction(logits, states)


@dataclass(frozen=True)
class EnginePredictor:
    engine: Engine
    vocabulary: int  # the original's, spare rows included

    def predict(self, rows: Sequence[Row]) -> Iterator[Prediction]:
        states = itertools.chain.from_iterable(map(self._scored_states, progress(rows, "Scoring the candidate")))
        while len(block := np.array(list(itertools.islice(states, BLOCK)))):
            logits = self.engine.logits(block)[:, : self.vocabulary]
            spare = (0, 0), (0, self.vocabulary - logits.shape[1])
            yield prediction_of(np.pad(logits, spare, constant_values=UNREACHABLE), block)

    def why_not_generate(self) -> str | None:
        return None

    def generate(self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: set[int]) -> list[list[int]]:
        answers: list[list[int]] = []
        for prompt in progress(prompts, "Generating with the candidate"):
            answers.append([])
            unread = self.engine.cache.rewind_for(prompt)
            for token in itertools.islice(Decoder(self.engine).decode(unread, Sampler()), limit):
                answers[-1].append(token)
                if token in stop_ids:
                    break
        return answers

    def _scored_states(self, row: Row) -> Floats:
        self.engine.cache.rewind(0)
        return self.engine.feed(row.ids)[np.array(row.predicting)]
