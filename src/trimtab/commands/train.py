"""`trimtab train`: fine-tune with LoRA, or distil from a teacher, and gate the result on held-out records."""

import shutil
import sys
from dataclasses import fields, replace
from functools import partial

from pydantic import BaseModel, Field

from trimtab.commands.gating import DEFAULT_TOKENS, GatingOptions, PublishingOptions, criteria_of
from trimtab.data.calibration import FEWEST_TOKENS, keys_of, training_rows
from trimtab.data.files import read_data
from trimtab.data.records import Record
from trimtab.data.remainder import beyond_samples
from trimtab.data.rows import digest, total_length
from trimtab.data.splits import Splits, split_records
from trimtab.errors import CheckFailed, InputError
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import InconclusiveResult, Published
from trimtab.models.provenance import identified
from trimtab.models.source import AdaptedSource
from trimtab.options import MODEL, ModelOptions
from trimtab.system.outputs import check_free
from trimtab.system.terminal import note
from trimtab.values import Location, Name, Names


class TrainOptions(ModelOptions, PublishingOptions, GatingOptions):
    model: Name = Field(description=MODEL)
    teacher: Name | None = Field(
        default=None, description="Learn this checkpoint's predictions in place of the text's own tokens."
    )
    holdout: Names = Field(default=[], description="Data for the gate alone, in place of a fifth of --data. Repeats.")
    tokens: int | None = Field(
        default=None, ge=FEWEST_TOKENS, description="The most tokens of an epoch. By default all."
    )
    epochs: int = Field(default=2, ge=1, le=1000, description="Passes over the data.")
    batch_size: int = Field(default=8, ge=1, description="Rows in each step, over all ranks.")
    rank: int = Field(default=16, ge=1, le=1024, description="The LoRA's.")
    learning_rate: float = Field(default=5e-4, gt=0, description="At its peak.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Of the first weights, and of the rows' order.")
    adapter: bool = Field(default=False, description="Write the adapter alone, in place of the merged checkpoint.")
    out: Location = Field(description="The folder to write.")


class TrainingResult(BaseModel):
    training: Training


class TrainResult(TrainingResult, GateResult, Published):
    """The gate's original is the teacher, or without one the model as it came."""

    has_teacher: bool = False  # and so should match it


