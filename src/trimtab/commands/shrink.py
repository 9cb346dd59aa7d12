"""`trimtab shrink`: prune a model to a target, repair it, and gate it on held-out records."""

import time
from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from trimtab.commands.gate import TASK_FLAGS, GatingOptions, criteria_of
from trimtab.data.files import read_data
from trimtab.data.splits import Calibration, Splits, calibration_rows, split_records
from trimtab.errors import InputError
from trimtab.evaluate.verdict import GateResult
from trimtab.options import DATA, FIELDS, CalibrationOptions
from trimtab.outputs import check_free, publish, publish_text
from trimtab.paths import file_sha256
from trimtab.prune.plan import Plan, Target
from trimtab.terminal import note
from trimtab.values import Amount, Location, Name, Names, Size

if TYPE_CHECKING:
    from trimtab.evaluate.gate import Gate
    from trimtab.evaluate.report import LayerView
    from trimtab.layerwise.loading import Model

FEWEST_GATE_TOKENS = 512
GATE_SHARE = 1 / 4  # of the calibration budget
REPORT = "report.html"
# These options name files, whose contents count in their place, or leave the weights as they are.
NOT_SETTINGS = {"model", "data", "holdout", "observations", "reference", "out", "state_memory", "generate", *TASK_FLAGS}


