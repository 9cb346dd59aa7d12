"""The part of a model card that gives the gate's verdict and figures."""

from trimtab.evaluate.result import GateResult
from trimtab.evaluate.summary import comparison, kl_in_words, plain_findings
from trimtab.models.card import markdown_text


def gate_section(gate: GateResult, should_match: bool = True) -> str:
    headings, rows = comparison(gate)
    table = [_table_row(headings), "|" + "---|" * len(headings), *map(_table_row, rows)]
    findings = [*plain_findings(gate, should_match), kl_in_words(gate)]
    return "\n\n".join([markdown_text(gate.describe_verdict()), "\n".join(table), markdown_text(" ".join(findings))])


def _table_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(markdown_text, cells))} |"
