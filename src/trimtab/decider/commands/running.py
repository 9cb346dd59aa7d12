"""`trimtab device run`."""

import platform
from pathlib import Path

from trimtab.decider.device.files import ROWS_FILE, TIMING, Results, Run, TimingFile, kind_and_length, read_rows
from trimtab.decider.device.runner import run_rows, time_rows
from trimtab.decider.loading import open_bundle
from trimtab.decider.options import DeviceRunOptions
from trimtab.decider.results import DeviceRunResult
from trimtab.errors import InputError
from trimtab.manifests import read_manifest
from trimtab.outputs import check_free, publish_text
from trimtab.paths import expanded

MAKER = "trimtab device rows"


def run(options: DeviceRunOptions) -> DeviceRunResult:
    check_free(options.out)
    paths = [path for name in options.data for path in _files(expanded(name))]
    given = [(path.name, read_rows(path)) for path in paths if path.name != TIMING]
    timed = [one for path in paths if path.name == TIMING for one in read_manifest(path, TimingFile, MAKER).sets]
    precision = options.precision or ("fp16" if options.accelerator == "gpu" else "fp32")
    bundle = open_bundle(options.bundle, options.accelerator, precision, options.threads)
    bundle.check(strictly=False)
    graphs, head = bundle.host.graphs, bundle.decider.head
    if lacking := {one.L for one in (*(rows for _, rows in given), *timed)} - graphs.keys():
        raise InputError(f"{options.bundle} has no graph of length {min(lacking)}; use rows that were cut for it.")
    results = Results(
        device=f"{platform.system()} {platform.machine()}",
        accelerator=options.accelerator,
        precision=precision,
        runs=[Run(file=name, rows=run_rows(graphs[one.L], head, one.rows, one.pad_id)) for name, one in given],
        timings=[time_rows(graphs[one.L], one) for one in timed],
    )
    outcomes = [one for done in results.runs for one in done.rows]
    return DeviceRunResult(
        out=str(publish_text(results.model_dump_json(ensure_ascii=True), options.out)),
        rows=len(outcomes),
        broken=sum(one.is_broken for one in outcomes),
        timings=results.timings,
    )


def _files(path: Path) -> list[Path]:
    """A folder stands for all of its rows, and its timing rows."""
    if path.is_dir() and (found := [one for one in path.glob("rows_L*") if ROWS_FILE.fullmatch(one.name)]):
        return [*sorted(found, key=lambda one: kind_and_length(one.name)), *path.glob(TIMING)]
    if path.is_dir() or not (path.name == TIMING or ROWS_FILE.fullmatch(path.name)):
        raise InputError(f"--data {path} is not what `{MAKER}` writes; name its folder, or a file of rows in it.")
    return [path]
