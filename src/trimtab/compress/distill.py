"""Distils the original into a finished GGUF, which keeps its size, its types and its integer codes."""

import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from trimtab.data.calibration import TrainingRows
from trimtab.data.rows import Row, total_length
from trimtab.evaluate.predictor import BLOCK, Predictor
from trimtab.evaluate.training import Training
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.write.rescaling import count_scales
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.model import LayerwiseModel
from trimtab.system.machine import return_freed_memory
from trimtab.system.terminal import note
from trimtab.training import memory
from trimtab.training.examples import Example, batches_of
from trimtab.training.loop import Trainer
from trimtab.training.next_token import NextTokenLoss, NextTokens, top_kl
from trimtab.training.student import Student
from trimtab.training.teacher import StudentVocabulary, teach

RATE_PER_KL = 0.01
HIGHEST_RATE = 2e-3  # the learning rate follows how much the file has lost
STEP_TOKENS = 1024
MOST_EPOCHS = 4


def fits_memory(teacher: LayerwiseModel, export: Conversion, file: Path, rows: TrainingRows) -> bool:
    """Say whether the file's model can be trained on the teacher's device, and if not, tell the user."""
    scales = sum(count_scales(one.type, one.shape) for one in read_gguf(file).tensors.values())
    each = 6 if export.checkpoint.family.transposed else 2  # bytes: a transposed weight has its block's number too
    needs = memory.estimate(
        export.checkpoint, teacher.device, teacher.dtype, scales, memory.Lengths.of(rows.each()), each
    )
    if needs.least > needs.free:
        note(f"Distillation is left out: it loads the file's model whole, which takes {needs.describe()}.")
    return needs.least <= needs.free


def distill(
    teacher: LayerwiseModel,
    export: Conversion,
    file: Path,
    rows: TrainingRows,
    vocabulary: StudentVocabulary,
    tokens: int,
    run: Callable[[Path], Predictor],
) -> tuple[Path, Training | None]:
    """Train a copy of the file for about `tokens`, and return whichever is better on the validation rows.

    That is measured on the files themselves, as `run` opens them. The work is done beside `file`, on this rank alone.
    """
    header = read_gguf(file)
    device = teacher.device
    dtype = teacher.dtype
    work = file.with_suffix("")
    work.mkdir(exist_ok=True)
    journal = Journal(work, together=False)
    train, validation = (teach(teacher, part, vocabulary, journal) for part in (rows.train, rows.validation))

    size = max(1, round(STEP_TOKENS * len(rows.train) / total_length(rows.train)))
    rng = random.Random(0)
    epochs = min(MOST_EPOCHS, max(1, round(tokens / total_length(rows.train))))
    batches = batches_of(train, size, rng, epochs)
    before = _measure(run(file), validation, work)
    return_freed_memory()
    student = Student(export, header, device, dtype)
    memory.recompute_layers(student.model)
    trainer = Trainer(NextTokenLoss(student.model, device, dtype), validation, journal)
    training = trainer.fit(batches, min(RATE_PER_KL * max(before, 0), HIGHEST_RATE), "Distilling")
    if not training.kept_step:
        return file, training
    distilled = shutil.copyfile(file, work / file.name)
    student.write(distilled)
    del student, trainer
    return_freed_memory()
    after = _measure(run(distilled), validation, work)
    note(f"On the validation rows, the file's KL is {before:.4g} before distillation and {after:.4g} after.")
    return (distilled, training) if after < before else (file, training.model_copy(update={"kept_step": 0}))


def _measure(model: Predictor, examples: Sequence[Example[NextTokens]], work: Path) -> float:
    rows = [Row((*one.ids, 0), (False, *one.target.predicting)) for one in examples]
    _, *targets = zip(*(one.target for one in examples), strict=True)
    blocks = zip(model.predict(rows, "the file", work), *(torch.cat(one).split(BLOCK) for one in targets), strict=True)
    total = sum(float(top_kl(torch.from_numpy(own.log_probs), *wanted)) for own, *wanted in blocks)
    return total / sum(one.terms for one in examples)
