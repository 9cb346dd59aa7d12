"""The gate's result as one HTML page, with no script and nothing to fetch."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jinja2
import numpy as np

from trimtab.data.rows import Row
from trimtab.evaluate.accuracy import Attempt
from trimtab.evaluate.chart import LineChart, Series, line_chart
from trimtab.evaluate.compare import Scores
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import GateResult, as_rival, headline, meaning, negative_control_line, other_text, verdict
from trimtab.gguf.header import Gguf
from trimtab.gguf.presets import types_by_layer

WORST_PASSAGES = 5
DARKEST_KL = 4.0
CURVE_POINTS = 50


@dataclass(frozen=True)
class LayerView:
    """Holds what the report draws of one of the original's layers."""

    kept: bool
    influence: float | None  # REAP's observations have none
    expert_saliency: list[float]
    kept_experts: Sequence[int]
    error_before: float | None
    error_after: float | None


@dataclass(frozen=True)
class Passage:
    domain: str
    kl: float
    pieces: list[tuple[str, float | None]]  # text, and its KL if it was scored


class Evidence(NamedTuple):
    """Holds the user's text that the report quotes, which the result leaves out."""

    lost: list[Attempt]
    passages: list[Passage]


def worst_passages(scored_rows: Sequence[tuple[Row, Scores]], decode: Callable[[Sequence[int]], str]) -> list[Passage]:
    def loss(scores: Scores) -> float:
        return float(np.nan_to_num(scores["kl"].mean(), nan=math.inf))

    worst = sorted(scored_rows, key=lambda pair: -loss(pair[1]))[:WORST_PASSAGES]
    return [Passage(row.domain, scores["kl"].mean(), _pieces(row, scores, decode)) for row, scores in worst]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trimtab", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(shade=_shade, log=math.log, finite=lambda value: value if math.isfinite(value) else 0)
    return environment


def render_page(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def render_report(
    title: str,
    summary: str,
    result: GateResult,
    evidence: Evidence,
    layers: Sequence[LayerView] = (),
    file: Gguf | None = None,
    training: Training | None = None,
) -> str:
    return render_page(
        "evaluate/templates/report.html.jinja",
        title=title,
        summary=summary,
        result=result,
        verdict=verdict(result),
        meaning=meaning(result),
        negative_control=negative_control_line(result.red_arm),
        headline=headline(result),
        models=[as_rival(result), *result.rivals],
        lost=evidence.lost,
        passages=evidence.passages,
        layers=layers,
        types=file and types_by_layer({name: tensor.type for name, tensor in file.tensors.items()}),
        parts=file and file.bytes_by_part(),
        other_text=other_text(result),
        training=training,
        curves=training and _curves(training),
        darkest=DARKEST_KL,
    )


def _curves(training: Training) -> LineChart:
    """Return the loss curves. The train loss is a mean over each run of steps, since one batch's is noisy."""
    losses, span = training.train_loss, math.ceil(training.planned_steps / CURVE_POINTS)
    runs = ((first, losses[first : first + span]) for first in range(0, len(losses), span))
    series = [
        Series("Train", [(first + len(run), sum(run) / len(run)) for first, run in runs]),
        Series("Validation", list(training.validation_loss.items())),
        Series("Kept", [(training.kept_step, training.validation_loss[training.kept_step])], "marks"),
    ]
    return line_chart(series, "steps", "loss in nats", y_format="{:.3g}")


def _shade(kl: float) -> float:
    return round(math.sqrt(kl / DARKEST_KL), 2) if kl < DARKEST_KL else 1


def _pieces(row: Row, scores: Scores, decode: Callable[[Sequence[int]], str]) -> list[tuple[str, float | None]]:
    """Split the row's text by token. Tokens that spell one character between them make one piece."""
    losses = iter(scores["kl"].tolist())
    by_token = [next(losses) if scored else None for scored in row.scored]
    whole = [end for end in range(1, len(row.ids)) if not decode(row.ids[max(0, end - 4) : end]).endswith("\ufffd")]
    pieces = []
    for before, (start, end) in zip([0, 0, *whole], itertools.pairwise([0, *whole, len(row.ids)]), strict=False):
        # Some tokenizers drop the space that opens a text, so each piece is decoded after the one before it.
        text = decode(row.ids[before:end])[len(decode(row.ids[before:start])) :]
        pieces.append((text, max((kl for kl in by_token[start:end] if kl is not None), default=None)))
    return pieces
