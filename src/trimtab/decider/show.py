"""Shows the results of `trimtab decide` and `trimtab device` in a terminal."""

import json

from pydantic import BaseModel
from rich.text import Text

from trimtab.decider import results
from trimtab.decider.parity import SHOWN, DecisionGateResult
from trimtab.system.tables import Line, new_table
from trimtab.system.terminal import printable


def decision_lines(result: BaseModel) -> list[Line]:
    """Return the lines that show a result, or none if it is another command's."""
    if isinstance(result, results.DecideTrainResult):
        return [result.describe(), f"Decider: {result.out}"]
    if isinstance(result, results.DecideAskResult):
        lines = [json.dumps(response.model_dump(), ensure_ascii=False) for response in result.responses]
        return [f"Responses: {result.out}"] if result.out else [*lines]
    if isinstance(result, results.DecideEvalResult):
        return _quality(result)
    if isinstance(result, DecisionGateResult):
        return [*result.findings(), result.describe_verdict(), *([f"Report: {result.report}"] if result.report else [])]
    if isinstance(result, results.DeviceRowsResult):
        return _rows(result)
    return _run(result) if isinstance(result, results.DeviceRunResult) else []


def _quality(result: results.DecideEvalResult) -> list[Line]:
    table = new_table("", "Questions", "Accuracy", "Calibration error", "Log loss")
    for name, part in [("all", result), *(result.types.items() if len(result.types) > 1 else ())]:
        figures = f"{part.accuracy:.1%}", f"{part.calibration_error:.3f}", f"{part.log_loss:.3f}"
        table.add_row(name, f"{part.questions:,}", *figures)
    return [table, f"Probabilities: {result.out}"] if result.out else [table]


def _rows(result: results.DeviceRowsResult) -> list[Line]:
    table = new_table("File", "Rows")
    unfit = result.fit_no_graph
    for name, count in result.files.items():
        table.add_row(name, f"{count:,}")
    lines: list[Line] = [table]
    if unfit:
        lines.append(f"{len(unfit):,} row(s) fit no graph, such as {', '.join(unfit[:SHOWN])}.")
    return [*lines, f"{result.near_ties:,} near-tie(s). {result.red_arm.describe()}", f"Rows: {result.out}"]


def _run(result: results.DeviceRunResult) -> list[Line]:
    table = new_table("Timed", "L", "Median ms", "Without the write and the read")
    for timing in result.timings:
        name = Text(printable(timing.name) + (" (synthetic)" if timing.synthetic else ""))
        table.add_row(name, str(timing.L), f"{timing.ms:.1f}", f"{timing.run_only_ms:.1f}")
    ran = f"Ran {result.rows:,} rows, of which {result.broken:,} had non-finite or all-zero states."
    return [*([table] if result.timings else []), ran, f"Results, for `trimtab gate`: {result.out}"]
