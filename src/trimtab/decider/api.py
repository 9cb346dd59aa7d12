"""The public functions behind `trimtab decide` and `trimtab device`. Each imports torch only if it needs it."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from trimtab.decider.calibration import quality, quality_by_type
from trimtab.decider.decider import Decider
from trimtab.decider.device.files import Results, hashes
from trimtab.decider.options import (
    DecideAskOptions,
    DecideEvalOptions,
    DeciderOptions,
    DecideTrainOptions,
    DeviceRowsOptions,
    DeviceRunOptions,
)
from trimtab.decider.parity import is_near_tie
from trimtab.decider.results import (
    DecideAskResult,
    DecideEvalResult,
    DecideTrainResult,
    DeviceRowsResult,
    DeviceRunResult,
)
from trimtab.decider.schema import DecisionRequest, labels_of
from trimtab.system.manifests import read_manifest
from trimtab.system.outputs import check_free, publish, publish_file, publish_text
from trimtab.system.paths import expanded
from trimtab.system.progress import counted


def decide_train(options: DecideTrainOptions) -> DecideTrainResult:
    """Train a pointer head and a LoRA, fit the temperature, and save the merged model with its head."""
    from trimtab.decider import training
    from trimtab.formats.safetensors.spill import Budget
    from trimtab.layerwise.loading import open_model
    from trimtab.layerwise.workspace import scratch_beside

    started = time.monotonic()
    check_free(options.out)
    train, validation = training.read_splits(options.data, options.holdout, options.encoding)
    model = open_model(options.model, options.device, loaded_whole=True)
    checkpoint = model.checkpoint
    check_free(options.out, checkpoint.source.folder)
    with scratch_beside(options.out, Budget(host=0), checkpoint.parameters * checkpoint.dtype.itemsize) as work:
        decider = training.untrained_decider(model)
        train_rows = decider.checked(decider.layout.all_rows(train))
        validation_rows = decider.checked(decider.layout.all_rows(validation))
        head = training.train(decider, train, options.epochs, options.rank, options.learning_rate, options.seed)
        folder = work / "unfinished"
        training.save_backbone(decider, checkpoint.dtype, folder)
        del decider  # to make room for the saved model
        temperature, figures = training.calibrate(folder, model.device, head, validation_rows, labels_of(validation))
        result = DecideTrainResult(
            **dict(figures),
            trained_questions=len(train_rows),
            temperature=temperature,
            seconds=time.monotonic() - started,
        )
        training.write_companions(checkpoint.source, folder, result.describe())
        result.out = str(publish(folder, options.out))
    return result


def decide_ask(options: DecideAskOptions) -> DecideAskResult:
    """Answer the requests in some files."""
    requests, decider = _open_for_requests(options, labelled=False)
    responses = list(map(decider.respond, counted(requests, "Answering", f"/{len(requests):,}")))
    return DecideAskResult(
        responses=responses,
        answers=responses[0].answers if len(responses) == 1 else None,
        out=_write_lines((response.model_dump() for response in responses), options.out),
    )


def decide_eval(options: DecideEvalOptions) -> DecideEvalResult:
    """Measure a decider's accuracy and calibration on labelled requests."""
    requests, decider = _open_for_requests(options, labelled=True)
    rows = decider.layout.all_rows(requests)
    questions = [question for request in requests for question in request.questions.values()]
    answers = decider.probabilities(rows, "Answering")
    labels = labels_of(requests)
    lines = (
        {"key": row.key, "label": question.label, "probabilities": dict(zip(question.keys, answer, strict=True))}
        for row, question, answer in zip(rows, questions, answers, strict=True)
    )
    types = quality_by_type(answers, labels, [question.type for question in questions])
    return DecideEvalResult(**dict(quality(answers, labels)), types=types, out=_write_lines(lines, options.out))


def device_rows(options: DeviceRowsOptions) -> DeviceRowsResult:
    """Cut the fixtures that a device runs, from the float32 checkpoint that the bundle was made from."""
    from trimtab.decider import loading
    from trimtab.decider.device import fixtures, judging
    from trimtab.decider.files import read_requests

    check_free(options.out)
    requests = read_requests(options.data, options.encoding)
    bundle = loading.open_bundle(options.bundle)
    results = read_manifest(options.results, Results, "trimtab device run") if options.results else None
    bundle.check(strictly=False)
    source = loading.find_checkpoint(options.model) if options.model else loading.find_exported(bundle)
    check_free(options.out, source.folder, bundle.source.folder)
    if results:
        judging.check_keys(results, fixtures.possible_keys(bundle.decider.layout, requests, bundle.host.context))
    decider = loading.open_checkpoint(source, options.device)
    bundle.decider.layout.check(decider.layout.sample(requests))
    sources = {
        "data": hashes(map(expanded, options.data)),
        "bundle": bundle.hashes,
        "oracle": hashes([*loading.deciding_files(source), *(source.weight_files if source.config else ())]),
        "results": hashes([options.results] if options.results else []),
    }
    oracle = fixtures.make_oracle(decider, requests, bundle.host.context)
    oracle.fingerprint = loading.fingerprint(source)
    files = fixtures.cut_files(oracle, bundle.host, judging.judge_results(oracle, results).broken if results else [])
    timing = fixtures.timing_file(bundle.host, decider.layout, requests)
    return DeviceRowsResult(
        out=str(publish_file(lambda folder: fixtures.write_files(folder, files, timing, oracle, sources), options.out)),
        files={name: len(file.rows) for name, file in files.items()},
        fit_no_graph=oracle.fit_no_graph,
        near_ties=sum(is_near_tie(oracle.probabilities[row.key]) for row in oracle.rows[:-1]),
        red_arm=oracle.red_arm,
    )


def device_run(options: DeviceRunOptions) -> DeviceRunResult:
    """Run and time fixtures on this machine's CPU or GPU, and write the results that `gate` judges."""
    from trimtab.decider.device.runner import read_fixtures, run_fixtures
    from trimtab.decider.loading import open_bundle

    check_free(options.out)
    files, timed = read_fixtures(options.data)
    precision = options.precision or ("fp16" if options.accelerator == "gpu" else "fp32")
    bundle = open_bundle(options.bundle, options.accelerator, precision, options.threads)
    bundle.check(strictly=False)
    results = run_fixtures(bundle, files, timed)
    outcomes = [row for run in results.runs for row in run.rows]
    out = str(publish_text(results.model_dump_json(ensure_ascii=True), options.out))
    broken = sum(outcome.is_broken for outcome in outcomes)
    return DeviceRunResult(out=out, rows=len(outcomes), broken=broken, timings=results.timings)


def open_decider(options: DeciderOptions) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Load a decider once. The function that is returned takes one request at a time, and gives its response."""
    from trimtab.decider.loading import open_decider

    return open_decider(options.decider, options.device, options.threads).answer


def _open_for_requests(
    options: DecideAskOptions | DecideEvalOptions, labelled: bool
) -> tuple[list[DecisionRequest], Decider]:
    """Read the requests and load the decider. A request that is too long is refused before any is answered."""
    from trimtab.decider.files import read_requests
    from trimtab.decider.loading import open_decider

    if options.out:
        check_free(options.out)
    requests = read_requests(options.data, options.encoding, labelled=labelled)
    decider = open_decider(options.decider, options.device, options.threads)
    for request in requests:
        decider.rows(request)
    return requests, decider


def _write_lines(values: Iterable[object], out: Path | None) -> str | None:
    return str(publish_text("".join(json.dumps(value) + "\n" for value in values), out)) if out else None
