"""Measures files against each other, since pruning and training overfit in ways that estimates miss."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from trimtab.data.calibration import Calibration
from trimtab.data.records import Record
from trimtab.data.splits import Splits, without_seen
from trimtab.errors import InputError
from trimtab.evaluate.criteria import Criteria
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.predictor import Predictor
from trimtab.layerwise import ranks
from trimtab.pipeline.budget import gate_tokens
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.target import CompressedModel, Target
from trimtab.system.terminal import note

FEWEST_RECORDS = 8
MOST_TOKENS = 8192  # scored. Both files are scored on the same, so the noise of their ratio is small
GENERAL_WEIGHT = 0.1  # as a power: twice the KL on general text counts as 7% more on the user's


class RunoffScore(NamedTuple):
    loss: float  # by which the lesser file wins
    kl: float

    @property
    def sound_kl(self) -> float:
        """The KL, which is infinite for a file with faults."""
        return self.kl if math.isfinite(self.loss) else math.inf


def _spare_records(splits: Splits, calibration: Calibration) -> list[Record]:
    """Return the records that calibration left over, and that are unlike any that the weights are fitted to."""
    taken = calibration.records
    validation = [record for record in splits.validation if record.key not in taken]
    return validation + without_seen(splits.train, calibration.keys)


def open_runoff(inputs: Inputs) -> Gate | None:
    """Return a gate on the spare records, or on every rank None, if they cannot tell two files apart."""
    records = _spare_records(inputs.splits, inputs.calibration)
    if len(records) < FEWEST_RECORDS:
        note("Calibration leaves too few records to measure whether pruning would pay, so none is tried.")
        return None
    gate = None
    try:
        gate = runoff_gate(inputs.original, records, inputs.job.criteria, inputs.calibration.tokens)
    except InputError as error:
        note(f"No pruning is tried, because it could not be measured. {error}")
    return gate if all(ranks.all_gather(gate is not None)) else None


def runoff_gate(original: Predictor, records: Sequence[Record], criteria: Criteria, calibration_tokens: int) -> Gate:
    """Return a gate that only scores."""
    tokens = min(gate_tokens(calibration_tokens), MOST_TOKENS)
    return Gate(original, records, replace(criteria, generate=0), None, tokens)


def runoff_score(runoff: Gate, target: Target, model: CompressedModel, label: str) -> RunoffScore:
    """The first rank measures for all."""
    score = _score(runoff, target.open(model.path), model, label) if ranks.is_main() else None
    return cast(RunoffScore, ranks.broadcast(score))


def _score(runoff: Gate, predictor: Predictor, model: CompressedModel, label: str) -> RunoffScore:
    measured = runoff.measure_staged(predictor, model.path, timed=False)
    kl = measured.result.kl
    general_kl = measured.result.general.kl if measured.result.general else 1
    note(f"{label}: KL {kl:.4f} on validation records, and {general_kl:.3f} on general text")
    return RunoffScore(math.inf if measured.faults else kl * general_kl**GENERAL_WEIGHT, kl)
