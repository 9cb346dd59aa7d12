"""At `--effort best`, makes the file that `normal` would, and goes on with that unless the effort paid."""

from dataclasses import replace
from typing import NamedTuple

from trimtab.pipeline.budget import token_budget
from trimtab.pipeline.chosen_text import calibration_text
from trimtab.pipeline.compress import compress
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import EFFORTS
from trimtab.pipeline.measure import measure
from trimtab.pipeline.plan import plan
from trimtab.pipeline.prepare import TARGETS
from trimtab.pipeline.refine import refine
from trimtab.pipeline.runoff import runoff_score
from trimtab.pipeline.target import Finished, Target
from trimtab.pipeline.written_text import with_written_text
from trimtab.system.terminal import note


class Baseline(NamedTuple):
    inputs: Inputs
    target: Target


def prepare_baselines(inputs: Inputs) -> list[Baseline]:
    """Return each size's job at `normal` effort, if it has to beat that. A search for a limit would end elsewhere."""
    if not inputs.validation_gate or inputs.job.goal.within_limits:
        return []
    note("To be sure of beating --effort normal, its file is made too, from the same records.")
    return [_baseline(replace(inputs, job=job)) for job in inputs.job.by_size()]


def _baseline(inputs: Inputs) -> Baseline:
    job = replace(inputs.job, effort=EFFORTS["normal"])
    target = TARGETS[job.format](job, inputs.model, inputs.constraints)
    budget = token_budget(job.data.tokens, inputs.model)
    calibration, unwritten = calibration_text(job, inputs.original, inputs.splits, budget, target.quantizes)
    seen = inputs.seen_records | calibration.keys  # since it may be distilled too
    target.note_calibration(calibration, seen)
    baseline = replace(
        inputs, job=job, calibration=calibration, unwritten=unwritten, distillation=None, seen_records=seen
    )
    return Baseline(baseline, target)


def no_worse_than_baseline(best: Finished, baseline: Baseline) -> Finished:
    inputs, target = baseline
    judge = inputs.validation_gate
    assert judge
    work = best.model.work / inputs.job.effort.name
    work.mkdir(exist_ok=True)
    inputs = with_written_text(inputs, work)
    measurements = measure(inputs, target, work)
    outcome = plan(inputs, target, measurements, work).outcome
    model = compress(inputs, target, measurements, outcome.recipe, work)

    baseline_score = runoff_score(judge, target, model, "At --effort normal")
    best_score = runoff_score(judge, best.target, best.model, "At --effort best")
    if best_score.sound_kl <= baseline_score.sound_kl:
        return best
    note("The file of --effort normal is better, so it is taken, and distilled in its turn.")
    inputs = replace(inputs, distillation=best.inputs.distillation)
    return refine(Finished(inputs, target, replace(model, work=best.model.work), outcome))
