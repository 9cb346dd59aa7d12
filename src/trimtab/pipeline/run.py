"""The main path. `export` is this function with pruning off, and a checkpoint is it with quantization off."""

import time

from trimtab.evaluate.verdict import InconclusiveResult
from trimtab.layerwise import ranks
from trimtab.pipeline.baseline import Finished, no_worse_than_baseline
from trimtab.pipeline.compress import compress
from trimtab.pipeline.forecast import forecast
from trimtab.pipeline.gate import gate, reasons_none_could_pass
from trimtab.pipeline.job import Job, Outcome
from trimtab.pipeline.measure import measure
from trimtab.pipeline.plan import plan
from trimtab.pipeline.prepare import prepare, prepare_baseline
from trimtab.pipeline.publish import publish
from trimtab.pipeline.refine import refine
from trimtab.pipeline.timing import step_names
from trimtab.pipeline.work import work_folder
from trimtab.pipeline.written_text import with_written_text
from trimtab.system.progress import overall


def run_pipeline(job: Job) -> Outcome | InconclusiveResult:
    started = time.monotonic()
    with overall(*step_names(job)) as steps:
        inputs, target = prepare(job)
        baseline = prepare_baseline(inputs)
        steps.expect(forecast(inputs, target, baseline))
        doubts = reasons_none_could_pass(inputs)
        if doubts and not job.force:
            return InconclusiveResult.of(doubts)

        with work_folder(inputs, target) as work:
            inputs = with_written_text(inputs, work)

            steps.begin("measure")
            measurements = measure(inputs, target, work)

            steps.begin("plan")
            recipe, frontier = plan(inputs, target, measurements, work)
            outcome = Outcome(recipe, frontier, inputs.calibration_tokens, inputs.written_tokens)
            if job.out is None:
                return outcome

            steps.begin("compress")
            model = compress(inputs, target, measurements, recipe, work)

            judge = inputs.validation_gate
            if judge and inputs.distillation:
                steps.begin("refine")
                model, outcome.training = refine(inputs, inputs.distillation, judge, target, recipe, model)
            if judge and baseline:
                steps.begin("compare")
                best = Finished(inputs, target, model, outcome)
                inputs, target, model, outcome = no_worse_than_baseline(best, judge, *baseline)
            if not ranks.is_main():
                return outcome
            outcome.seconds_before_gate = time.monotonic() - started

            measured = None
            if inputs.gate:
                steps.begin("gate")
                measured = gate(inputs.gate, inputs, target, model, job.out)

            return publish(inputs, target, model, measured, outcome, job.out)
