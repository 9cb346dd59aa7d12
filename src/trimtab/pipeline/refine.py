"""Step 5, at `--effort best`: distils the original into a finished GGUF, which keeps its size, types and codes."""

import random
import shutil
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

import torch

from trimtab.data.calibration import TrainingRows, training_rows
from trimtab.data.rows import Row, RowMaker, total_length
from trimtab.data.splits import Splits
from trimtab.errors import InputError
from trimtab.evaluate.answers import UNANSWERED, answering_maker
from trimtab.evaluate.criteria import Criteria
from trimtab.evaluate.predictor import BLOCK, Predictor
from trimtab.evaluate.training import Training
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.write.rescaling import count_scales
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.model import LayerwiseModel
from trimtab.pipeline.inputs import DistillationText, Inputs
from trimtab.pipeline.job import Recipe
from trimtab.pipeline.target import CompressedModel, Target
from trimtab.pipeline.targets.gguf import pruned_conversion
from trimtab.system.machine import return_freed_memory
from trimtab.system.terminal import note
from trimtab.training import memory
from trimtab.training.examples import Example, batches_of
from trimtab.training.loop import Trainer
from trimtab.training.next_token import NextTokenLoss, NextTokens, top_kl
from trimtab.training.student import Student
from trimtab.training.teacher import student_vocabulary, teach

OWN_ANSWERS = 1 / 8  # of the tokens, at the least. They also fill what the data cannot
RATE_PER_KL = 0.01  # the learning rate follows how much the file has lost
HIGHEST_RATE = 2e-3
STEP_TOKENS = 1024
MOST_EPOCHS = 4


def distillation_text(
    original: Predictor, criteria: Criteria, splits: Splits, seen_records: Set[str], tokens: int
) -> DistillationText:
    """Choose the records before the file is begun, since its header lists them."""
    maker = _row_maker(original, criteria, UNANSWERED)
    rows = training_rows(splits, maker, int(tokens * (1 - OWN_ANSWERS)), seen_records)
    used = {row.record for row in rows.each()}
    answered = [record for record in splits.train if record.key in used and record.reference is not None]
    return DistillationText(rows, answered, tokens)


def refine(
    inputs: Inputs, text: DistillationText, target: Target, recipe: Recipe, model: CompressedModel
) -> tuple[CompressedModel, Training | None]:
    """Train a copy of the file, and return whichever of the two runs better on the validation rows.

    The work is done beside the file, on this rank alone.
    """
    teacher = inputs.model.layerwise
    file = model.path
    conversion = pruned_conversion(inputs.checkpoint, inputs.constraints, recipe)
    if not _fits_memory(teacher, conversion, file, text.rows):
        return model, None

    work = file.with_name(f"{file.stem}-distilled")
    work.mkdir(exist_ok=True)
    journal = Journal(work, together=False)
    train_rows = [*text.rows.train, *_own_answers(inputs, text)]
    vocabulary = student_vocabulary(inputs.original, target.open(file))
    train = teach(teacher, train_rows, vocabulary, journal)
    validation = teach(teacher, text.rows.validation, vocabulary, journal)

    length = total_length(train_rows)
    batch_size = max(1, round(STEP_TOKENS * len(train_rows) / length))
    epochs = min(MOST_EPOCHS, max(1, round(text.tokens / length)))
    batches = batches_of(train, batch_size, random.Random(0), epochs)
    kl_before = _validation_kl(target.open(file), validation, work)
    return_freed_memory()

    student = Student(conversion, read_gguf(file), teacher.device, teacher.dtype)
    memory.recompute_layers(student.model)
    trainer = Trainer(NextTokenLoss(student.model, teacher.device, teacher.dtype), validation, journal)
    learning_rate = min(RATE_PER_KL * max(kl_before, 0), HIGHEST_RATE)
    training = trainer.fit(batches, learning_rate, "Distilling")
    if not training.kept_step:
        return model, training
    distilled = shutil.copyfile(file, work / file.name)
    student.write(distilled)
    del student, trainer
    return_freed_memory()

    kl_after = _validation_kl(target.open(distilled), validation, work)
    note(f"On the validation records, the file's KL is {kl_before:.4g} before distillation and {kl_after:.4g} after.")
    if kl_after < kl_before:
        return replace(model, path=distilled), training
    return model, training.model_copy(update={"kept_step": 0})


def _fits_memory(teacher: LayerwiseModel, conversion: Conversion, file: Path, rows: TrainingRows) -> bool:
    """Say whether the file's model can be trained on the teacher's device, and if not, tell the user."""
    checkpoint = conversion.checkpoint
    scales = sum(count_scales(tensor.type, tensor.shape) for tensor in read_gguf(file).tensors.values())
    weight_bytes = 6 if checkpoint.family.transposed else 2  # a transposed weight has its block's number too
    lengths = memory.Lengths.of(rows.each())
    needs = memory.estimate(checkpoint, teacher.device, teacher.dtype, scales, lengths, weight_bytes)
    if needs.least > needs.free:
        note(f"Distillation is left out: it loads the file's model whole, which takes {needs.describe()}.")
    return needs.least <= needs.free


def _row_maker(original: Predictor, criteria: Criteria, why: str) -> RowMaker:
    maker = answering_maker(original, criteria.sequence_length, criteria.max_tokens, why=why)
    return replace(maker.within(original.context), for_training=True)


def _own_answers(inputs: Inputs, text: DistillationText) -> list[Row]:
    """Return rows in which the original answers the prompts that the data has answers to."""
    prompts = [replace(record, content=record.prompt) for record in text.answered]
    why = "The original answers some of the prompts too, as more text to distil on."
    maker = _row_maker(inputs.original, inputs.job.criteria, why)
    try:
        return maker.take(prompts, text.tokens - total_length(text.rows.train))
    except InputError as error:
        note(f"The original's own answers are left out. {error}")
        return []


def _validation_kl(model: Predictor, examples: Sequence[Example[NextTokens]], work: Path) -> float:
    rows = [Row((*example.ids, 0), (False, *example.target.predicting)) for example in examples]
    _, *teacher_columns = zip(*(example.target for example in examples), strict=True)
    teacher_blocks = [torch.cat(column).split(BLOCK) for column in teacher_columns]
    total = 0.0
    for prediction, *wanted in zip(model.predict(rows, "the file", work), *teacher_blocks, strict=True):
        total += float(top_kl(torch.from_numpy(prediction.log_probs), *wanted))
    return total / sum(example.terms for example in examples)
