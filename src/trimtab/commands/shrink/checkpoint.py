"""`trimtab shrink --to checkpoint`."""

import time
from functools import partial
from pathlib import Path

from trimtab.commands.publishing import CARD, Draft, gate_and_publish
from trimtab.commands.shrink import CutResult, PlanResult, ShrinkOptions, ShrinkResult
from trimtab.commands.shrink.job import NOT_SETTINGS, Job
from trimtab.compress.timing import announce_time
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.report import render_report
from trimtab.evaluate.verdict import InconclusiveResult
from trimtab.layerwise import ranks
from trimtab.layerwise.loading import open_model
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.prune.assembly import write_model
from trimtab.prune.budget import disk_bytes
from trimtab.prune.record import Inputs, checkpoint_card, layer_views, write_records
from trimtab.system.outputs import publish
from trimtab.system.terminal import note


def shrink_to_checkpoint(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult | InconclusiveResult:
    # Read every input, and refuse what can be refused before any long work.
    job = Job(options)
    reference = open_model(options.reference, "cpu").checkpoint if options.reference else None
    job.make_rows(job.splits)
    job.constraints.check_validation(job.calibration.validation)
    inconclusive = job.stop_early()
    if inconclusive:
        return inconclusive
    checkpoint = job.checkpoint
    saved = job.saved
    out = job.out
    needed = (
        disk_bytes(checkpoint, job.calibration.tokens, not options.no_repair, job.constraints.most_bytes) if out else 0
    )

    with ranks.joined(job.model.device), job.workspace(needed, set() if options.finds_size else {"max_kl"}) as work:
        # Measure and plan.
        pruner = job.pruner(work)
        if options.searches or (out and not (saved and options.no_repair)):
            announce_time(pruner, work, files=0)
        plan = pruner.plan(reference)
        tokens = saved.origin.calibration_tokens if saved and options.no_repair else job.calibration.tokens
        planned = PlanResult(plan=plan, parameters_kept=plan.share_kept, calibration_tokens=tokens)
        if out is None:
            return planned

        # Cut, repair and write, a layer at a time.
        note(f"Plan: {plan.describe()}")
        folder = work / "unfinished"
        kept, kept_in_full = write_model(pruner, plan, folder)
        views = layer_views(pruner.observations, kept) if plan.cuts else []
        if ranks.rank():
            return planned
        open_model(str(folder), options.device).checkpoint.check()
        cut = CutResult(**dict(planned), out=None, seconds_before_gate=time.monotonic() - job.started)

        settings = options.model_dump(mode="json", exclude=NOT_SETTINGS | {"dry_run", "to"})
        inputs = Inputs(job.data, job.holdout, options.observations, settings, tokens, job.seen)
        records = partial(write_records, folder, checkpoint, inputs, plan, kept, kept_in_full)
        card = partial(checkpoint_card, checkpoint, plan, tokens)
        if job.gate is None:
            records(None)
            (folder / CARD).write_text(card(None), encoding="utf-8")
            cut.out = str(publish(folder, out))
            return cut

        title = f"{job.original.name}, shrunk"
        draft = Draft(
            path=folder,
            gate=partial(_measure, job, job.gate, folder, cut),
            report=partial(render_report, title=title, summary=plan.describe(), layers=views),
            card=card,
            write_records=records,
        )
        return gate_and_publish(draft, out, options)


def _measure(job: Job, gate: Gate, folder: Path, cut: CutResult) -> tuple[ShrinkResult, Examples]:
    model = open_model(str(folder), job.options.device)
    measured = gate.measure_staged(checkpoint_predictor(model, name="The shrunk model", work=folder.parent), folder)
    measured.result.calibration_records = len(job.calibration.records)
    return ShrinkResult(**dict(cut) | dict(measured.result)), measured.examples
