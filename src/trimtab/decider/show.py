"""What is said of deciders in a terminal."""

import json

from pydantic import BaseModel
from rich.text import Text

from trimtab.decider.parity import SHOWN, DecisionGateResult
from trimtab.decider.results import (
    DecideAskResult,
    DecideEvalResult,
    DecideTrainResult,
    DeviceRowsResult,
    DeviceRunResult,
)
from trimtab.tables import Line, new_table
from trimtab.terminal import printable


def decision_lines(result: BaseModel) -> list[Line]:
    """Nothing, for another command's result."""
    if isinstance(result, DecideTrainResult):
        return [result.describe(), f"Decider: {result.out}"]
    if isinstance(result, DecideAskResult):
        lines = [json.dumps(one.model_dump(), ensure_ascii=False) for one in result.responses]
        return [f"Responses: {result.out}"] if result.out else [*lines]
    if isinstance(result, DecideEvalResult):
        return _quality(result)
    if isinstance(result, DecisionGateResult):
        return [*result.findings(), result.verdict(), *[f"Report: {result.report}"] * bool(result.report)]
    if isinstance(result, DeviceRowsResult):
        return _rows(result)
    return _run(result) if isinstance(result, DeviceRunResult) else []


def _quality(result: DecideEvalResult) -> list[Line]:
    table = new_table("", "Questions", "Accuracy", "Calibration error", "Log loss")
    for name, one in [("all", result), *(result.types.items() if len(result.types) > 1 else ())]:
        table.add_row(
            name, f"{one.questions:,}", f"{one.accuracy:.1%}", f"{one.calibration_error:.3f}", f"{one.log_loss:.3f}"
        )
    return [table, *[f"Probabilities: {result.out}"] * bool(result.out)]


def _rows(result: DeviceRowsResult) -> list[Line]:
    table, unfit = new_table("File", "Rows"), result.fit_no_graph
    for name, count in result.files.items():
        table.add_row(name, f"{count:,}")
    return [
        table,
        *[f"{len(unfit):,} row(s) fit no graph, such as {', '.join(unfit[:SHOWN])}."] * bool(unfit),
        f"{result.near_ties:,} near-tie(s). {result.red_arm.describe()}",
        f"Rows: {result.out}",
    ]


def _run(result: DeviceRunResult) -> list[Line]:
    table = new_table("Timed", "L", "Median ms", "Without the write and the read")
    for one in result.timings:
        name = Text(printable(one.name) + " (synthetic)" * one.synthetic)
        table.add_row(name, str(one.L), f"{one.ms:.1f}", f"{one.run_only_ms:.1f}")
    ran = f"Ran {result.rows:,} rows, of which {result.broken:,} had non-finite or all-zero states."
    return [*[table] * bool(result.timings), ran, f"Results, for `trimtab gate`: {result.out}"]
