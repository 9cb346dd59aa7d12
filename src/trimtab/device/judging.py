"""Brings a bundle, or a device's results, before the gate."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trimtab.decisions.head import Head
from trimtab.device.files import Oracle, Results, kind_and_length
from trimtab.device.fixtures import rows_of
from trimtab.device.runner import run_rows
from trimtab.errors import InputError
from trimtab.parity.decisions import DecisionGateResult, Outcome, judge
from trimtab.terminal import note

if TYPE_CHECKING:
    from trimtab.device.host import Host

SPOT_ROWS = 4  # for a graph that is no row's shortest


def judge_outcomes(oracle: Oracle, outcomes: Sequence[Outcome], missing: Sequence[str] = ()) -> DecisionGateResult:
    sizes = {row.key: len(row.ids) for row in oracle.rows}
    tokens = sum(sizes[one.key] for one in outcomes if one.key != oracle.red_arm.key)
    return judge(oracle.probabilities, outcomes, missing, oracle.red_arm, tokens)


def judge_graphs(oracle: Oracle, host: "Host", head: Head) -> DecisionGateResult:
    """Each row takes the graph that an app would give it. Every graph runs a few, and the red arm."""
    outcomes, shorter = [], 0
    for length, graph in host.graphs.items():
        fitting = rows_of(oracle, "rows", length)
        red = [row for row in fitting if row.key == oracle.red_arm.key]
        plain = [row for row in fitting if row not in red]
        rows = [row for row in plain if len(row.ids) > shorter] or plain[:SPOT_ROWS]
        outcomes += run_rows(graph, head, rows + red, host.pad_id)
        shorter = length
    return judge_outcomes(oracle, outcomes, [row.key for row in oracle.rows if len(row.ids) > host.context])


def judge_results(oracle: Oracle, results: Results) -> DecisionGateResult:
    """A run owes every row of the file that it names."""
    outcomes = [one for run in results.runs for one in run.rows]
    if strange := [one.key for one in outcomes if one.key not in oracle.probabilities]:
        raise InputError(f"The results have a row {strange[0][:80]!r} that --data lacks; give the rows that were run.")
    missing = [] if outcomes else [row.key for row in oracle.rows]
    for run in results.runs:
        found = {one.key for one in run.rows}
        missing += [row.key for row in rows_of(oracle, *kind_and_length(run.file)) if row.key not in found]
    if unrun := oracle.probabilities.keys() - {oracle.red_arm.key, *missing, *(one.key for one in outcomes)}:
        note(f"{len(unrun):,} rows of the data are in none of the files that were run.")
    return judge_outcomes(oracle, outcomes, list(dict.fromkeys(missing)))
