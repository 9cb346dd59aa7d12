"""The public functions behind `trimtab decide` and `trimtab device`. Each imports torch only if it needs it."""

from collections.abc import Callable, Mapping
from typing import Any

from trimtab.decider.options import (
    DecideAskOptions,
    DecideEvalOptions,
    DeciderOptions,
    DecideTrainOptions,
    DeviceRowsOptions,
    DeviceRunOptions,
)
from trimtab.decider.results import (
    DecideAskResult,
    DecideEvalResult,
    DecideTrainResult,
    DeviceRowsResult,
    DeviceRunResult,
)


def decide_train(options: DecideTrainOptions) -> DecideTrainResult:
    """Train a pointer head and a LoRA, fit the temperature, and save the merged model with its head."""
    from trimtab.decider.commands.train import run

    return run(options)


def decide_ask(options: DecideAskOptions) -> DecideAskResult:
    """Answer the requests in some files."""
    from trimtab.decider.commands.ask import ask

    return ask(options)


def decide_eval(options: DecideEvalOptions) -> DecideEvalResult:
    """Measure a decider's accuracy and calibration on labelled requests."""
    from trimtab.decider.commands.ask import evaluate

    return evaluate(options)


def device_rows(options: DeviceRowsOptions) -> DeviceRowsResult:
    """Cut the fixtures that a device runs, from the float32 checkpoint that the bundle was made from."""
    from trimtab.decider.commands.rows import run

    return run(options)


def device_run(options: DeviceRunOptions) -> DeviceRunResult:
    """Run and time fixtures on this machine's CPU or GPU, and write the results that `gate` judges."""
    from trimtab.decider.commands.running import run

    return run(options)


def open_decider(options: DeciderOptions) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Load a decider once. The function that is returned takes one request at a time, and gives its response."""
    from trimtab.decider.loading import open_decider

    return open_decider(options.decider, options.device, options.threads).answer
