"""Opens the models and tokenizes the records of a fine-tuning. Bad input is refused here, before any long work."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trimtab.data.files import Dataset, read_data
from trimtab.data.records import Record
from trimtab.data.remainder import beyond_samples
from trimtab.data.rows import RowMaker, total_length
from trimtab.data.splits import Splits, split_records
from trimtab.data.training_rows import TrainingRows, training_rows
from trimtab.errors import InputError
from trimtab.evaluate.answers import answering_maker
from trimtab.evaluate.criteria import DEFAULT_TOKENS, Criteria
from trimtab.evaluate.gate import Gate
from trimtab.layerwise.loading import Model, open_model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.models.gguf_source import is_gguf
from trimtab.models.source import AdaptedSource
from trimtab.pipeline.job import Data
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.system.outputs import check_free
from trimtab.system.terminal import note
from trimtab.training.finetuning import FineTuning, Hyperparameters
from trimtab.training.markers import untrained_markers
from trimtab.training.memory import Lengths
from trimtab.training.teacher import StudentVocabulary, student_vocabulary


@dataclass(frozen=True)
class TrainingJob:
    model: str
    teacher: str | None
    data: Data
    hyperparameters: Hyperparameters
    criteria: Criteria  # of the gate
    device: str
    state_memory: str | None
    out: Path
    writes_adapter: bool
    force: bool
    quotes_records: bool  # in the report


@dataclass(frozen=True)
class TrainingInputs:
    job: TrainingJob
    model: Model
    teacher: Model | None
    student: CheckpointPredictor  # the model before training
    vocabulary: StudentVocabulary  # from the teacher's tokens to the student's
    rows: TrainingRows
    has_chats: bool
    new_template: str | None  # which a model that has none is taught
    finetuning: FineTuning
    gate: Gate

    @property
    def records(self) -> int:
        return len({row.record for row in self.rows.each()})


def prepare(job: TrainingJob) -> TrainingInputs:
    check_free(job.out)
    for name in (job.model, job.teacher):
        if name and is_gguf(name):
            raise InputError(f"{name} is a GGUF, and training takes checkpoints; name the one that it came from.")
    data = read_data(job.data.files, job.data.format)
    holdout = read_data(job.data.holdout, job.data.format)
    splits = split_records(data, holdout)

    model, teacher = _open_models(job)
    student = checkpoint_predictor(model)
    original = checkpoint_predictor(teacher or model)
    vocabulary = student_vocabulary(original, student)
    maker = answering_maker(original, job.criteria.sequence_length, job.criteria.max_tokens)
    maker = replace(maker.within(student.context), for_training=True)
    if maker.tokenizer.chat_template != model.row_maker.tokenizer.chat_template:
        raise InputError(f"{job.teacher} has another chat template than {job.model}; give both the same.")
    new_template = None
    if not (teacher or maker.tokenizer.chat_template) and _has_chats(splits):
        note("The model has no chat template, so it is taught a plain one, which the result has.")
        maker = replace(maker, tokenizer=maker.tokenizer.ending_answers())
        new_template = maker.tokenizer.chat_template
    FineTuning(model, job.hyperparameters)  # which checks the memory once before tokenizing, since that can be long

    if not teacher:
        splits = _without_unanswered(splits)
    task = job.criteria.open_task(splits.test)
    gate = Gate(original, splits.test, job.criteria, task, DEFAULT_TOKENS, [student])
    rows = _training_rows(job, data, splits, maker, student)

    used_tokens = {token for row in rows.train for token in vocabulary.respell(row).ids}
    markers = untrained_markers(model.checkpoint, model.tokenizer, used_tokens)
    if markers:
        note(f"The model has never learnt {model.tokenizer.decode(markers)}, so those tokens' rows are trained too.")
    finetuning = FineTuning(model, job.hyperparameters, Lengths.of(rows.each()), markers)
    has_chats = _has_chats(splits)
    return TrainingInputs(job, model, teacher, student, vocabulary, rows, has_chats, new_template, finetuning, gate)


def _open_models(job: TrainingJob) -> tuple[Model, Model | None]:
    model = open_model(job.model, job.device, loaded_whole=True)
    check_free(job.out, model.checkpoint.source.folder)
    if job.writes_adapter and isinstance(model.checkpoint.source, AdaptedSource):
        raise InputError(f"{job.model} is an adapter itself, and cannot be another's base; leave --adapter out.")
    if not job.teacher:
        return model, None
    teacher = open_model(job.teacher, str(model.device))
    check_free(job.out, teacher.checkpoint.source.folder)
    return model, teacher


def _training_rows(
    job: TrainingJob, data: Sequence[Dataset], splits: Splits, maker: RowMaker, student: CheckpointPredictor
) -> TrainingRows:
    remainder = beyond_samples(data, job.data.format, splits)
    if not job.teacher:
        remainder = filter(_has_something_to_learn, remainder)
    rows = training_rows(splits, maker, job.data.tokens or sys.maxsize, student.seen, remainder)
    records = len({row.record for row in rows.each()})
    note(f"Training on {total_length(rows.train):,} tokens. With validation, {records:,} records are used.")
    return rows


def _has_chats(splits: Splits) -> bool:
    return any(record.prompt for record in splits.train)


def _has_something_to_learn(record: Record) -> bool:
    return isinstance(record.content, str) or record.has_answers


def _without_unanswered(splits: Splits) -> Splits:
    train = list(filter(_has_something_to_learn, splits.train))
    validation = list(filter(_has_something_to_learn, splits.validation))
    if not train:
        raise InputError("The data has no answers to learn; name their column with --answer-field, or give --teacher.")
    left_out = len(splits.train) + len(splits.validation) - len(train) - len(validation)
    if left_out:
        note(f"Leaving out {left_out:,} prompts that have no answer.")
    return splits._replace(train=train, validation=validation)
