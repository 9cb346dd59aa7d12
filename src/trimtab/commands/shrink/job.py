"""What a shrink was given, read and checked before any long work, whichever format it writes."""

import time
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path

from trimtab.commands.gating import TASK_FLAGS, criteria_of
from trimtab.commands.shrink import ShrinkOptions
from trimtab.data.calibration import Calibration, calibration_rows, with_fragments
from trimtab.data.files import read_data
from trimtab.data.rows import digest
from trimtab.data.splits import Splits, split_records
from trimtab.decider.head import HEAD
from trimtab.evaluate.answers import answering_maker
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.verdict import InconclusiveResult
from trimtab.formats.gguf.types import Quant
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import scratch, state_budget, workspace
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.prune.budget import token_budget
from trimtab.prune.constraints import resolve_target
from trimtab.prune.plan import Target
from trimtab.prune.pruner import Pruner
from trimtab.prune.reap import open_observations
from trimtab.system.outputs import check_free
from trimtab.system.paths import file_sha256
from trimtab.system.terminal import note

FEWEST_GATE_TOKENS = 512
GATE_SHARE = 1 / 4  # of the calibration budget
COUNTED_TOKENS = 1_000_000  # of the data, in which --vocabulary looks for the tokens that occur
# These options name files, whose contents count in their place, or leave the weights as they are.
NOT_SETTINGS = {"model", "revision", "data", "holdout", "observations", "reference", "out", "state_memory", "generate"}
NOT_SETTINGS |= {"base", "examples", "force", *TASK_FLAGS}


class Job:
    def __init__(self, options: ShrinkOptions) -> None:
        self.options = options
        self.started = time.monotonic()
        self.out = None if options.dry_run else options.out
        if options.out:
            check_free(options.out)
        self.data = read_data(options.data, options.columns)
        self.holdout = read_data(options.holdout, options.columns)
        self.splits = split_records(self.data, self.holdout)
        self.model = open_model(options.model, options.device)
        self.checkpoint = checkpoint = self.model.checkpoint
        if self.out:
            check_free(self.out, checkpoint.source.folder)
        self.saved = open_observations(options.observations, checkpoint) if options.observations else None
        target = Target(**{field.name: getattr(options, field.name) for field in fields(Target)})
        if options.writes_gguf:  # the size is then the file's, which the planner sees to
            target = replace(target, size=None)
        self.constraints = resolve_target(target, checkpoint, self.saved, has_data=bool(self.data))

    def make_rows(self, splits: Splits, answers_at: Quant = "q8_0", context: int = 0) -> None:
        """Tokenize the splits. The gate gets no record that a calibration or the saved observations saw."""
        options = self.options
        self.original = checkpoint_predictor(self.model, answers_at)
        self.original.context = context or self.original.context  # so that the gate's rows fit a GGUF's
        self.original.seen.update(self.saved.origin.calibration_records if self.saved else [])
        self.budget = budget = token_budget(options.tokens, self.model, options.effort)
        gate_tokens = max(FEWEST_GATE_TOKENS, int(budget * GATE_SHARE))
        self.criteria = criteria_of(options, splits.test, gate_tokens, default_limits=True)
        self.gate = Gate(self.original, splits.test, self.criteria) if self.data or self.holdout else None
        self.calibration = Calibration([], [])
        if self.data:
            self.calibration = calibration_rows(
                splits, answering_maker(self.original, options.sequence_length, options.max_tokens), budget
            )
        if options.writes_gguf:
            self.calibration = with_fragments(self.calibration, self.model.row_maker)
        self._counted = self.model.row_maker.take(splits.train, COUNTED_TOKENS) if options.vocabulary else []
        self.seen = self.original.seen.union(self.calibration.keys)
        if (self.checkpoint.source.folder / HEAD).exists():
            note("The pointer head would not fit the shrunk model, and is left out; run `trimtab decide train`.")

    def stop_early(self) -> InconclusiveResult | None:
        """Let the original answer, and return the run's result if that shows that no model could pass."""
        doubts = self.gate.examine_original() if self.gate and self.out else []
        return InconclusiveResult.of(doubts) if doubts and not self.options.force else None

    def workspace(self, bytes_needed: int, free: set[str], *more: str) -> AbstractContextManager[Path]:
        """Return the folder to work in. Only the same job resumes from it, though the `free` options may differ.

        `more` is whatever else decides the output.
        """
        options = self.options
        budget = state_budget(self.options.state_memory, self.model.device)
        if self.out is None:
            return scratch(budget)
        settings = options.model_dump(mode="json", exclude=NOT_SETTINGS | free | {"device"})
        job: list[object] = [settings, str(self.model.layerwise.dtype), self.calibration.digest, digest(self._counted)]
        job.append(options.observations and file_sha256(options.observations))
        job += more
        return workspace(self.out, self.checkpoint.source, job, budget, bytes_needed)

    def pruner(self, work: Path) -> Pruner:
        return Pruner(
            self.model.layerwise, self.constraints, self.calibration, Journal(work), self.saved, self._counted
        )
