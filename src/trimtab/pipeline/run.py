"""The main path. `export` is this function with pruning off, and a checkpoint is it with quantization off."""

import time
from dataclasses import replace

from trimtab.evaluate.verdict import InconclusiveResult
from trimtab.layerwise import ranks
from trimtab.pipeline.baseline import no_worse_than_baseline, prepare_baselines
from trimtab.pipeline.compress import compress
from trimtab.pipeline.forecast import forecast
from trimtab.pipeline.gate import gate, reasons_none_could_pass
from trimtab.pipeline.job import Job, Outcome
from trimtab.pipeline.measure import measure
from trimtab.pipeline.plan import plan
from trimtab.pipeline.prepare import prepare, prepare_sizes
from trimtab.pipeline.publish import publish
from trimtab.pipeline.refine import refine
from trimtab.pipeline.target import Finished
from trimtab.pipeline.timing import step_names
from trimtab.pipeline.work import work_folder
from trimtab.pipeline.written_text import with_written_text
from trimtab.system.progress import overall


def run_pipeline(job: Job) -> list[Outcome] | InconclusiveResult:
    """Return an outcome for each size. They share the text and the measurements."""
    started = time.monotonic()
    with overall(*step_names(job)) as steps:
        inputs, target = prepare(job)
        sizes = prepare_sizes(inputs, target)
        baselines = prepare_baselines(inputs)
        steps.expect(forecast(inputs, target, baselines[-1] if baselines else None))
        doubts = reasons_none_could_pass(inputs)
        if doubts and not job.force:
            return InconclusiveResult.of(doubts)

        with work_folder(inputs, target) as work:
            inputs = with_written_text(inputs, work)

            steps.begin("measure")
            measurements = measure(inputs, target, work)

            steps.begin("plan")
            plans = [plan(replace(inputs, job=size.job), size.target, measurements, work) for size in sizes]
            if job.out is None:
                return [planned.outcome for planned in plans]

            steps.begin("compress")
            models = []
            for planned in plans:
                model = compress(planned.inputs, planned.target, measurements, planned.outcome.recipe, work)
                models.append(Finished(planned.inputs, planned.target, model, planned.outcome))

            if inputs.distillation:
                steps.begin("refine")
                models = list(map(refine, models))
            if baselines:
                steps.begin("compare")
                models = list(map(no_worse_than_baseline, models, baselines))
            if not ranks.is_main():
                return [model.outcome for model in models]
            for finished in models:
                finished.outcome.seconds_before_gate = time.monotonic() - started

            if inputs.gate:
                steps.begin("gate")
            return [publish(model, gate(model)) for model in models]
