"""Step 7: moves a model that passed into place, with its report, its card and its records."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from trimtab.evaluate.gate import Measured
from trimtab.evaluate.publishing import Draft, publish_if_passed
from trimtab.evaluate.report import LayerView, render_report
from trimtab.formats.gguf.header import read_gguf
from trimtab.pipeline.job import GatedModel, Outcome
from trimtab.pipeline.target import Finished
from trimtab.prune.observations import Observations
from trimtab.prune.plan import FrontierPoint
from trimtab.prune.removal import KeptLayer
from trimtab.system import outputs


def publish(finished: Finished, measured: Measured | None) -> Outcome:
    inputs, target, model, outcome = finished
    out = inputs.job.out
    assert out
    if measured is None:
        target.write_records(outcome.recipe, inputs, model, None)
        outcome = replace(outcome, out=outputs.publish(model.path, out))
    else:
        outcome = _publish_if_passed(finished, measured, out)
    if outcome.out:
        outcome.companions = target.publish_companions(outcome.recipe, inputs, outcome.out, outcome.gated)
    return outcome


def _publish_if_passed(finished: Finished, measured: Measured, out: Path) -> Outcome:
    inputs, target, model, outcome = finished
    job = inputs.job
    frontier = _scaled_to_measured(outcome.frontier, measured.result.kl)
    report = partial(
        render_report,
        title=f"{inputs.original.name}, {'shrunk' if job.pruning else 'quantized'}",
        summary=target.describe(outcome.recipe, inputs),
        layers=_layer_views(model.observations, model.kept) if model.observations else [],
        file=read_gguf(model.path) if job.format == "gguf" else None,
        training=outcome.training,
        frontier=frontier,
        estimated_kl=outcome.recipe.estimated_kl,
    )
    write_records = partial(target.write_records, outcome.recipe, inputs, model)
    draft = Draft(model.path, GatedModel(**dict(measured.result)), measured.examples, report, None, write_records)
    gated = publish_if_passed(draft, out, model.work, force=job.force, quotes_records=job.quotes_records)
    return replace(outcome, frontier=frontier, gated=gated, out=Path(gated.out) if gated.out else None)


def _scaled_to_measured(frontier: list[FrontierPoint], kl: float) -> list[FrontierPoint]:
    """Give the chosen point its measured KL, and multiply every estimate by what that one's was off by."""
    estimate = next((point.kl for point in frontier if point.chosen), 0)
    points = []
    for point in frontier:
        if point.chosen:
            points.append(point.model_copy(update={"kl": kl, "estimated": False}))
        elif not point.estimated:
            points.append(point)
        elif estimate > 0:
            points.append(point.model_copy(update={"kl": point.kl * kl / estimate}))
    return points


def _layer_views(observations: Observations, kept: list[KeptLayer]) -> list[LayerView]:
    """Return what the report draws of each of the original's layers."""
    by_index = {layer.layer: layer for layer in kept}
    views = []
    for index, statistics in enumerate(observations.layers):
        layer = by_index.get(index, KeptLayer(layer=index, experts=[]))
        influence = float(statistics["influence"]) if "influence" in statistics else None
        saliency = statistics["expert_saliency_sum"].tolist() if "expert_saliency_sum" in statistics else []
        experts = range(len(saliency)) if layer.experts is None else layer.experts
        views.append(LayerView(index in by_index, influence, saliency, experts, layer.error_before, layer.error_after))
    return views
