"""The gate's result in a terminal: plain words first, and nats only if they are asked for."""

from rich.table import Table
from rich.text import Text

from trimtab.evaluate.accuracy import PartAccuracy
from trimtab.evaluate.answers import Answer, Generation
from trimtab.evaluate.figures import Figures
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.summary import Comparison, comparison, kl_in_words, negative_control_line, plain_findings
from trimtab.sae.show import audit_lines
from trimtab.system.tables import Line, new_table
from trimtab.system.terminal import printable


def gate_lines(result: GateResult, details: bool, should_match: bool) -> list[Line]:
    lines: list[Line] = []
    if result.generation:
        lines += [_answers(result.generation), result.generation.describe()]
    if result.features:
        lines += audit_lines(result.features)
    if details:
        lines += [_figures(result), kl_in_words(result)]
        lines += [f"{rival.name} has a KL of {rival.kl:.4f}." for rival in result.rivals]
        lines.append(negative_control_line(result.red_arm))
    lines.append(comparison_table(comparison(result)))
    if result.task and result.task.keys:
        lines.append(_by_part("JSON key", result.task.keys))
    if result.task and result.task.tools:
        lines.append(_by_part("Tool", result.task.tools))
    return [*lines, *plain_findings(result, should_match)]


def comparison_table(compared: Comparison) -> Table:
    headings, rows = compared
    table = new_table(*headings)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _by_part(heading: str, parts: dict[str, PartAccuracy]) -> Table:
    table = new_table(heading, "Problems", "Original", "Candidate")
    for name, part in parts.items():
        table.add_row(Text(printable(name)), str(part.problems), f"{part.original:.1%}", f"{part.candidate:.1%}")
    return table


def _figures(result: GateResult) -> Table:
    table = new_table("", "KL", "95% interval", "p99", "Top-1", "Near-ties", "Perplexity", "Tokens")
    parts: list[tuple[str, Figures]] = [("all", result)]
    if len(result.domains) > 1:
        parts += result.domains.items()
    if result.general:
        parts.append(("general sample", result.general))
    for name, figures in parts:
        table.add_row(
            Text(printable(name)),
            f"{figures.kl:.4f}",
            "{:.3f}-{:.3f}".format(*figures.kl_interval) if figures.kl_interval else "none",
            f"{figures.kl_p99:.2f}",
            f"{figures.top1:.1%}",
            f"{figures.near_ties:.1%}",
            f"{figures.perplexity_original:.3g} to {figures.perplexity:.3g}",
            str(figures.tokens),
        )
    return table


def _answers(generation: Generation) -> Table:
    def cell(answer: Answer) -> Text:
        faults = (" (loops)" if answer.loops else "") + (" (never stops)" if answer.never_stops else "")
        return Text.assemble(printable(answer.text), (faults, "red"))

    table = new_table("Prompt", "Original", "Candidate")
    for pair in generation.answers:
        table.add_row(Text(printable(pair.prompt)), cell(pair.original), cell(pair.candidate), end_section=True)
    return table
