"""Says what a job will take in time, memory and disk. A dry run has downloaded no weights by then."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from trimtab.layerwise.devices import free_bytes
from trimtab.layerwise.workspace import state_budget
from trimtab.pipeline.baseline import Baseline
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.measure import needs_of
from trimtab.pipeline.room import room_for
from trimtab.pipeline.target import Target
from trimtab.pipeline.timing import Seconds, estimate_seconds
from trimtab.system.partials import resumable_folders
from trimtab.system.terminal import note

SHARED_STEPS = {"prepare", "measure"}  # by files of several sizes


def forecast(inputs: Inputs, target: Target, baseline: Baseline | None) -> Mapping[str, float]:
    """Return each step's estimated seconds. A dry run tells of the real one."""
    job = inputs.job
    real = _for_real(inputs)
    if not (any(needs_of(real, target)) or (inputs.calibration.rows and inputs.corrects_layers)):
        return {}

    steps = estimate_seconds(real, target)
    if baseline:
        judged = replace(_for_real(baseline.inputs), gate=inputs.validation_gate)
        making = estimate_seconds(judged, baseline.target).values()
        distilling = Seconds(0, steps["refine"].most)  # only if it wins
        steps["compare"] = Seconds.total([*making, distilling])
    for step in steps.keys() - SHARED_STEPS:
        steps[step] = steps[step].times(len(job.by_size()))
    total = Seconds.total(steps.values())
    low = math.ceil(total.least / 60)
    high = math.ceil(total.most / 60)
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
    return {step: fmean(seconds) for step, seconds in steps.items()}


def _for_real(inputs: Inputs) -> Inputs:
    return inputs if inputs.job.out else replace(inputs, job=replace(inputs.job, out=Path()))
