"""`trimtab shrink`."""

import os
import time
from dataclasses import dataclass, field

from trimtab.commands.gate import measure
from trimtab.commands.inputs import Model, open_model, open_observations, token_budget, working_bytes
from trimtab.commands.options import ShrinkOptions
from trimtab.commands.record import seen_records, write_card, write_record, write_selection
from trimtab.commands.results import CutResult, PlanResult, ShrinkResult
from trimtab.commands.target import read_target
from trimtab.commands.workspace import scratch, state_budget, workspace
from trimtab.corpus.files import Dataset, file_sha256, read_data
from trimtab.corpus.rows import Row, digest
from trimtab.corpus.splits import Calibration, calibration_rows, deal, gate_rows, prompt_rows
from trimtab.outputs import check_free, publish, publish_text
from trimtab.parity.report import LayerView, render_report
from trimtab.stream import ranks
from trimtab.stream.journal import Journal
from trimtab.surgery.assembly import write_model
from trimtab.surgery.cut import KeptLayer
from trimtab.surgery.observations import Observations
from trimtab.surgery.reap import check_reference
from trimtab.surgery.surgeon import Surgeon
from trimtab.terminal import note

FEWEST_GATE_TOKENS = 512
GATE_SHARE = 1 / 4  # of the calibration budget
REPORT = "report.html"
# These do not change the weights, or do so only through what `run` puts in their place.
NOT_THE_JOB = {"model", "data", "holdout", "observations", "reference", "out", "state_memory", "generate", "device"}


@dataclass(frozen=True)
class _Rows:
    seen: set[str]  # the keys of the records that this or an earlier calibration saw
    calibration: Calibration = field(default_factory=lambda: Calibration([], []))
    gate: list[Row] = field(default_factory=list)
    prompts: list[Row] = field(default_factory=list)


def run(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult:
    started, out, repair = time.monotonic(), None if options.dry_run else options.out, not options.no_repair
    if options.out:
        check_free(options.out)
    datasets = {flag: read_data(getattr(options, flag), options.field) for flag in ("data", "holdout")}
    model = open_model(options.model, options.device)
    checkpoint, source = model.checkpoint, model.checkpoint.source
    if out:
        check_free(out, source.folder)
    saved = open_observations(options.observations, checkpoint) if options.observations else None
    target = read_target(options, checkpoint, saved)
    reference = open_model(options.reference, "cpu").checkpoint if options.reference else None
    rows = _rows(options, model, datasets, saved)
    tokens = saved.origin.calibration_tokens if saved and not repair else rows.calibration.tokens

    stream, most_bytes, budget = model.stream, target.most_bytes, state_budget(options, model.device)
    job = [options.model_dump(mode="json", exclude=NOT_THE_JOB), rows.calibration.digest, digest(rows.gate)]
    job += [str(stream.dtype), file_sha256(options.observations) if options.observations else ""]
    with ranks.joined(model.device):
        first = ranks.rank() == 0
        working = working_bytes(checkpoint, rows.calibration.tokens // ranks.count(), repair) if rows.gate else 0
        needed = first * most_bytes + working * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        with workspace(out, source, job, budget, needed) if out else scratch(budget) as work:
            surgeon = Surgeon(stream, target.anatomy, rows.calibration, target.scores, repair, Journal(work), saved)
            plan = target.plan(surgeon)
            if reference:
                check_reference(checkpoint, reference, [surgeon.select(plan, index) for index in plan.kept_layers])
                note(f"Every layer keeps the same experts as {options.reference}.")
            share = plan.parameters / plan.parameters_original
            planned = PlanResult(plan=plan, parameters_kept=share, calibration_tokens=tokens)
            if out is None:
                return planned
            note(f"Plan: {plan.describe()}")
            folder = work / "unfinished"
            kept, in_full = write_model(surgeon, plan, folder, most_bytes)
            if not first:
                return planned

            written, seconds = open_model(str(folder), options.device), time.monotonic() - started
            written.checkpoint.check()
            result: ShrinkResult | CutResult = CutResult(**dict(planned), out=None, seconds_before_gate=seconds)
            if rows.gate:
                gated, passages = measure(model, written, rows.gate, rows.prompts, options, work)
                result = ShrinkResult(**dict(planned), **dict(gated), out=None, seconds_before_gate=seconds)
                views = _views(surgeon.observations, kept)
                report = render_report(f"{source.public_name}, shrunk", plan.describe(), result, passages, views)
                if result.passed is False:
                    result.report = str(publish_text(report, out.with_name(f"{out.name}-{REPORT}")))
                    return result
                (folder / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
            write_record(folder, source, options, datasets, sorted(rows.seen), in_full, result)
            write_selection(folder, source, options, plan, kept, target.anatomy.narrowable)
            write_card(folder, checkpoint, result)
            result.out = str(published := publish(folder, out))
    if isinstance(result, ShrinkResult):
        result.report = str(published / REPORT)
    return result


def _rows(
    options: ShrinkOptions, model: Model, datasets: dict[str, list[Dataset]], saved: Observations | None
) -> _Rows:
    seen = seen_records(model.checkpoint.source).union(saved.origin.calibration_records if saved else ())
    if not (options.data or options.holdout):
        return _Rows(seen)
    parts, budget, maker = deal(datasets["data"], datasets["holdout"]), token_budget(options, model), model.row_maker
    calibration = calibration_rows(parts, maker, budget) if options.data else Calibration([], [])
    seen.update(calibration.records)
    gate = gate_rows(parts["gate"], seen, maker, max(FEWEST_GATE_TOKENS, int(budget * GATE_SHARE)))
    return _Rows(seen, calibration, gate, prompt_rows(parts["gate"], seen, maker, options.generate))


def _views(observations: Observations, kept: list[KeptLayer]) -> list[LayerView]:
    by_index = {layer.layer: layer for layer in kept}
    views = []
    for index, statistics in enumerate(observations.layers):
        layer = by_index.get(index, KeptLayer(layer=index, experts=[]))
        saliency = statistics["expert_saliency_sum"].tolist() if "expert_saliency_sum" in statistics else []
        views.append(
            LayerView(
                kept=index in by_index,
                influence=float(statistics["influence"]) if "influence" in statistics else None,
                expert_saliency=saliency,
                kept_experts=range(len(saliency)) if layer.experts is None else layer.experts,
                error_before=layer.error_before,
                error_after=layer.error_after,
            )
        )
    return views
