"""`trimtab shrink --to checkpoint`."""

import time
from pathlib import Path

from trimtab.commands.predictors import checkpoint_predictor
from trimtab.commands.shrink import CutResult, PlanResult, ShrinkOptions, ShrinkResult
from trimtab.commands.shrink.job import NOT_SETTINGS, Job
from trimtab.compress.timing import describe_time
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.report import LayerView, render_report
from trimtab.layerwise import ranks
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import keep_work
from trimtab.outputs import publish, publish_text
from trimtab.prune.assembly import write_model
from trimtab.prune.budget import disk_bytes
from trimtab.prune.record import Inputs, layer_views, write_records
from trimtab.terminal import note

REPORT = "report.html"


def shrink_to_checkpoint(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult:
    # Read every input, and refuse what can be refused before any long work.
    job = Job(options)
    reference = open_model(options.reference, "cpu").checkpoint if options.reference else None
    job.make_rows(job.splits)
    job.constraints.check_validation(job.calibration.validation)
    checkpoint, saved, out = job.checkpoint, job.saved, job.out
    needed = (
        disk_bytes(checkpoint, job.calibration.tokens, not options.no_repair, job.constraints.most_bytes) if out else 0
    )

    with ranks.joined(job.model.device), job.workspace(needed, set() if options.finds_size else {"max_kl"}) as work:
        # Measure and plan.
        pruner = job.pruner(work)
        if options.searches or (out and not (saved and options.no_repair)):
            note(describe_time(pruner, files=0))
        plan = pruner.plan(reference)
        tokens = saved.origin.calibration_tokens if saved and options.no_repair else job.calibration.tokens
        planned = PlanResult(plan=plan, parameters_kept=plan.share_kept, calibration_tokens=tokens)
        if out is None:
            return planned

        # Cut, repair and write, a layer at a time.
        note(f"Plan: {plan.describe()}")
        kept, kept_in_full = write_model(pruner, plan, folder := work / "unfinished")
        views = layer_views(pruner.observations, kept) if plan.cuts else []
        if ranks.rank():
            return planned
        open_model(str(folder), options.device).checkpoint.check()
        cut = CutResult(**dict(planned), out=None, seconds_before_gate=time.monotonic() - job.started)

        # Gate, and publish unless that fails.
        gated = _gate(job.gate, folder, out, options.device, cut, views) if job.gate else None
        if gated and gated.passed is False:
            if not options.finds_size:  # or another limit would give another model
                keep_work(work)
            return gated
        settings = options.model_dump(mode="json", exclude=NOT_SETTINGS | {"dry_run", "to"})
        inputs = Inputs(job.data, job.holdout, options.observations, settings, tokens, job.seen)
        write_records(folder, checkpoint, inputs, plan, kept, kept_in_full, gated)
        out = publish(folder, out)
    if gated:
        return gated.model_copy(update={"out": str(out), "report": str(out / REPORT)})
    return cut.model_copy(update={"out": str(out)})


def _gate(gate: Gate, folder: Path, out: Path, device: str, cut: CutResult, views: list[LayerView]) -> ShrinkResult:
    """Measure the model in `folder` against the original. The report goes into it, or beside `out` if it fails."""
    candidate = checkpoint_predictor(open_model(str(folder), device), name="The shrunk model", work=folder.parent)
    gated, evidence = gate.measure(candidate, folder.parent)
    result = ShrinkResult(**dict(cut) | dict(gated))
    report = render_report(f"{gate.original.name}, shrunk", cut.plan.describe(), result, evidence, views)
    if result.passed is False:
        result.report = str(publish_text(report, out.with_name(f"{out.name}-{REPORT}")))
    else:
        (folder / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
    return result