def train(options: TrainOptions) -> TrainResult | TrainingResult | InconclusiveResult:
    """Train a LoRA, measure the model on held-out records, and publish it if it passes or has no limit.

    Every rank of a `torchrun` but the first returns a `TrainingResult`. Data on which no model could pass gives an
    `InconclusiveResult`, before training.
    """
    from trimtab.commands.publishing import Draft, gate_and_publish
    from trimtab.evaluate.answers import answering_maker
    from trimtab.evaluate.gate import Gate
    from trimtab.evaluate.report import render_report
    from trimtab.layerwise import ranks
    from trimtab.layerwise.journal import Journal
    from trimtab.layerwise.loading import open_model
    from trimtab.layerwise.workspace import state_budget, workspace
    from trimtab.models.gguf_source import is_gguf
    from trimtab.pipeline.predictors import checkpoint_predictor
    from trimtab.training.finetuning import FineTuning, Hyperparameters
    from trimtab.training.markers import end_of_turn, untrained_markers
    from trimtab.training.memory import Lengths
    from trimtab.training.next_token import supervised
    from trimtab.training.record import training_card, write_end_token, write_records
    from trimtab.training.teacher import stored_bytes, student_vocabulary, teach

    # Read every input, and refuse what can be refused before any long work.
    out = options.out
    check_free(out)
    for name in filter(is_gguf, filter(None, (options.model, options.teacher))):
        raise InputError(f"{name} is a GGUF, and training takes checkpoints; name the one that it came from.")
    data = read_data(options.data, options.columns)
    holdout = read_data(options.holdout, options.columns)
    splits = split_records(data, holdout)
    model = open_model(options.model, options.device)
    teacher = open_model(options.teacher, options.device) if options.teacher else None
    check_free(out, *(one.checkpoint.source.folder for one in (model, teacher) if one))
    if options.adapter and isinstance(model.checkpoint.source, AdaptedSource):
        raise InputError(f"{options.model} is an adapter itself, and cannot be another's base; leave --adapter out.")
    student = checkpoint_predictor(model)
    original = checkpoint_predictor(teacher or model)
    vocabulary = student_vocabulary(original, student)
    maker = answering_maker(original, options.sequence_length, options.max_tokens).within(student.context)
    maker = replace(maker, for_training=True)
    if maker.tokenizer.chat_template != model.row_maker.tokenizer.chat_template:
        raise InputError(f"{options.teacher} has another chat template than {options.model}; give both the same.")
    gets_template = not (teacher or maker.tokenizer.chat_template) and any(one.prompt for one in splits.train)
    if gets_template:
        note("The model has no chat template, so it is taught a plain one, which the result has.")
        maker = replace(maker, tokenizer=maker.tokenizer.ending_answers())
    settings = Hyperparameters(*(getattr(options, field.name) for field in fields(Hyperparameters)))
    FineTuning(model, settings)  # first, since making rows can be long
    splits = splits if teacher else _answered(splits)
    criteria = criteria_of(options, splits.test, DEFAULT_TOKENS, default_limits=bool(teacher))
    gate = Gate(original, splits.test, criteria, [student])
    remainder = beyond_samples(data, options.columns, splits)
    remainder = remainder if teacher else filter(_has_something_to_learn, remainder)
    rows = training_rows(splits, maker, options.tokens or sys.maxsize, student.seen, remainder)
    records = len({row.record for row in rows.each()})
    note(f"Training on {total_length(rows.train):,} tokens. With validation, {records:,} records are used.")
    used = {token for row in rows.train for token in vocabulary.respell(row).ids}
    markers = untrained_markers(model.checkpoint, model.tokenizer, used)
    if markers:
        note(f"The model has never learnt {model.tokenizer.decode(markers)}, so those tokens' rows are trained too.")
    tuning = FineTuning(model, settings, Lengths.of(rows.each()), markers)
    doubts = gate.examine_original()
    if doubts and not options.force:
        return InconclusiveResult.of(doubts)

    taught_by = teacher.checkpoint.source if teacher else None
    job = [
        repr(settings),
        gets_template,
        digest(rows.train) + digest(rows.validation),
        str(model.layerwise.dtype),
        taught_by and (taught_by.config, identified(taught_by)),
    ]
    needed = (
        2 * model.checkpoint.source.weight_bytes + 16 * tuning.trained + (stored_bytes(rows.each()) if teacher else 0)
    )
    budget = state_budget(options.state_memory, model.device)
    source = model.checkpoint.source
    with ranks.joined(model.device), workspace(out, source, job, budget, needed) as work:
        # Train.
        journal = Journal(work)
        parts = (rows.train, rows.validation)
        sets = [teach(teacher.layerwise, one, vocabulary, journal) if teacher else supervised(one) for one in parts]
        training = tuning.fit(sets[0], sets[1], journal)
        if not training.kept_step:
            raise CheckFailed(f"{training.describe()} Lower --learning-rate, or give more data.")
        if ranks.rank():
            return TrainingResult(training=training)
        merged = work / "merged"
        folder = work / ("adapter" if options.adapter else "merged")
        for left in (merged, folder):
            shutil.rmtree(left, ignore_errors=True)
        tuning.save(merged, folder if options.adapter else None)
        if gets_template:
            (folder / "chat_template.jinja").write_text(str(maker.tokenizer.chat_template), encoding="utf-8")
        elif any(record.prompt for record in splits.train):
            write_end_token(model.tokenizer, end_of_turn(model.tokenizer), source, {merged, folder})

        # Gate, and publish if it passes.
        def measure() -> tuple[TrainResult, Examples]:
            trained = checkpoint_predictor(open_model(str(merged), options.device), name="The trained model", work=work)
            measured = gate.measure_staged(trained, merged)
            measured.result.calibration_records = records
            return TrainResult(**dict(measured.result), training=training, has_teacher=bool(teacher)), measured.examples

        title = f"{student.name}, trained"
        draft = Draft(
            path=folder,
            gate=measure,
            report=partial(render_report, title=title, summary="", training=training, should_match=bool(teacher)),
            card=partial(training_card, source, taught_by, settings, training, options.adapter),
            write_records=partial(
                write_records, folder, source, taught_by, settings, training, student.seen | keys_of(rows.each())
            ),
        )
        return gate_and_publish(draft, out, options)


def _has_something_to_learn(record: Record) -> bool:
    return isinstance(record.content, str) or record.has_answers


def _answered(splits: Splits) -> Splits:
    """Leave out the prompts that have no answer to learn."""
    train, validation = (list(filter(_has_something_to_learn, part)) for part in splits[:2])
    if not train:
        raise InputError("The data has no answers to learn; name their column with --answer-field, or give --teacher.")
    left = len(splits.train) + len(splits.validation) - len(train) - len(validation)
    if left:
        note(f"Leaving out {left:,} prompts that have no answer.")
    return splits._replace(train=train, validation=validation)
