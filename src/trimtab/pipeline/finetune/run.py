"""Trains a LoRA, gates the model that it makes, and publishes that."""

import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from trimtab.data.calibration import keys_of
from trimtab.data.rows import Row, digest
from trimtab.errors import CheckFailed
from trimtab.evaluate.gate import Measured
from trimtab.evaluate.publishing import Draft, publish_if_passed
from trimtab.evaluate.report import render_report
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import InconclusiveResult
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import state_budget, workspace
from trimtab.models.provenance import identified
from trimtab.pipeline.finetune.prepare import TrainingInputs, TrainingJob, prepare
from trimtab.pipeline.finetune.records import training_card, write_end_token, write_records
from trimtab.pipeline.job import GatedModel
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.system.progress import overall
from trimtab.training.finetuning import Examples
from trimtab.training.markers import end_of_turn
from trimtab.training.next_token import supervised
from trimtab.training.teacher import stored_bytes, teach

MERGED = "merged"
ADAPTER = "adapter"
BYTES_PER_TRAINED_WEIGHT = 16  # on disk: itself, its best value so far, and Adam's two moments


def run_finetuning(job: TrainingJob) -> tuple[Training, GatedModel | None] | InconclusiveResult:
    """Only the first rank gates and publishes."""
    with overall("prepare", "train", "gate") as steps:
        inputs = prepare(job)
        doubts = inputs.gate.examine_original()
        if doubts and not job.force:
            return InconclusiveResult.of(doubts)

        with ranks.joined(inputs.model.device), _work_folder(inputs) as work:
            steps.begin("train")
            training = _train(inputs, Journal(work))
            if not ranks.is_main():
                return training, None
            folder = _save(inputs, work)

            steps.begin("gate")
            measured = _gate(inputs, work)
            return training, _publish(inputs, training, measured, folder, work)


def _work_folder(inputs: TrainingInputs) -> AbstractContextManager[Path]:
    job = inputs.job
    source = inputs.model.checkpoint.source
    teacher = inputs.teacher.checkpoint.source if inputs.teacher else None
    identity = [
        repr(job.hyperparameters),
        bool(inputs.new_template),
        digest(inputs.rows.train) + digest(inputs.rows.validation),
        str(inputs.model.layerwise.dtype),
        teacher and (teacher.config, identified(teacher)),
    ]
    disk_bytes = 2 * source.weight_bytes + BYTES_PER_TRAINED_WEIGHT * inputs.finetuning.trained
    if teacher:
        disk_bytes += stored_bytes(inputs.rows.each())
    return workspace(job.out, source, identity, state_budget(job.state_memory, inputs.model.device), disk_bytes)


def _train(inputs: TrainingInputs, journal: Journal) -> Training:
    def examples(rows: Sequence[Row]) -> Examples:
        if inputs.teacher:
            return teach(inputs.teacher.layerwise, rows, inputs.vocabulary, journal)
        return supervised(rows)

    training = inputs.finetuning.fit(examples(inputs.rows.train), examples(inputs.rows.validation), journal)
    if not training.kept_step:
        raise CheckFailed(f"{training.describe()} Lower --learning-rate, or give more data.")
    return training


def _save(inputs: TrainingInputs, work: Path) -> Path:
    """Return the folder to publish. The gate needs the merged checkpoint, even if that is not it."""
    merged = work / MERGED
    adapter = work / ADAPTER if inputs.job.writes_adapter else None
    folder = adapter or merged
    for unfinished in (merged, folder):
        shutil.rmtree(unfinished, ignore_errors=True)
    inputs.finetuning.save(merged, adapter)

    model = inputs.model
    if inputs.new_template:
        (folder / "chat_template.jinja").write_text(inputs.new_template, encoding="utf-8")
    elif inputs.has_chats:
        write_end_token(model.tokenizer, end_of_turn(model.tokenizer), model.checkpoint.source, {merged, folder})
    return folder


def _gate(inputs: TrainingInputs, work: Path) -> Measured:
    model = open_model(str(work / MERGED), str(inputs.model.device))
    trained = checkpoint_predictor(model, name="The trained model", work=work)
    measured = inputs.gate.measure_staged(trained, work / MERGED)
    measured.result.calibration_records = inputs.records
    return measured


def _publish(inputs: TrainingInputs, training: Training, measured: Measured, folder: Path, work: Path) -> GatedModel:
    job = inputs.job
    source = inputs.model.checkpoint.source
    teacher = inputs.teacher.checkpoint.source if inputs.teacher else None
    seen_records = inputs.student.seen | keys_of(inputs.rows.each())
    title = f"{inputs.student.name}, trained"
    draft = Draft(
        path=folder,
        result=GatedModel(**dict(measured.result)),
        examples=measured.examples,
        report=partial(render_report, title=title, summary="", training=training, should_match=bool(teacher)),
        card=partial(training_card, source, teacher, job.hyperparameters, training, job.writes_adapter),
        write_records=partial(write_records, folder, source, teacher, job.hyperparameters, training, seen_records),
    )
    return publish_if_passed(draft, job.out, work, force=job.force, quotes_records=job.quotes_records)
