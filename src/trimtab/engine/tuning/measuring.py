"""Measures shortcuts against the exact engine. A row's text is fed as if the model had generated it."""

import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker
from trimtab.engine.model import Engine, Floats
from trimtab.engine.predictor import prediction_of
from trimtab.engine.shortcuts import Shortcuts, Tally
from trimtab.evaluate.compare import Scores, compare
from trimtab.evaluate.figures import Figures, summarize
from trimtab.evaluate.predictor import Prediction
from trimtab.terminal import counted
from trimtab.text.gguf_tokenizer import GgufTokenizer

LONGEST_ROW = 320  # so that a small budget still sees several records
PROMPT_TOKENS = 32  # of running text. A chat's prompt is what comes before its answer
TURN = 4  # tokens that each side decodes before the other does, since a machine's speed drifts


class Sample(NamedTuple):
    """`row.scored` marks the tokens that are predicted from generated positions."""

    row: Row
    prompt: Sequence[int]
    generated: Sequence[int]


def samples_of(records: Iterable[Record], tokenizer: GgufTokenizer, context: int, tokens: int) -> list[Sample]:
    samples, maker = [], RowMaker(tokenizer, max(2, min(context, LONGEST_ROW)), len(tokenizer.tokens))
    for row in maker.take(records, tokens, scored_only=True):
        start = max(row.scored.index(True), min(PROMPT_TOKENS, len(row.ids) // 2) if row.scored[1] else 0)
        if generated := row.ids[start:-1]:
            scored = tuple(place > start for place in range(len(row.ids)))
            samples.append(Sample(replace(row, scored=scored), row.ids[:start], generated))
    return samples


def tally_of(engine: Engine, samples: Sequence[Sample], shortcuts: Shortcuts | None = None) -> Tally:
    tally = Tally(engine.hparams.depth)
    for sample in counted(samples, "Counting", f"/{len(samples)} rows"):
        _read_prompt(engine, sample)
        engine.feed(sample.generated, shortcuts, tally)
    return tally


def losses(engine: Engine, samples: Sequence[Sample], candidates: Sequence[Shortcuts]) -> list[Figures]:
    """In batches, which give the bits that decoding does."""
    scored: list[list[tuple[Row, Scores]]] = [[] for _ in candidates]
    for number, sample in enumerate(samples, 1):
        exact = _exact(engine, sample)
        label = f"Scoring row {number}/{len(samples)}"
        for shortcuts, found in counted(zip(candidates, scored, strict=True), label, f"/{len(candidates)} settings"):
            engine.cache.rewind(len(sample.prompt))
            states = engine.feed(sample.generated, shortcuts) if shortcuts.changes_states else exact.states
            found.append(_scored(sample, exact, prediction_of(engine.logits(states, shortcuts), states)))
    return list(map(summarize, scored))


def speedup(engine: Engine, samples: Sequence[Sample], shortcuts: Shortcuts, tokens: int) -> float:
    ratios: list[float] = []
    for sample in samples:
        if (left := tokens - TURN * len(ratios)) > 0:
            _read_prompt(engine, sample)
            ratios += _race(engine, sample.generated[:left], shortcuts)[0]
    return statistics.median(ratios)


def decoded(engine: Engine, samples: Sequence[Sample], shortcuts: Shortcuts) -> tuple[Figures, float]:
    """The loss and the speed-up, a token at a time."""
    scored, ratios = [], []
    for sample in counted(samples, "Decoding", f"/{len(samples)} rows"):
        exact = _exact(engine, sample)
        engine.cache.rewind(len(sample.prompt))
        row_ratios, actual = _race(engine, sample.generated, shortcuts)
        ratios += row_ratios
        scored.append(_scored(sample, exact, prediction_of(*map(np.concatenate, zip(*actual, strict=True)))))
    return summarize(scored), statistics.median(ratios)


def _read_prompt(engine: Engine, sample: Sample) -> None:
    engine.feed(engine.cache.rewind_for(sample.prompt))


def _exact(engine: Engine, sample: Sample) -> Prediction:
    _read_prompt(engine, sample)
    states = engine.feed(sample.generated)
    return prediction_of(engine.logits(states), states)


def _scored(sample: Sample, exact: Prediction, actual: Prediction) -> tuple[Row, Scores]:
    return sample.row, compare([exact], [actual], [sample.row])[0]


def _race(
    engine: Engine, tokens: Sequence[int], shortcuts: Shortcuts
) -> tuple[list[float], list[tuple[Floats, Floats]]]:
    """Each turn's exact time over its time with the shortcuts; and each token's logits and state with them."""
    ratios, results = [], []
    for first in range(0, len(tokens), TURN):
        start, seconds = len(engine.cache), [0.0, 0.0]
        for number, side in enumerate((None, shortcuts)):
            engine.cache.rewind(start)
            for token in tokens[first : first + TURN]:
                started = time.perf_counter()
                logits = engine.logits(state := engine.feed([token], side), side)
                seconds[number] += time.perf_counter() - started
                if side:  # a copy, or this side alone would be timed on fresh pages
                    results.append((logits.copy(), state))
        ratios.append(seconds[0] / seconds[1])
    return ratios, results
