"""Step 5, at `--effort best`: distils the original into a quantized model, which keeps its size, types and codes."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trimtab.data.rows import Row, total_length
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.training import Training
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.workspace import state_budget
from trimtab.pipeline.inputs import DistillationText, Inputs
from trimtab.pipeline.job import Recipe
from trimtab.pipeline.room import distilling_memory
from trimtab.pipeline.runoff import runoff_score
from trimtab.pipeline.target import CompressedModel, Finished, QuantizingTarget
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


def refine(finished: Finished) -> Finished:
    inputs, target, model, outcome = finished
    assert inputs.distillation and inputs.validation_gate and isinstance(target, QuantizingTarget)
    model, training = _distil(inputs, inputs.distillation, inputs.validation_gate, target, outcome.recipe, model)
    return Finished(inputs, target, model, replace(outcome, training=training))


def _distil(
    inputs: Inputs,
    text: DistillationText,
    judge: Gate,
    target: QuantizingTarget,
    recipe: Recipe,
    model: CompressedModel,
) -> tuple[CompressedModel, Training | None]:
    """Train a copy of the file, and return whichever of the two the `judge` finds better."""
    teacher = inputs.model.layerwise
    work = model.path.with_name(f"{model.path.stem}-distilled")
    work.mkdir(exist_ok=True)
    path = ranks.readable_here(model.path, copy=work / f"undistilled{model.path.suffix}")
    conversion, file = target.reopen(recipe, path)
    scales = sum(count_scales(file, name, shape) for name, shape in conversion.shapes.items())
    needs = distilling_memory(inputs, text, state_budget(inputs.job.state_memory, teacher.device), scales)
    if any(ranks.all_gather(needs.least > needs.free)):
        note(f"Distillation is left out: it takes {needs.describe()}; a lower --state-memory may let it run.")
        return model, None
    kl_before = runoff_score(judge, target, model, "Before distillation").kl

    journal = Journal(work)
    rows = distillation_rows(inputs, text, work)
    vocabulary = student_vocabulary(inputs.original, target.open(path))
    batches = _batches(teach(teacher, rows, vocabulary, journal), rows, text.tokens)
    validation = teach(teacher, text.rows.validation, vocabulary, journal)
    return_freed_memory()

    student = Student(conversion, file, teacher.device, teacher.dtype)
    if not needs.keeps_activations:
        memory.recompute_layers(student.model)
    trainer = Trainer(NextTokenLoss(student.model, teacher.device, teacher.dtype), validation, journal)
    learning_rate = min(RATE_PER_KL * max(kl_before, 0), HIGHEST_RATE)
    training = trainer.fit(batches, learning_rate, "Distilling")
    if not training.kept_step:
        return model, training
    distilled = replace(model, path=work / model.path.name)
    if ranks.is_main():
        _copy(path, distilled.path)
        _, copy = target.reopen(recipe, distilled.path)
        student.write(copy)
    del student, trainer
    return_freed_memory()

    if runoff_score(judge, target, distilled, "After distillation").sound_kl < kl_before:
        return distilled, training
    return model, training.model_copy(update={"kept_step": 0})


def _copy(model: Path, copy: Path) -> None:
    if model.is_dir():
        shutil.copytree(model, copy, dirs_exist_ok=True)
    else:
        shutil.copyfile(model, copy)


def _batches(examples: Sequence[Example[NextTokens]], rows: Sequence[Row], tokens: int) -> Sequence[Batch]:
    length = total_length(rows)
    step_tokens = max(FEWEST_STEP_TOKENS, tokens / MOST_STEPS)
    size = max(1, round(step_tokens * len(rows) / length))
    epochs = min(MOST_EPOCHS, max(1, round(tokens / length)))
    return batches_of(examples, size, random.Random(0), epochs)
