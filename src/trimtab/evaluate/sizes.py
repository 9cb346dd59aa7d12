"""Compares the files of one model at several sizes, in the words that the terminal and the report share."""

from collections.abc import Sequence

from trimtab.evaluate.result import GateResult
from trimtab.evaluate.summary import Comparison, comparison
from trimtab.evaluate.verdict import Finding


def sizes_table(results: Sequence[GateResult]) -> Comparison:
    """Return the gate's table with a row for each file, and with their KL and verdicts."""
    headings, (original, _) = comparison(results[0])
    rows = [[*original, "", ""]]
    for result in results:
        rows.append([*comparison(result).rows[1], f"{result.kl:.3f}", result.verdict or "none"])
    return Comparison([*headings, "KL", "Verdict"], rows)


def sizes_findings(results: Sequence[GateResult]) -> list[Finding]:
    return [Finding(result.verdict, result.name) for result in results if result.verdict]


def smallest_passing(results: Sequence[GateResult]) -> str:
    passing = [result for result in results if result.passed]
    if not passing:
        return "No size passed."
    return f"The smallest that passed is {min(passing, key=lambda result: result.bytes).name}."
