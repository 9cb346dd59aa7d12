"""What a phone's app does with the rows: it runs them, and times them."""

import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trimtab.decider.device.files import Timing, TimingRows
from trimtab.decider.head import Head
from trimtab.decider.layout import Row
from trimtab.decider.parity import Outcome
from trimtab.terminal import progress

if TYPE_CHECKING:
    from trimtab.decider.device.host import Graph

WARM_UPS, CALLS = 5, 20


def run_rows(graph: "Graph", head: Head, rows: Sequence[Row], pad_id: int) -> list[Outcome]:
    outcomes = []
    for row in progress(rows, f"Running at L{graph.length} on the {graph.file.accelerator.name.upper()}"):
        states = graph.states(row.ids, pad_id)
        outcomes.append(Outcome.of(row.key, head.probabilities(row, states), states))
    return outcomes


def time_rows(graph: "Graph", timed: TimingRows) -> Timing:
    whole, running = [], []
    for _ in progress(range(WARM_UPS + CALLS), f"Timing {timed.name}"):
        started, inside = time.perf_counter(), 0.0
        for row in timed.rows:
            graph.write(row.ids, timed.pad_id)
            written = time.perf_counter()
            graph.run()
            inside += time.perf_counter() - written
            graph.read()
        whole.append(time.perf_counter() - started)
        running.append(inside)
    ms, run_only_ms = (round(1000 * statistics.median(seconds[WARM_UPS:]), 3) for seconds in (whole, running))
    return Timing(name=timed.name, L=timed.L, synthetic=timed.synthetic, ms=ms, run_only_ms=run_only_ms)
