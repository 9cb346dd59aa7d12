"""The gate's result as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import jinja2
from pydantic import BaseModel

from trimtab.evaluate.accuracy import PartAccuracy
from trimtab.evaluate.chart import LineChart, Series, line_chart
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.result import GateResult, as_rival
from trimtab.evaluate.sizes import sizes_table, smallest_passing
from trimtab.evaluate.summary import comparison, kl_in_words, negative_control_line, plain_findings
from trimtab.evaluate.training import Training
from trimtab.formats.gguf.header import Gguf
from trimtab.formats.gguf.presets import types_by_layer

FEWEST_KEY_PROBLEMS = 5  # a rarer JSON key may be a record's own text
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
    result: GateResult,
    examples: Examples | None,
    title: str,
    summary: str,
    layers: Sequence[LayerView] = (),
    file: Gguf | None = None,
    training: Training | None = None,
    should_match: bool = True,
    frontier: Sequence[BaseModel] = (),
    estimated_kl: float | None = None,
) -> str:
    """Without `examples`, the page holds nothing of any one record, and numbers the domains."""
    domains = result.domains
    if examples is None:
        domains = {f"Domain {number}": figures for number, figures in enumerate(domains.values(), 1)}
    return render_page(
        "evaluate/templates/report.html.jinja",
        title=title,
        summary=summary,
        result=result,
        comparison=comparison(result),
        findings=plain_findings(result, should_match),
        task_parts=_task_parts(result, is_private=examples is not None),
        domains=domains,
        meaning=kl_in_words(result),
        negative_control=negative_control_line(result.red_arm),
        models=[as_rival(result), *result.rivals],
        examples=examples,
        layers=layers,
        frontier=frontier,
        estimated_kl=estimated_kl,
        types=file and types_by_layer({name: tensor.type for name, tensor in file.tensors.items()}),
        parts=file and file.bytes_by_part(),
        training=training,
        curves=training and _curves(training),
        darkest=DARKEST_KL,
    )


def render_sizes(results: Sequence[GateResult], title: str) -> str:
    points = [(result.bytes / 1e6, result.kl) for result in results if math.isfinite(result.kl)]
    return render_page(
        "evaluate/templates/sizes.html.jinja",
        title=title,
        headline=smallest_passing(results),
        table=sizes_table(results),
        chart=line_chart([Series("Files", points or [(0, 0)])], "MB", "KL", y_format="{:.3g}"),
        results=results,
    )


def _task_parts(result: GateResult, is_private: bool) -> dict[str, PartAccuracy]:
    """Return the accuracy by tool or by JSON key."""
    if not result.task:
        return {}
    keys = {key: part for key, part in result.task.keys.items() if is_private or part.problems >= FEWEST_KEY_PROBLEMS}
    return result.task.tools or keys


def _curves(training: Training) -> LineChart:
    """Return the loss curves. The train loss is a mean over each run of steps, since one batch's is noisy."""
    losses = training.train_loss
    span = math.ceil(training.planned_steps / CURVE_POINTS)
    runs = ((first, losses[first : first + span]) for first in range(0, len(losses), span))
    series = [
        Series("Train", [(first + len(run), sum(run) / len(run)) for first, run in runs]),
        Series("Validation", list(training.validation_loss.items())),
        Series("Kept", [(training.kept_step, training.validation_loss[training.kept_step])], "marks"),
    ]
    return line_chart(series, "steps", "loss in nats", y_format="{:.3g}")


def _shade(kl: float) -> float:
    return round(math.sqrt(kl / DARKEST_KL), 2) if kl < DARKEST_KL else 1
