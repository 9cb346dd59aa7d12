"""Step 5, at `--effort best`: distils the original into a quantized model, which keeps its size, types and codes."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trimtab.data.rows import Row, total_length
from trimtab.evaluate.predictor import Predictor
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.write.tensor_file import TensorFile
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.workspace import state_budget
from trimtab.pipeline.inputs import DistillationText, Inputs
from trimtab.pipeline.room import distilling_memory
from trimtab.pipeline.runoff import runoff_score
from trimtab.pipeline.target import Finished, QuantizingTarget, distilled_folder
from trimtab.pipeline.written_text import distillation_rows
from trimtab.system.machine import return_freed_memory
from trimtab.system.terminal import note
from trimtab.training import memory
from trimtab.training.examples import Example, batches_of
from trimtab.training.loop import Batch, Trainer
from trimtab.training.next_token import NextTokenLoss, NextTokens
from trimtab.training.student import Student, count_scales
from trimtab.training.teacher import student_vocabulary, teach

RATE_PER_KL = 0.006  # the learning rate follows how much the file has lost
HIGHEST_RATE = 1e-3
FEWEST_STEP_TOKENS = 1536
MOST_STEPS = 128  # each of which reads all the weights
MOST_EPOCHS = 4  # where the original cannot write


class Lessons(NamedTuple):
    batches: Sequence[Batch]
    validation: Sequence[Example[NextTokens]]


def refine(finished: Finished) -> Finished:
    """Train a copy of the file, and return whichever of the two is better on the validation records."""
    inputs, target, model, outcome = finished
    text = inputs.distillation
    judge = inputs.validation_gate
    assert text and judge and isinstance(target, QuantizingTarget)
    work = distilled_folder(model.path)
    work.mkdir(exist_ok=True)
    undistilled = ranks.readable_here(model.path, copy=work / f"undistilled{model.path.suffix}")
    conversion, file = target.reopen(outcome.recipe, undistilled)
    needs = _memory_needs(inputs, text, conversion, file)
    if any(ranks.all_gather(needs.least > needs.free)):
        note(f"Distillation is left out: it takes {needs.describe()}; a lower --state-memory may let it run.")
        return finished

    kl_before = runoff_score(judge, target, model, "Before distillation").kl
    lessons = _lessons(inputs, text, target.open(undistilled), model.work / "lessons")
    return_freed_memory()

    teacher = inputs.model.layerwise
    student = Student(conversion, file, teacher.device, teacher.dtype)
    if not needs.keeps_activations:
        memory.recompute_layers(student.model)
    loss = NextTokenLoss(student.model, teacher.device, teacher.dtype)
    learning_rate = min(RATE_PER_KL * max(kl_before, 0), HIGHEST_RATE)
    training = Trainer(loss, lessons.validation, Journal(work)).fit(lessons.batches, learning_rate, "Distilling")

    if training.kept_step:
        distilled = replace(model, path=work / model.path.name)
        if ranks.is_main():
            _copy(undistilled, distilled.path)
            _, copy = target.reopen(outcome.recipe, distilled.path)
            student.write(copy)
        del student, loss
        return_freed_memory()
        if runoff_score(judge, target, distilled, "After distillation").sound_kl < kl_before:
            model = distilled
        else:
            training = training.model_copy(update={"kept_step": 0})
    return Finished(inputs, target, model, replace(outcome, training=training))


def _memory_needs(inputs: Inputs, text: DistillationText, conversion: TensorMap, file: TensorFile) -> memory.Memory:
    scales = sum(count_scales(file, name, shape) for name, shape in conversion.shapes.items())
    budget = state_budget(inputs.job.state_memory, inputs.model.device)
    return distilling_memory(inputs, text, budget, scales)


def _lessons(inputs: Inputs, text: DistillationText, student: Predictor, folder: Path) -> Lessons:
    """Return what the original predicts. Files of several sizes share the `folder`, so that is computed once."""
    folder.mkdir(exist_ok=True)
    journal = Journal(folder)
    teacher = inputs.model.layerwise
    rows = distillation_rows(inputs, text, folder)
    vocabulary = student_vocabulary(inputs.original, student)
    examples = teach(teacher, rows, vocabulary, journal)
    validation = teach(teacher, text.rows.validation, vocabulary, journal)
    return Lessons(_batches(examples, rows, text.tokens), validation)


def _copy(model: Path, copy: Path) -> None:
    if model.is_dir():
        shutil.copytree(model, copy, dirs_exist_ok=True)
    else:
        shutil.copyfile(model, copy)


def _batches(examples: Sequence[Example[NextTokens]], rows: Sequence[Row], tokens: int) -> Sequence[Batch]:
    length = total_length(rows)
    step_tokens = max(FEWEST_STEP_TOKENS, tokens / MOST_STEPS)
    size = max(1, round(step_tokens * len(rows) / length))
    epochs = min(MOST_EPOCHS, max(1, tokens // length))
    return batches_of(examples, size, random.Random(0), epochs)
