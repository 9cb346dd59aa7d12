"""Step 1: opens the model, splits the records and tokenizes them. Bad input is refused here, before any long work."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from trimtab.data.calibration import keys_of
from trimtab.data.files import read_data
from trimtab.data.records import Record
from trimtab.data.splits import can_set_aside, set_aside, split_records
from trimtab.errors import InputError
from trimtab.evaluate.gate import Gate
from trimtab.layerwise.loading import Model, open_model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.pipeline.budget import gate_tokens, token_budget
from trimtab.pipeline.chosen_text import calibration_text, distillation_text
from trimtab.pipeline.constraints import Constraints, resolve_constraints
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Job, Pruning
from trimtab.pipeline.reap import open_observations
from trimtab.pipeline.runoff import runoff_gate
from trimtab.pipeline.target import Target
from trimtab.pipeline.targets.checkpoint import CheckpointTarget
from trimtab.pipeline.targets.gguf import GgufTarget
from trimtab.pipeline.targets.runtimes import CompressedTensorsTarget, MlxTarget
from trimtab.system.outputs import check_free
from trimtab.system.terminal import note

TARGETS: dict[str, Callable[[Job, Model, Constraints], Target]] = {
    "gguf": GgufTarget,
    "checkpoint": CheckpointTarget,
    "compressed-tensors": CompressedTensorsTarget,
    "mlx": MlxTarget,
}
VOCABULARY_TOKENS = 1_000_000  # of the data, in which --vocabulary looks for the tokens that occur


def prepare(job: Job) -> tuple[Inputs, Target]:
    outputs = [sized.out for sized in job.by_size() if sized.out]
    for out in outputs:
        check_free(out)
    model = open_model(job.model, job.device)
    data_format = job.data.format._replace(reads_images=model.sees)
    data = read_data(job.data.files, data_format)
    holdout = read_data(job.data.holdout, data_format)
    splits = split_records(data, holdout)
    model = model.for_images_in([*data, *holdout])

    for out in outputs:
        check_free(out, model.checkpoint.source.folder)
    pruning = job.pruning or Pruning()
    saved = open_observations(pruning.observations, model.checkpoint) if pruning.observations else None
    reference = open_model(pruning.reference, "cpu").checkpoint if pruning.reference else None
    constraints = resolve_constraints(job, model.checkpoint, saved)
    target = TARGETS[job.format](job, model, constraints)

    original = target.open_original()
    if saved:
        original.seen.update(saved.origin.calibration_records)
    searches = job.goal.within_limits and target.quantizes
    distils = _distils(job, model, target)
    judged: list[Record] = []
    if searches or (distils and can_set_aside(splits)):
        splits, judged = set_aside(splits)
    budget = token_budget(job.data.tokens, model, job.effort)
    gate = _open_gate(job, original, splits.test, budget) if job.out and (data or holdout) else None
    calibration, unwritten = calibration_text(job, original, splits, budget, target.quantizes)
    seen = original.seen | calibration.keys

    search_gate = None
    if gate and searches:
        search_gate = _search_gate(gate, judged, budget)
        seen |= keys_of(search_gate.rows)
    validation_gate = _validation_gate(job, original, judged, budget) if distils else None
    distillation = None
    if validation_gate:
        distillation = distillation_text(job, original, splits, judged, seen, job.effort.distillation * budget)
        seen |= keys_of(distillation.rows.each()) | keys_of(validation_gate.rows)
    vocabulary_rows = model.row_maker.take(splits.train, VOCABULARY_TOKENS) if constraints.vocabulary else []

    target.note_calibration(calibration, seen)
    if gate and not _can_gate(target, job):
        gate = None
    inputs = Inputs(
        job=job,
        model=model,
        original=original,
        constraints=constraints,
        data=data,
        holdout=holdout,
        splits=splits,
        calibration=calibration,
        vocabulary_rows=vocabulary_rows,
        distillation=distillation,
        seen_records=seen,
        gate=gate,
        search_gate=search_gate,
        validation_gate=validation_gate,
        saved_observations=saved,
        reference=reference,
        unwritten=unwritten,
    )
    return inputs, target


class Size(NamedTuple):
    job: Job
    target: Target


def prepare_sizes(inputs: Inputs, target: Target) -> list[Size]:
    """Return a job and a target for each size, which refuses any that is out of reach."""
    if not inputs.job.sizes:
        return [Size(inputs.job, target)]
    sizes = [Size(job, TARGETS[job.format](job, inputs.model, inputs.constraints)) for job in inputs.job.by_size()]
    for size in sizes:
        size.target.note_calibration(inputs.calibration, inputs.seen_records)
    return sizes


def _distils(job: Job, model: Model, target: Target) -> bool:
    if not (job.effort.distillation and target.quantizes):
        return False
    if model.sight:
        note("Chats with images are not distilled on, so --effort best only calibrates on more and searches longer.")
    return not model.sight


def _validation_gate(job: Job, original: CheckpointPredictor, judged: Sequence[Record], budget: int) -> Gate | None:
    if judged:
        with suppress(InputError):  # the original may have seen them
            return runoff_gate(original, judged, job.criteria, budget)
    note("Too few unseen records are left to validate on, so the file is not distilled, nor compared with normal's.")
    return None


def _open_gate(job: Job, original: CheckpointPredictor, records: Sequence[Record], budget: int) -> Gate:
    return Gate(
        original, records, job.criteria, job.criteria.open_task(records), job.gate_tokens or gate_tokens(budget)
    )


def _search_gate(last: Gate, records: Sequence[Record], budget: int) -> Gate:
    """Return the `last` gate for other records. It marks answers only if they are limited."""
    limits = last.criteria.limits
    if limits.max_drop and not limits.max_drop.endswith("%"):  # a count is one of the last gate's problems
        limits = replace(limits, max_drop=f"{100 * int(limits.max_drop) / len(last.problems):f}%")
    criteria = replace(last.criteria, limits=limits, generate=0)
    return Gate(last.original, records, criteria, last.task if limits.max_drop else None, gate_tokens(budget))


def _can_gate(target: Target, job: Job) -> bool:
    """Refuse a model that cannot be gated here, as one too large for the memory, unless it is a forced export."""
    try:
        target.check_gateable()
    except InputError as error:
        if job.pruning:
            raise
        if not job.force:
            raise InputError(f"The file could not be gated: {error} --force publishes it without a gate.") from None
        note(f"The file is not gated. {error}")
        return False
    return True