class ShrinkOptions(GatingOptions, CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Only a plain cut from --observations goes without.")
    out: Location | None = Field(default=None, description="The folder to write. Only a dry run goes without.")
    keep: Amount | None = Field(default=None, description="Parameters to keep, like 70%. trimtab chooses the mix.")
    size: Size | None = Field(
        default=None, description="The most that the weights may take, like 1.5GB. trimtab chooses the mix."
    )
    experts: Amount | None = Field(default=None, description="Experts to keep in each layer: a count or a share.")
    neurons: Amount | None = Field(default=None, description="Neurons to keep in each MLP or expert, likewise.")
    layers: Amount | None = Field(default=None, description="Layers to keep, likewise.")
    protect: Amount = Field(default="15%", description="Layers at each end that are never removed, likewise.")
    score: Names = Field(
        default=[], description="Rank one axis by another score, such as reap or block-influence. Repeats."
    )
    no_repair: bool = Field(default=False, description="Cut only: every kept weight keeps its value.")
    observations: Location | None = Field(
        default=None, description="Reuse a file that `trimtab observe` or REAP wrote."
    )
    reference: Name | None = Field(
        default=None, description="A checkpoint that REAP pruned, which must keep the same experts."
    )
    balance_groups: bool = Field(default=False, description="Apply REAP's scores within each routing group.")
    pad_to: int | None = Field(default=None, ge=1, description="Add experts that no token can reach, up to this count.")
    keep_mtp: bool = Field(
        default=False, description="Cut the multi-token prediction head to match, instead of dropping it."
    )
    dry_run: bool = Field(default=False, description="Print the plan and write nothing.")

    @property
    def searches(self) -> bool:
        """Return whether trimtab chooses the shape."""
        return bool(self.keep or self.size) or not (self.experts or self.neurons or self.layers)

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.keep and self.size:
            raise InputError("--keep and --size both set the size; give one of them.")
        if not (self.keep or self.size or self.experts or self.neurons or self.layers) and self.max_kl is None:
            raise InputError("There is no target; give --keep, --size, --experts, --neurons, --layers or --max-kl.")
        if (self.pad_to or self.reference) and (self.searches or not self.experts):
            raise InputError("--pad-to and --reference need a fixed shape; give --experts, and no --keep or --size.")
        if self.reference and self.layers:
            raise InputError("--reference compares every layer, so none can go; leave --layers out.")
        if not self.data and not (self.observations and self.no_repair and not self.searches):
            raise InputError(
                "--data is missing; only a cut of named counts, with --observations and --no-repair, goes without."
            )
        if not (self.data or self.holdout):
            unused = ("max_kl", "generate", "tokens", *FIELDS, *TASK_FLAGS)
            self.reject_if_set(*unused, because="There is no text without --data or --holdout")
        if self.out is None and not self.dry_run:
            raise InputError("--out is missing; name the folder to write.")
        return self


class PlanResult(BaseModel):
    """A dry run stops at the plan."""

    plan: Plan
    parameters_kept: float  # as a share of the original's
    calibration_tokens: int


class CutResult(PlanResult):
    """A cut from saved observations has no data to gate on, so its figures are null."""

    out: str | None
    seconds_before_gate: float
    kl: None = None
    top1: None = None
    tokens: int = 0
    passed: None = None


class ShrinkResult(PlanResult, GateResult):
    out: str | None  # None when the gate failed, and no model was published
    seconds_before_gate: float


class _Rows(NamedTuple):
    calibration: Calibration
    seen: set[str]  # the keys of the records that this or an earlier calibration saw
    gate: "Gate | None"


def shrink(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult:
    """Cut a model, repair it, measure it on held-out records, and publish it unless the gate fails.

    A dry run stops at the plan, and returns a `PlanResult`, as does every rank of a `torchrun` but the first. A cut
    with no data has no gate, and returns a `CutResult`.
    """
    from trimtab.decider.head import HEAD
    from trimtab.layerwise import ranks
    from trimtab.layerwise.journal import Journal
    from trimtab.layerwise.loading import open_model
    from trimtab.prune.assembly import write_model
    from trimtab.prune.constraints import resolve_target
    from trimtab.prune.pruner import Pruner
    from trimtab.prune.reap import open_observations
    from trimtab.prune.record import Inputs, layer_views, write_records

    # Read every input, and refuse what can be refused before any long work.
    started, out = time.monotonic(), None if options.dry_run else options.out
    if options.out:
        check_free(options.out)
    data, holdout = read_data(options.data, options.columns), read_data(options.holdout, options.columns)
    model = open_model(options.model, options.device)
    checkpoint = model.checkpoint
    if out:
        check_free(out, checkpoint.source.folder)
    saved = open_observations(options.observations, checkpoint) if options.observations else None
    target = Target(**{field.name: getattr(options, field.name) for field in fields(Target)})
    constraints = resolve_target(target, checkpoint, saved, has_data=bool(data))
    reference = open_model(options.reference, "cpu").checkpoint if options.reference else None
    rows = _make_rows(options, model, split_records(data, holdout), saved.origin.calibration_records if saved else [])
    constraints.check_validation(rows.calibration.validation)
    if (checkpoint.source.folder / HEAD).exists():
        note("The pointer head would not fit the shrunk model, and is left out; run `trimtab decide train` afterwards.")

    with ranks.joined(model.device), _workspace(options, model, rows, constraints.most_bytes) as work:
        # Measure and plan.
        pruner = Pruner(model.layerwise, constraints, rows.calibration, Journal(work), saved)
        plan = pruner.plan(reference)
        tokens = saved.origin.calibration_tokens if saved and options.no_repair else rows.calibration.tokens
        planned = PlanResult(plan=plan, parameters_kept=plan.share_kept, calibration_tokens=tokens)
        if out is None:
            return planned

        # Cut, repair and write, a layer at a time.
        note(f"Plan: {plan.describe()}")
        kept, kept_in_full = write_model(pruner, plan, folder := work / "unfinished")
        if ranks.rank():
            return planned
        open_model(str(folder), options.device).checkpoint.check()
        cut = CutResult(**dict(planned), out=None, seconds_before_gate=time.monotonic() - started)

        # Gate, and publish unless that fails.
        views = layer_views(pruner.observations, kept)
        gated = _gate(rows.gate, folder, out, options.device, cut, views) if rows.gate else None
        if gated and gated.passed is False:
            return gated
        settings = options.model_dump(mode="json", exclude=NOT_SETTINGS | {"dry_run"})
        inputs = Inputs(data, holdout, options.observations, settings, tokens, rows.seen)
        write_records(folder, checkpoint, inputs, plan, kept, kept_in_full, gated)
        out = publish(folder, out)
    if gated:
        return gated.model_copy(update={"out": str(out), "report": str(out / REPORT)})
    return cut.model_copy(update={"out": str(out)})


def _make_rows(options: ShrinkOptions, model: "Model", splits: Splits, observed: list[str]) -> _Rows:
    """Tokenize the splits. The gate gets no record that a calibration saw, nor one whose key is in `observed`."""
    from trimtab.commands.predictors import checkpoint_predictor
    from trimtab.evaluate.answers import answering_maker
    from trimtab.evaluate.gate import Gate
    from trimtab.prune.budget import token_budget

    original, budget = checkpoint_predictor(model), token_budget(options.tokens, model)
    original.seen.update(observed)
    gate, calibration = None, Calibration([], [])
    if options.data or options.holdout:
        gate = Gate(original, splits.test, criteria_of(options, max(FEWEST_GATE_TOKENS, int(budget * GATE_SHARE))))
    if options.data:
        calibration = calibration_rows(splits, answering_maker(original, options.max_tokens), budget)
    return _Rows(calibration, original.seen.union(calibration.records), gate)


def _workspace(options: ShrinkOptions, model: "Model", rows: _Rows, model_bytes: int) -> AbstractContextManager[Path]:
    """Return the folder to work in, which only the same job resumes from. A dry run's is temporary."""
    from trimtab.layerwise.workspace import scratch, state_budget, workspace
    from trimtab.prune.budget import disk_bytes

    budget = state_budget(options.state_memory, model.device)
    if options.dry_run or options.out is None:
        return scratch(budget)
    job: list[object] = [options.model_dump(mode="json", exclude=NOT_SETTINGS | {"device"}), str(model.layerwise.dtype)]
    job += [rows.calibration.digest, options.observations and file_sha256(options.observations)]
    needed = disk_bytes(model.checkpoint, rows.calibration.tokens, not options.no_repair, model_bytes)
    return workspace(options.out, model.checkpoint.source, job, budget, needed)


def _gate(gate: "Gate", folder: Path, out: Path, device: str, cut: CutResult, views: "list[LayerView]") -> ShrinkResult:
    """Measure the model in `folder` against the original. The report goes into it, or beside `out` if it fails."""
    from trimtab.commands.predictors import checkpoint_predictor
    from trimtab.evaluate.report import render_report
    from trimtab.layerwise.loading import open_model

    candidate = checkpoint_predictor(open_model(str(folder), device), name="The shrunk model", work=folder.parent)
    gated, evidence = gate.measure(candidate, folder.parent)
    result = ShrinkResult(**dict(cut) | dict(gated))
    report = render_report(f"{gate.original.name}, shrunk", cut.plan.describe(), result, evidence, views)
    if result.passed is False:
        result.report = str(publish_text(report, out.with_name(f"{out.name}-{REPORT}")))
    else:
        (folder / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
    return result
