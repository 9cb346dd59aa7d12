"""Step 6: measures the model on held-out records, for a verdict of passed, failed or inconclusive."""

from trimtab.evaluate.gate import Gate, Measured
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.limit import Judgement
from trimtab.pipeline.target import CompressedModel, Finished, Target
from trimtab.system.terminal import note


def reasons_none_could_pass(inputs: Inputs) -> list[str]:
    """Let the original answer the problems before the long work, which would be wasted on too little evidence."""
    return inputs.gate.examine_original() if inputs.gate else []


def gate(finished: Finished) -> Measured | None:
    inputs, target, model, _ = finished
    if not (inputs.gate and inputs.job.out):
        return None
    measured = inputs.gate.measure_staged(target.open(model.path, inputs.job.out.name), model.path)
    measured.result.calibration_records = len(inputs.calibration.records)
    return measured


def judge_attempt(search_gate: Gate, target: Target, model: CompressedModel) -> tuple[float, Judgement]:
    """Measure a model of a search for a limit. Its figures only steer, so they count however few the records are."""
    measured = search_gate.measure_staged(target.open(model.path), model.path, timed=False)
    result = measured.result
    task = result.task
    drop = f" and a drop of {task.drop:.1%}" if task else ""
    note(f"KL {result.kl:.4f}{drop} on the validation records")
    drops_too_much = task is not None and task.max_drop is not None and task.drop > task.max_drop
    passes_the_rest = not (measured.faults or drops_too_much)
    return result.kl, Judgement.of(result.kl_interval, result.max_kl, passes_the_rest)
