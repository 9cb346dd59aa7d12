"""`trimtab shrink`."""

import os
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trimtab.commands.measure import measure, streamed
from trimtab.commands.shrink import CutResult, PlanResult, ShrinkOptions, ShrinkResult
from trimtab.data.files import read_data
from trimtab.data.rows import Row, digest
from trimtab.data.splits import (
    FEWEST_GATE_RECORDS,
    Calibration,
    calibration_rows,
    heldout_rows,
    prompt_rows,
    split_records,
)
from trimtab.decider.head import HEAD
from trimtab.errors import InputError
from trimtab.evaluate.report import LayerView, render_report
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import scratch, state_budget, workspace
from trimtab.models.provenance import seen_records
from trimtab.outputs import check_free, publish, publish_text
from trimtab.paths import file_sha256
from trimtab.prune.assembly import write_model
from trimtab.prune.budget import token_budget, working_bytes
from trimtab.prune.cut import KeptLayer
from trimtab.prune.observations import Observations
from trimtab.prune.pruner import Pruner
from trimtab.prune.reap import check_reference, open_observations
from trimtab.prune.record import write_card, write_record, write_selection
from trimtab.prune.target import read_target
from trimtab.terminal import note

FEWEST_GATE_TOKENS = 512
GATE_SHARE = 1 / 4  # of the calibration budget
REPORT = "report.html"
# These do not change the weights, or do so only through what `work_folder` puts in their place.
NOT_THE_JOB = {"model", "data", "holdout", "observations", "reference", "out", "state_memory", "generate", "device"}


def run(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult:
    job = _Shrink(options)
    if (job.source.folder / HEAD).exists():
        note("The pointer head would not fit the shrunk model, and is left out; run `trimtab decide train` afterwards.")
    with ranks.joined(job.model.device), job.work_folder() as work:
        pruner = job.pruner(work)
        planned = job.plan(pruner)
        if job.out is None:
            return planned
        note(f"Plan: {planned.plan.describe()}")
        folder = work / "unfinished"
        kept, in_full = write_model(pruner, planned.plan, folder, job.target.most_bytes)
        if ranks.rank():
            return planned
        result, report = job.measure(folder, planned, _views(pruner.observations, kept))
        if isinstance(result, ShrinkResult) and result.passed is False:
            result.report = str(publish_text(report, job.out.with_name(f"{job.out.name}-{REPORT}")))
            return result
        if report:
            (folder / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
        write_record(folder, job.source, options, job.datasets, sorted(job.seen), in_full, result)
        write_selection(folder, job.source, options, planned.plan, kept, job.target.space.narrowable)
        write_card(folder, pruner.checkpoint, result)
        result.out = str(publish(folder, job.out))
    if isinstance(result, ShrinkResult):
        result.report = str(Path(result.out, REPORT))
    return result


class _Shrink:
    """Making one reads every input, and refuses all that can be refused before long work."""

    def __init__(self, options: ShrinkOptions) -> None:
        self.started, self.options, self.repair = time.monotonic(), options, not options.no_repair
        self.out = None if options.dry_run else options.out
        if options.out:
            check_free(options.out)
        self.datasets = {flag: read_data(getattr(options, flag), options.field) for flag in ("data", "holdout")}
        self.model = open_model(options.model, options.device)
        checkpoint, self.source = self.model.checkpoint, self.model.checkpoint.source
        if self.out:
            check_free(self.out, self.source.folder)
        self.saved = open_observations(options.observations, checkpoint) if options.observations else None
        self.target = read_target(options, checkpoint, self.saved)
        self.reference = open_model(options.reference, "cpu").checkpoint if options.reference else None
        # The keys of the records that this or an earlier calibration saw.
        self.seen = seen_records(self.source).union(self.saved.origin.calibration_records if self.saved else ())
        self.calibration, self.heldout_rows, self.prompts = Calibration([], []), list[Row](), list[Row]()
        if options.data or options.holdout:
            self._make_rows()

    def work_folder(self) -> AbstractContextManager[Path]:
        options, budget = self.options, state_budget(self.options.state_memory, self.model.device)
        if self.out is None:
            return scratch(budget)
        job = [options.model_dump(mode="json", exclude=NOT_THE_JOB), self.calibration.digest, digest(self.heldout_rows)]
        job += [str(self.model.layerwise.dtype), file_sha256(options.observations) if options.observations else ""]
        working = working_bytes(self.model.checkpoint, self.calibration.tokens // ranks.count(), self.repair)
        needed = working * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + (0 if ranks.rank() else self.target.most_bytes)
        return workspace(self.out, self.source, job, budget, needed)

    def pruner(self, work: Path) -> Pruner:
        space, scores = self.target.space, self.target.scores
        return Pruner(self.model.layerwise, space, self.calibration, scores, self.repair, Journal(work), self.saved)

    def plan(self, pruner: Pruner) -> PlanResult:
        plan = self.target.plan(pruner)
        if self.reference:
            check_reference(
                pruner.checkpoint, self.reference, [pruner.select(plan, index) for index in plan.kept_layers]
            )
            note(f"Every layer keeps the same experts as {self.options.reference}.")
        tokens = self.saved.origin.calibration_tokens if self.saved and not self.repair else self.calibration.tokens
        return PlanResult(
            plan=plan, parameters_kept=plan.parameters / plan.parameters_original, calibration_tokens=tokens
        )

    def measure(
        self, folder: Path, planned: PlanResult, views: list[LayerView]
    ) -> tuple[ShrinkResult | CutResult, str]:
        """Check the written model against its config and, if there is text, gate it. Returns the report too."""
        written = open_model(str(folder), self.options.device)
        written.checkpoint.check()
        so_far: dict[str, Any] = dict(planned, out=None, seconds_before_gate=time.monotonic() - self.started)
        if not self.heldout_rows:
            return CutResult(**so_far), ""
        gated, passages = measure(
            self.model, streamed(written), self.heldout_rows, self.prompts, self.options, folder.parent
        )
        result = ShrinkResult(**so_far, **dict(gated))
        return result, render_report(
            f"{self.source.public_name}, shrunk", planned.plan.describe(), result, passages, views
        )

    def _make_rows(self) -> None:
        splits, maker = split_records(self.datasets["data"], self.datasets["holdout"]), self.model.row_maker
        budget = token_budget(self.options.tokens, self.model)
        if self.options.data:
            self.calibration = calibration_rows(splits, maker, budget)
        choosing = {row.record for row in self.calibration.validation if any(row.scored)}
        if self.options.searches and not self.target.budget and len(choosing) < FEWEST_GATE_RECORDS:
            raise InputError(
                "--max-kl alone needs several records to choose on, and an eighth of the tokens holds only one; "
                "raise --tokens, or give more records."
            )
        self.seen.update(self.calibration.records)
        self.heldout_rows = heldout_rows(
            splits.test, self.seen, maker, max(FEWEST_GATE_TOKENS, int(budget * GATE_SHARE))
        )
        self.prompts = prompt_rows(splits.test, self.seen, maker, self.options.generate)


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
