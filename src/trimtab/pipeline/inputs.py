"""What `prepare` hands to every later step: the job's model and data, opened and validated."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.data.calibration import Calibration
from trimtab.data.files import Dataset
from trimtab.data.records import Record
from trimtab.data.rows import Row
from trimtab.data.splits import Splits
from trimtab.data.training_rows import TrainingRows
from trimtab.evaluate.gate import Gate
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.loading import Model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.pipeline.constraints import Constraints
from trimtab.pipeline.job import Job
from trimtab.prune.observations import Observations


@dataclass(frozen=True)
class Unwritten:
    """The tokens that the original is yet to write."""

    alike: int  # like the records
    general: int
    records: Sequence[Record]

    @property
    def tokens(self) -> int:
        return self.alike + self.general


@dataclass(frozen=True)
class DistillationText:
    rows: TrainingRows  # of the user's records
    unwritten: Unwritten
    tokens: int  # to train on


@dataclass(frozen=True)
class Inputs:
    job: Job
    model: Model
    original: CheckpointPredictor
    constraints: Constraints
    data: Sequence[Dataset]
    holdout: Sequence[Dataset]
    splits: Splits
    calibration: Calibration  # it has no rows where nothing is calibrated
    vocabulary_rows: Sequence[Row]  # more of the data, which only tells what tokens occur
    distillation: DistillationText | None
    seen_records: set[str]  # the keys of all that the output or its source is fitted to
    gate: Gate | None
    search_gate: Gate | None  # judges the files of a search for a limit, on records of its own
    validation_gate: Gate | None  # judges on those records whether distillation and effort paid
    saved_observations: Observations | None
    reference: Checkpoint | None  # which REAP pruned
    unwritten: Unwritten | None = None
    written_tokens: int = 0  # of the calibration's

    @property
    def checkpoint(self) -> Checkpoint:
        return self.model.checkpoint

    @property
    def corrects_layers(self) -> bool:
        """Whether layers are refitted as they are pruned or quantized, which only `--no-repair` turns off."""
        return self.constraints.pruning.repair

    @property
    def uses_output_side(self) -> bool:
        return self.model.device.type in self.job.effort.output_side

    @property
    def calibration_tokens(self) -> int:
        """Return the tokens of the user's that the output depends on."""
        if self.saved_observations and not self.constraints.pruning.repair:
            return self.saved_observations.origin.calibration_tokens
        return self.calibration.tokens - self.written_tokens

    @property
    def expected_tokens(self) -> int:
        """Return the tokens that the calibration will have once all are written."""
        return self.calibration.tokens + (self.unwritten.tokens if self.unwritten else 0)
