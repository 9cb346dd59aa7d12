"""Chooses the records to calibrate and to distil on, and how much the original is to write besides."""

from collections.abc import Set
from dataclasses import replace

from trimtab.data.calibration import Calibration, calibration_rows
from trimtab.data.fragments import with_fragments
from trimtab.data.records import Record
from trimtab.data.rows import total_length
from trimtab.data.splits import Splits
from trimtab.data.training_rows import training_rows
from trimtab.evaluate.answers import answering_maker
from trimtab.evaluate.predictor import Predictor
from trimtab.formats.gguf.presets import FLOATS
from trimtab.pipeline.inputs import DistillationText, Unwritten
from trimtab.pipeline.job import Effort, Job

LEAST_WRITTEN = 1 / 8  # of the budget. Less is not worth loading the original for
OWN_STYLE = 1 / 4  # the least of the distilled text that the original writes, since in use it reads its own


def calibration_text(
    job: Job, original: Predictor, splits: Splits, budget: int, quantizes: bool
) -> tuple[Calibration, Unwritten | None]:
    """Return the rows of the user's records, and what they leave of a GGUF's budget for the original to write."""
    if job.data.calibration:
        return job.data.calibration, None
    if not job.data.files or job.goal.preset in FLOATS:
        return Calibration([], []), None
    maker = answering_maker(original, job.criteria.sequence_length, job.criteria.max_tokens)
    if not quantizes:
        return calibration_rows(splits, maker, budget), None
    calibration = calibration_rows(splits, maker, int(budget * (1 - job.effort.general_share)))
    unwritten = _unwritten(job.effort, splits, budget, calibration.tokens)
    if unwritten.general or unwritten.alike > LEAST_WRITTEN * budget:
        return calibration, unwritten
    return with_fragments(calibration, maker), None


def distillation_text(
    job: Job, original: Predictor, splits: Splits, judged: list[Record], seen: Set[str], budget: int
) -> DistillationText:
    """Choose the records before the file is begun, since its header lists them. The `judged` ones validate."""
    maker = answering_maker(original, job.criteria.sequence_length, job.criteria.max_tokens)
    maker = replace(maker.within(original.context), for_training=True)
    splits = Splits(splits.train + splits.validation, judged, splits.test)
    rows = training_rows(splits, maker, int(budget * (1 - job.effort.general_share - OWN_STYLE)), seen)
    return DistillationText(rows, _unwritten(job.effort, splits, budget, total_length(rows.train)), budget)


def _unwritten(effort: Effort, splits: Splits, budget: int, from_records: int) -> Unwritten:
    general = int(effort.general_share * budget)
    return Unwritten(max(0, budget - general - from_records), general, splits.train)
