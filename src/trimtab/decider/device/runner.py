"""Does with the rows what a phone's app does: runs them, and times them."""

import platform
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.decider.device.files import (
    ROWS_FILE,
    TIMING,
    DeviceTiming,
    Results,
    Rows,
    Run,
    TimingFile,
    TimingRows,
    kind_and_length,
    read_rows,
)
from trimtab.decider.head import Head
from trimtab.decider.layout import DecisionRow
from trimtab.decider.parity import RowOutcome
from trimtab.errors import InputError
from trimtab.system.manifests import read_manifest
from trimtab.system.paths import expanded
from trimtab.system.progress import progress

if TYPE_CHECKING:
    from trimtab.decider.device.bundle import Bundle
    from trimtab.decider.device.host import CompiledGraph

WARM_UPS = 5
CALLS = 20
MAKER = "trimtab device rows"


def read_fixtures(names: Sequence[str]) -> tuple[list[tuple[str, Rows]], list[TimingRows]]:
    """Return each file of rows with its name, and the sets to time. A folder stands for all its rows and its timing."""
    paths = list[Path]()
    for path in map(expanded, names):
        found = [file for file in path.glob("rows_L*") if ROWS_FILE.fullmatch(file.name)]
        if found:
            paths += [*sorted(found, key=lambda file: kind_and_length(file.name)), *path.glob(TIMING)]
        elif not path.is_dir() and (path.name == TIMING or ROWS_FILE.fullmatch(path.name)):
            paths.append(path)
        else:
            raise InputError(f"--data {path} is not what `{MAKER}` writes; name its folder, or a file of rows in it.")
    files = [(path.name, read_rows(path)) for path in paths if path.name != TIMING]
    return files, [
        timing_set
        for path in paths
        if path.name == TIMING
        for timing_set in read_manifest(path, TimingFile, MAKER).sets
    ]


def run_fixtures(bundle: "Bundle", files: list[tuple[str, Rows]], timed: list[TimingRows]) -> Results:
    """Run and time the rows, once it is known that each has a graph that compiles and takes it."""
    graphs = bundle.host.graphs
    head = bundle.decider.head
    for group in [*(rows for _, rows in files), *timed]:
        if group.L not in graphs:
            raise InputError(f"{bundle.source.name} has no graph of length {group.L}; use rows that were cut for it.")
        for row in group.rows:
            graphs[group.L].write(row.ids, group.pad_id)
    return Results(
        device=f"{platform.system()} {platform.machine()}",
        accelerator=bundle.accelerator.name,
        precision=bundle.accelerator.precision,
        runs=[Run(file=name, rows=run_rows(graphs[file.L], head, file.rows, file.pad_id)) for name, file in files],
        timings=[time_rows(graphs[timing_set.L], timing_set) for timing_set in timed],
    )


def run_rows(graph: "CompiledGraph", head: Head, rows: Sequence[DecisionRow], pad_id: int) -> list[RowOutcome]:
    label = f"Running at L{graph.length} on the {graph.file.accelerator.name.upper()}"
    return [head.outcome(row, graph.states(row.ids, pad_id)) for row in progress(rows, label)]


def time_rows(graph: "CompiledGraph", timed: TimingRows) -> DeviceTiming:
    whole = []
    running = []
    for _ in progress(range(WARM_UPS + CALLS), f"Timing {timed.name}"):
        started = time.perf_counter()
        inside = 0.0
        for row in timed.rows:
            graph.write(row.ids, timed.pad_id)
            written = time.perf_counter()
            graph.run()
            inside += time.perf_counter() - written
            graph.read()
        whole.append(time.perf_counter() - started)
        running.append(inside)
    ms = round(1000 * statistics.median(whole[WARM_UPS:]), 3)
    run_only_ms = round(1000 * statistics.median(running[WARM_UPS:]), 3)
    return DeviceTiming(name=timed.name, L=timed.L, synthetic=timed.synthetic, ms=ms, run_only_ms=run_only_ms)
