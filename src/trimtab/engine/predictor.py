"""A GGUF as the gate sees it: its predictions of held-out text, and its greedy answers in batches."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from trimtab.data.rows import Row, RowMaker
from trimtab.engine.decoding import Decoder
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.kv_cache import UNDOABLE, sequence_bytes
from trimtab.engine.memory import check_memory
from trimtab.engine.model import Engine, Floats
from trimtab.engine.request import GenerationRequest
from trimtab.engine.sampling import SamplingParams
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.sequence import Sequence as Generated
from trimtab.engine.structs import CoreModel
from trimtab.evaluate.predictor import BLOCK, Prediction, Prompt
from trimtab.models.provenance import seen_records
from trimtab.system.machine import free_memory
from trimtab.system.progress import progress
from trimtab.text.gguf_tokenizer import GgufTokenizer

MOST_SEQUENCES = 64  # decoded together. A mixture of experts needs many, for each expert to get several tokens
KV_SHARE = 0.5  # of the free memory
TIMED_TOKENS = 64
SORTED_ROWS = 128  # are scored in the order of their tokens, so that each finds its prefix in the cache


def prediction_of(logits: Floats, states: Floats) -> Prediction:
    with np.errstate(all="ignore"):  # the gate reports what is not finite
        logits = logits - logits.max(-1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return Prediction(logits, states)


def completion_of(sequence: Generated) -> tuple[list[int], bool]:
    """Return an answer's ids less any end token, and whether it had one."""
    ids = sequence.output.token_ids
    stopped = sequence.output.ending == "end"
    return ids[:-1] if stopped else ids, stopped


def _request_of(prompt: Prompt) -> GenerationRequest:
    sampler = SamplingParams() if prompt.seed is None else SamplingParams(temperature=1, seed=prompt.seed)
    return GenerationRequest(prompt_ids=list(prompt.ids), max_tokens=prompt.max_tokens, sampler=sampler)


def _scored_states(engine: Engine, row: Row) -> Floats:
    """Return the states whose predictions are scored. What the cache holds of the prompt is not run again."""
    predicting = np.array(row.predicting)
    cache = engine.cache
    prompt = row.ids[: predicting.argmax() + 1]
    shared = cache.shared(prompt)
    cache.rewind_for(prompt)
    if len(cache) < shared:  # a recurrent state can come back only to where it was saved
        engine.feed(prompt[len(cache) : shared], undoable=UNDOABLE)
        cache.checkpoint()
    start = len(cache)
    return engine.feed(row.ids[start:])[predicting[start:]]


class EngineGenerator:
    def __init__(
        self, header: GgufModel, open_model: Callable[[], GgufModel], precision: str, threads: int | None = None
    ) -> None:
        """`open_model` is called when the file is first needed, because it may have to be exported."""
        self._header = header
        self._open_model = open_model
        self._threads = threads
        self.precision = precision
        self.context = header.hparams.trained_context

    @cached_property
    def _model(self) -> GgufModel:
        return self._open_model()

    @cached_property
    def identity(self) -> str:
        return self._model.file.sha256()

    def check(self) -> None:
        check_memory(self._header)

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[int], bool]]:
        return ((prompt, *completion_of(sequence)) for prompt, sequence in self.sequences(prompts))

    def decode_speed(self) -> float:
        """Return the median speed over the first tokens of a sequence, with no drafting."""
        self.check()
        engine = Engine(self._model, self._threads, min(TIMED_TOKENS, self.context))
        seconds = []
        for token in range(engine.context):
            started = time.perf_counter()
            engine.logits(engine.feed([token % engine.hparams.vocabulary]))
            seconds.append(time.perf_counter() - started)
        return 1 / statistics.median(seconds)

    def sequences(
        self, prompts: Sequence[Prompt], keeps_confidences: bool = False
    ) -> Iterator[tuple[Prompt, Generated]]:
        """Yield each prompt as it finishes, with its answer."""
        context = max(len(prompt.ids) + prompt.max_tokens for prompt in prompts)
        engine = Engine(self._model, self._threads, min(context, self._model.hparams.trained_context))
        affordable = int(KV_SHARE * free_memory() / sequence_bytes(CoreModel(self._model), context))
        slots = max(1, min(affordable, MOST_SEQUENCES, len(prompts)))
        scheduler = Scheduler(Decoder(engine), GgufTokenizer(self._model.file), slots)
        ordered = sorted(prompts, key=lambda prompt: prompt[:2])  # so that neighbours share the longest prefixes
        asked = {scheduler.new_sequence(_request_of(prompt)): prompt for prompt in ordered}
        for sequence in asked if keeps_confidences else ():
            sequence.is_kept = None  # and with no rule, it stays undecided
        scheduler.waiting += asked
        while scheduler.waiting or scheduler.running:
            for sequence in scheduler.step():
                if sequence.error:
                    raise sequence.error
                if sequence.is_finished:
                    yield asked[sequence], sequence


class GgufPredictor:
    def __init__(self, model: GgufModel, name: str = "", threads: int | None = None) -> None:
        self.model = model
        self._threads = threads
        file = model.file
        self.name = name or file.path.name
        self.context = model.hparams.trained_context
        self.seen = seen_records(file)
        self.bytes = file.size
        self.parameters = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
        self.generator = EngineGenerator(model, lambda: model, "as stored", threads)

    @property
    def tokens(self) -> list[str]:
        return GgufTokenizer(self.model.file).used_tokens

    @cached_property
    def row_maker(self) -> RowMaker:
        return RowMaker(GgufTokenizer(self.model.file), self.context, self.model.hparams.vocabulary)

    @property
    def identity(self) -> str:
        return self.generator.identity

    def predict(
        self, rows: Sequence[Row], label: str, work: Path, states: Floats | None = None
    ) -> Iterator[Prediction]:
        engine = Engine(self.model, self._threads, max(len(row.ids) for row in rows))

        def scored_states() -> Iterator[Floats]:
            steps = progress(rows, f"Scoring {label}")
            for first in range(0, len(rows), SORTED_ROWS):
                some = rows[first : first + SORTED_ROWS]
                found = {}
                for row, _ in zip(sorted(some, key=lambda row: row.ids), steps, strict=False):
                    found[row] = _scored_states(engine, row)
                for row in some:
                    yield from found[row]
            list(steps)  # which closes the bar

        remaining = scored_states() if states is None else iter(states)
        while len(block := np.array(list(itertools.islice(remaining, BLOCK)))):
            yield prediction_of(engine.logits(block), block)
