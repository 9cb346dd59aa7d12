"""`trimtab shrink`."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from trimtab.checkpoint.layout import Tensors
from trimtab.checkpoint.writer import write_config, write_weights
from trimtab.commands.gate import measure
from trimtab.commands.inputs import open_model, token_budget
from trimtab.commands.options import ShrinkOptions
from trimtab.commands.record import seen_records, write_card, write_record
from trimtab.commands.results import PlanResult, ShrinkResult
from trimtab.commands.target import read_target
from trimtab.corpus.files import read_data
from trimtab.corpus.splits import calibration_rows, deal, gate_rows, prompt_rows
from trimtab.outputs import check_free, publish, publish_text, staging
from trimtab.parity.report import LayerView, render_report
from trimtab.surgery.cut import KeptLayer
from trimtab.surgery.observations import Observations, load_observations
from trimtab.surgery.plan import Plan
from trimtab.surgery.surgeon import Surgeon
from trimtab.terminal import note

FEWEST_GATE_TOKENS = 512
GATE_SHARE = 1 / 4  # of the calibration budget
REPORT = "report.html"


def run(options: ShrinkOptions) -> ShrinkResult | PlanResult:
    started = time.monotonic()
    out = None if options.dry_run else options.out
    if options.out:
        check_free(options.out)
    datasets = {"data": read_data(options.data), "holdout": read_data(options.holdout)}
    model = open_model(options.model, options.device)
    checkpoint = model.checkpoint
    target = read_target(options, checkpoint)
    parts, budget = deal(datasets["data"], datasets["holdout"]), token_budget(options, model)
    calibration = calibration_rows(parts, model.row_maker, budget)
    saved = load_observations(options.observations, checkpoint.source) if options.observations else None
    tokens = saved.origin.calibration_tokens if saved and options.no_repair else calibration.tokens
    seen = seen_records(checkpoint.source).union(calibration.records, saved.origin.calibration_records if saved else ())
    rows = gate_rows(parts["gate"], seen, model.row_maker, max(FEWEST_GATE_TOKENS, int(budget * GATE_SHARE)))
    prompts = prompt_rows(parts["gate"], seen, model.row_maker, options.generate)
    if out:
        check_free(out, checkpoint.source.folder, bytes_needed=target.most_parameters * checkpoint.dtype.itemsize)

    with staging(out or Path(tempfile.gettempdir(), "trimtab")) as folder:
        repair = not options.no_repair
        surgeon = Surgeon(model.stream, target.anatomy, calibration, target.scores, repair, folder.parent, saved)
        plan = surgeon.plan(target.choose(surgeon))
        planned = PlanResult(
            plan=plan, parameters_kept=plan.parameters / plan.parameters_original, calibration_tokens=tokens
        )
        if out is None:
            return planned
        note(f"Plan: {plan.describe()}")
        kept = _write_model(surgeon, plan, folder)
        seconds = time.monotonic() - started

        gated, passages = measure(model, open_model(str(folder), options.device), rows, prompts, options)
        result = ShrinkResult(**dict(planned), **dict(gated), out=None, seconds_before_gate=seconds)
        title = f"{checkpoint.source.public_name}, shrunk"
        report = render_report(title, plan.describe(), result, passages, _views(surgeon.observations, kept))
        if result.passed is False:
            result.report = str(publish_text(report, out.with_name(f"{out.name}-{REPORT}")))
            return result
        (folder / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
        write_record(folder, checkpoint.source, options, datasets, sorted(seen), kept, result)
        write_card(folder, checkpoint.source, result)
        published = publish(folder, out)
    result.out, result.report = str(published), str(published / REPORT)
    return result


def _write_model(surgeon: Surgeon, plan: Plan, folder: Path) -> list[KeptLayer]:
    kept = []

    def layers() -> Iterator[tuple[int, Tensors]]:
        for layer in surgeon.layers(plan):
            kept.append(layer.kept)
            yield layer.kept.layer, layer.tensors

    folder.mkdir()
    write_weights(surgeon.stream.checkpoint, layers(), folder)
    write_config(surgeon.stream.checkpoint.source, surgeon.config(plan), folder)
    return kept


def _views(observations: Observations, kept: list[KeptLayer]) -> list[LayerView]:
    by_index = {layer.layer: layer for layer in kept}
    views = []
    for index, statistics in enumerate(observations.layers):
        layer = by_index.get(index, KeptLayer(layer=index, experts=[]))
        saliency = statistics["expert_saliency_sum"].tolist() if "expert_saliency_sum" in statistics else []
        views.append(
            LayerView(
                kept=index in by_index,
                influence=float(statistics["influence"]),
                expert_saliency=saliency,
                kept_experts=range(len(saliency)) if layer.experts is None else layer.experts,
                error_before=layer.error_before,
                error_after=layer.error_after,
            )
        )
    return views
