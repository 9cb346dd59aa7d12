"""Calibrates the lossy techniques, and measures them against the exact engine.

A row's text is fed as if the model had generated it.
"""

import itertools
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker
from trimtab.engine.lossy import LossyThresholds, Tally, skippable
from trimtab.engine.lossy_config import LayerCalibration, LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.predictor import prediction_of
from trimtab.errors import InputError
from trimtab.evaluate.compare import Scores, compare
from trimtab.evaluate.figures import Figures, summarize
from trimtab.evaluate.predictor import Prediction
from trimtab.system.progress import counted
from trimtab.system.terminal import note

LONGEST_ROW = 320  # of a text or an answer, so that a small budget still sees several records
PROMPT_TOKENS = 32  # of running text. A chat's prompt is what comes before its answer
TURN = 4  # tokens that each side decodes before the other does, since a machine's speed drifts
LOSS_TOKENS = 256  # on which skipping each layer is measured


class TuningSample(NamedTuple):
    """A row as a prompt and an answer. `row.scored` marks the tokens that generated positions predict."""

    row: Row
    prompt: Sequence[int]
    generated: Sequence[int]


def samples_of(records: Iterable[Record], maker: RowMaker, tokens: int) -> list[TuningSample]:
    samples = []
    maker = replace(maker, context=max(2, maker.context), window=LONGEST_ROW)
    for whole in maker.take(records, tokens, scored_only=True):
        row = whole.head(whole.scored.index(True) + LONGEST_ROW)
        start = max(row.scored.index(True), min(PROMPT_TOKENS, len(row.ids) // 2) if row.scored[1] else 0)
        generated = row.ids[start:-1]
        if generated:
            scored = tuple(place > start for place in range(len(row.ids)))
            samples.append(TuningSample(replace(row, scored=scored), row.ids[:start], generated))
    return samples


def first_of(samples: Sequence[TuningSample], tokens: int) -> list[TuningSample]:
    """Return the samples that the first so many generated tokens are in."""
    before = itertools.accumulate((len(sample.generated) for sample in samples), initial=0)
    return [sample for sample, count in zip(samples, before, strict=False) if count < tokens]


def tally_of(engine: Engine, samples: Sequence[TuningSample], lossy: LossyThresholds | None = None) -> Tally:
    tally = Tally(engine.hparams.depth)
    for sample in counted(samples, "Counting", f"/{len(samples)} sequences"):
        engine.feed(engine.cache.rewind_for(sample.prompt))
        engine.feed(sample.generated, lossy, tally)
    return tally


def calibrate(engine: Engine, samples: Sequence[TuningSample], with_losses: bool) -> list[LayerCalibration]:
    """Return each layer's thresholds, and `with_losses` the KL of skipping that layer alone."""
    note("Calibrating thresholds")
    layers = tally_of(engine, samples).calibration()
    if not with_losses:
        return layers
    note("Measuring what each layer's skipping loses")
    without = {index: LossyThresholds(len(layers), LossyConfig(most_skipped=1)) for index in skippable(len(layers))}
    for index, lossy in without.items():
        lossy.layers[index].skip_below = math.inf
    for index, figures in zip(
        without, losses(engine, first_of(samples, LOSS_TOKENS), list(without.values())), strict=True
    ):
        if not math.isfinite(figures.kl):
            raise InputError("The model's logits are not finite, so it is damaged; download or export it again.")
        layers[index] = layers[index].model_copy(update={"loss": round(figures.kl, 6)})
    return layers


def losses(engine: Engine, samples: Sequence[TuningSample], candidates: Sequence[LossyThresholds]) -> list[Figures]:
    """Return each candidate's figures against the exact model. Batches give the bits that decoding does."""
    scored: list[list[tuple[Row, Scores]]] = [[] for _ in candidates]
    for number, sample in enumerate(samples, 1):
        exact = _exact(engine, sample)
        label = f"Scoring sequence {number}/{len(samples)}"
        for lossy, found in counted(zip(candidates, scored, strict=True), label, f"/{len(candidates)} settings"):
            engine.cache.rewind(len(sample.prompt))
            states = engine.feed(sample.generated, lossy) if lossy.changes_states else exact.states
            actual = prediction_of(engine.logits(states, lossy), states)
            found.append((sample.row, compare([exact], [actual], [sample.row])[0]))
    return list(map(summarize, scored))


def speedup(
    exact: Engine, engine: Engine, samples: Sequence[TuningSample], lossy: LossyThresholds, tokens: int
) -> float:
    """Return the median over turns of one engine's exact time over another's lossy time. They may be the same one."""
    ratios: list[float] = []
    for sample in first_of(samples, tokens):
        for each in {exact, engine}:
            each.feed(each.cache.rewind_for(sample.prompt))
        for first in range(0, min(len(sample.generated), tokens - TURN * len(ratios)), TURN):
            turn = sample.generated[first : first + TURN]
            start = len(sample.prompt) + first
            for each in {exact, engine}:
                each.cache.checkpoint()
            ratios.append(_seconds(exact, start, turn, None) / _seconds(engine, start, turn, lossy))
    return statistics.median(ratios)


def _exact(engine: Engine, sample: TuningSample) -> Prediction:
    engine.feed(engine.cache.rewind_for(sample.prompt))
    engine.cache.checkpoint()
    states = engine.feed(sample.generated)
    return prediction_of(engine.logits(states), states)


def _seconds(engine: Engine, start: int, tokens: Sequence[int], lossy: LossyThresholds | None) -> float:
    engine.cache.rewind(start)
    started = time.perf_counter()
    for token in tokens:
        engine.logits(engine.feed([token], lossy), lossy)
    return time.perf_counter() - started
