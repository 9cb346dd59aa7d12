"""The folder that a job works in. Only the same job finds it again, and resumes from it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from trimtab.data.rows import digest
from trimtab.layerwise import ranks
from trimtab.layerwise.workspace import scratch, scratch_beside, state_budget, workspace
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.room import room_for
from trimtab.pipeline.target import Target
from trimtab.system.paths import file_sha256


@contextmanager
def work_folder(inputs: Inputs, target: Target) -> Iterator[Path]:
    """Join the other ranks, and yield the folder."""
    has_work_to_share = inputs.calibration.rows or inputs.saved_observations
    with ranks.joined(inputs.model.device) if has_work_to_share else nullcontext(), _folder(inputs, target) as folder:
        yield folder


def _folder(inputs: Inputs, target: Target) -> AbstractContextManager[Path]:
    job = inputs.job
    budget = state_budget(job.state_memory, inputs.model.device)
    if job.out is None:
        return scratch(budget)
    if not (inputs.calibration.rows or inputs.gate or job.pruning):  # a plain export is too short to resume
        return scratch_beside(job.out, budget, target.disk_bytes())
    needed = room_for(inputs, target, budget).work + (target.disk_bytes() if ranks.is_main() else 0)
    return workspace(job.out, inputs.checkpoint.source, _identity(inputs), budget, needed)


def _identity(inputs: Inputs) -> list[object]:
    """Return all that decides the work, besides the source. Files count by their contents, and not by their names."""
    job = inputs.job
    goal = job.goal
    limit = job.criteria.limits.max_kl if goal.within_limits else None
    if job.format == "gguf":  # each file has a name of its own, so another size or limit reuses the measurements
        goal = replace(goal, size=None, bits=None, memory=None)
        limit = None
    pruning = job.pruning and replace(job.pruning, observations=None, reference=None)
    observations = inputs.constraints.pruning.observations
    return [
        repr((job.format, job.scheme, goal, limit, pruning, job.effort, inputs.model.layerwise.layout)),
        inputs.calibration.digest,
        inputs.expected_tokens,
        inputs.validation_gate and job.data.tokens,  # which is the baseline's budget too
        inputs.unwritten and job.criteria.sequence_length,
        digest(inputs.vocabulary_rows),
        inputs.distillation and digest(inputs.distillation.rows.each()),
        observations and file_sha256(observations),
    ]
