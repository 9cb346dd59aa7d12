"""Measures a pruned file against one that is quantized alone, since pruning overfits in ways that estimates miss."""

import math
from dataclasses import replace
from typing import NamedTuple

from trimtab.data.calibration import Calibration
from trimtab.data.records import Record
from trimtab.data.splits import Splits, without_seen
from trimtab.errors import InputError
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.predictor import Predictor
from trimtab.layerwise import ranks
from trimtab.pipeline.budget import gate_tokens
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.target import CompressedModel
from trimtab.system.terminal import note

FEWEST_RECORDS = 8
GENERAL_WEIGHT = 0.1  # as a power: twice the KL on general text counts as 7% more on the user's


class RunoffScore(NamedTuple):
    loss: float  # by which the lesser file wins
    kl: float


def spare_records(splits: Splits, calibration: Calibration) -> list[Record]:
    """Return the records that calibration left over, and that are unlike any that the weights are fitted to."""
    taken = calibration.records
    validation = [record for record in splits.validation if record.key not in taken]
    return validation + without_seen(splits.train, calibration.keys)


def open_runoff(inputs: Inputs) -> Gate | None:
    """Return a gate on the spare records, or on every rank None, if they cannot tell two files apart."""
    if len(inputs.spare_records) < FEWEST_RECORDS:
        note("Calibration leaves too few records to measure whether pruning would pay, so none is tried.")
        return None
    criteria = replace(inputs.job.criteria, generate=0)
    gate = None
    try:
        gate = Gate(inputs.original, inputs.spare_records, criteria, None, gate_tokens(inputs.calibration.tokens))
    except InputError as error:
        note(f"No pruning is tried, because it could not be measured. {error}")
    return gate if all(ranks.all_gather(gate is not None)) else None


def runoff_score(runoff: Gate, predictor: Predictor, model: CompressedModel) -> RunoffScore:
    measured = runoff.measure_staged(predictor, model.path, timed=False)
    kl = measured.result.kl
    general_kl = measured.result.general.kl if measured.result.general else 1
    note(f"KL {kl:.4f} on records that calibration never saw, and {general_kl:.3f} on general text")
    return RunoffScore(math.inf if measured.faults else kl * general_kl**GENERAL_WEIGHT, kl)
