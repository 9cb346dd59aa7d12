"""Measures a pruned file against one that is quantized alone, since pruning overfits in ways that estimates miss."""

from dataclasses import replace
from typing import NamedTuple

from trimtab.data.splits import FEWEST_GATE_GROUPS, groups_of
from trimtab.errors import InputError
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.predictor import Predictor
from trimtab.pipeline.budget import gate_tokens
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.target import CompressedModel
from trimtab.system.terminal import note

GENERAL_WEIGHT = 0.1  # as a power: twice the KL on general text counts as 7% more on the user's


class Entry(NamedTuple):
    kl: float
    loss: float  # which also counts general text


def open_runoff(inputs: Inputs) -> Gate | None:
    """Return a gate on records that calibration left over, or None if they are too few to tell two files apart."""
    if len(groups_of(inputs.spare_records)) < FEWEST_GATE_GROUPS:
        return None
    criteria = replace(inputs.job.criteria, generate=0)
    try:
        gate = Gate(inputs.original, inputs.spare_records, criteria, None, gate_tokens(inputs.calibration.tokens))
    except InputError:  # none of them fits a sequence
        return None
    return gate if len({row.group for row in gate.rows}) >= FEWEST_GATE_GROUPS else None


def score_entry(runoff: Gate, predictor: Predictor, model: CompressedModel) -> Entry:
    measured = runoff.measure_staged(predictor, model.path, timed=False)
    kl = measured.result.kl
    general_kl = measured.result.general.kl if measured.result.general else 1
    note(f"KL {kl:.4f} on records that calibration never saw, and {general_kl:.3f} on general text")
    return Entry(kl, float("inf") if measured.faults else kl * general_kl**GENERAL_WEIGHT)
