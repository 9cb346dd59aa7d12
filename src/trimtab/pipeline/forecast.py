"""Says what a job will take in time, memory and disk. A dry run has downloaded no weights by then."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trimtab.layerwise.devices import free_bytes
from trimtab.layerwise.workspace import state_budget
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.measure import needs_of
from trimtab.pipeline.room import room_for
from trimtab.pipeline.target import Target
from trimtab.pipeline.timing import estimate_seconds
from trimtab.system.partials import resumable_folders
from trimtab.system.terminal import note


def forecast(inputs: Inputs, target: Target, baseline: tuple[Inputs, Target] | None) -> Mapping[str, float]:
    """Return each step's estimated seconds. A dry run tells of the real one."""
    job = inputs.job
    real = _for_real(inputs)
    if not (any(needs_of(real, target)) or (inputs.calibration.rows and inputs.corrects_layers)):
        return {}

    least, most = estimate_seconds(real, target)
    if baseline:
        baseline_inputs, baseline_target = baseline
        judged = replace(_for_real(baseline_inputs), gate=inputs.validation_gate)
        baseline_least, baseline_most = estimate_seconds(judged, baseline_target)
        least["compare"] = sum(baseline_least.values())
        most["compare"] = sum(baseline_most.values())
    files = len(job.by_size())
    for seconds in (least, most):
        seconds.update({step: files * seconds[step] for step in seconds.keys() - {"prepare", "measure"}})
    low = math.ceil(sum(least.values()) / 60)
    high = math.ceil(sum(most.values()) / 60)
    minutes = f"{low:,} to {high:,}" if high > low else f"{low:,}"
    device = inputs.model.device
    room = room_for(inputs, target, state_budget(job.state_memory, device))
    note(
        f"{'This' if job.out else 'The real run'} should take about {minutes} min on {device}, with "
        f"{room.memory / 1e9:.1f} GB of its memory and {(room.disk + target.disk_bytes()) / 1e9:.1f} GB of disk "
        "besides the original (estimates)."
    )
    if job.out and resumable_folders(job.out):
        note("It takes less if it can resume the earlier run's work.")
    if room.memory > free_bytes(device):
        note(f"Only {free_bytes(device) / 1e9:.1f} GB is free. If it runs out, the same command resumes the work.")
    return {step: (least[step] + most[step]) / 2 for step in most}


def _for_real(inputs: Inputs) -> Inputs:
    return inputs if inputs.job.out else replace(inputs, job=replace(inputs.job, out=Path()))
