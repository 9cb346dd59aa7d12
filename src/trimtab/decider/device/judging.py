"""Judges a bundle, or a device's results, against the oracle."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.decider.device.files import Oracle, Results, kind_and_length, read_rows
from trimtab.decider.device.fixtures import rows_of
from trimtab.decider.device.runner import run_rows
from trimtab.decider.head import Head
from trimtab.decider.parity import DecisionGateResult, RowOutcome, judge
from trimtab.errors import InputError
from trimtab.system.terminal import note

if TYPE_CHECKING:
    from trimtab.decider.device.host import Host

FEWEST_ROWS = 4


def judge_runs(
    oracle: Oracle, runs: Mapping[str, Sequence[RowOutcome]], missing: Sequence[str] = ()
) -> DecisionGateResult:
    sizes = {row.key: len(row.ids) for row in oracle.rows[:-1]}
    keys = [outcome.key for run in runs.values() for outcome in run]
    result = judge(oracle.probabilities, runs, missing, oracle.red_arm, sum(sizes.get(key, 0) for key in keys))
    result.left_out = len(sizes.keys() - {*keys, *missing}) + len(oracle.fit_no_graph)
    return result


def judge_graphs(oracle: Oracle, host: "Host", head: Head) -> DecisionGateResult:
    """Judge each row on the graph that an app would give it. A graph that few rows take runs shorter ones too."""
    outcomes = []
    shorter = 0
    for length, graph in host.graphs.items():
        fitting = sorted((row for row in oracle.rows[:-1] if len(row.ids) <= length), key=lambda row: -len(row.ids))
        rows = fitting[: max(FEWEST_ROWS, sum(len(row.ids) > shorter for row in fitting))]
        if not rows:
            note(f"No row fits the graph of {length} tokens, so it is not checked; add shorter requests to --data.")
        control = [row for row in oracle.rows[-1:] if len(row.ids) <= length]
        outcomes += run_rows(graph, head, rows + control, host.pad_id)
        shorter = length
    return judge_runs(oracle, {"the bundle": outcomes}, [row.key for row in oracle.rows if len(row.ids) > host.context])


def check_keys(results: Results, known: Container[str]) -> None:
    unknown = [outcome.key for run in results.runs for outcome in run.rows if outcome.key not in known]
    if unknown:
        raise InputError(f"The results have a row {unknown[0][:80]!r} that --data lacks; give the rows that were run.")


def judge_results(oracle: Oracle, results: Results, folder: Path | None = None) -> DecisionGateResult:
    """Judge a device's runs. Each owes every row of the file that it names, which is in `folder` or is cut again."""
    check_keys(results, oracle.probabilities)
    runs = dict[str, list[RowOutcome]]()
    missing = dict[str, None]()
    for number, run in enumerate(results.runs, 1):
        owed = read_rows(folder / run.file).rows if folder else rows_of(oracle, *kind_and_length(run.file))
        runs[f"run {number} ({run.file})"] = run.rows
        found = {outcome.key for outcome in run.rows}
        missing |= {row.key: None for row in owed if row.key not in found}
    return judge_runs(oracle, runs, list(missing))
