"""At `--effort best`, makes the file that `normal` would, and takes that unless the effort paid."""

from dataclasses import replace

from trimtab.pipeline.compress import compress
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.measure import measure
from trimtab.pipeline.plan import plan
from trimtab.pipeline.runoff import runoff_score
from trimtab.pipeline.target import Finished, Target
from trimtab.pipeline.written_text import with_written_text
from trimtab.system.terminal import note


def no_worse_than_baseline(best: Finished, baseline: tuple[Inputs, Target]) -> Finished:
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
    note("The greater effort did not pay, so the file of --effort normal is taken.")
    return Finished(inputs, target, replace(model, work=best.model.work), outcome)
