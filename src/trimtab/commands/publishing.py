"""The last step of each command that makes a model or a route: gate it, report, and publish it if it passed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from trimtab.commands.gating import PublishingOptions
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.verdict import Published
from trimtab.system.outputs import beside, publish, publish_text
from trimtab.system.partials import keep_work

REPORT = "report.html"
CARD = "README.md"

Result = TypeVar("Result", bound=Published)


@dataclass(frozen=True)
class Draft(Generic[Result]):
    """A finished file or folder that still lies in its work folder."""

    path: Path
    gate: Callable[[], tuple[Result, Examples]]  # measures it, and decides the verdict
    report: Callable[[Result, Examples | None], str]
    card: Callable[[Result], str] | None = None
    write_records: Callable[[Result], None] | None = None  # into the folder


def gate_and_publish(draft: Draft[Result], out: Path, options: PublishingOptions) -> Result:
    """Publish the draft as `out` if it passes, has no limit to pass, or is forced. Otherwise its work is kept."""
    result, examples = draft.gate()
    result.forced = options.force and result.passed is False
    report = draft.report(result, examples if options.examples else None)
    is_folder = draft.path.is_dir()

    def publish_report(model: Path) -> str:
        name = f"private-{REPORT}" if options.examples else REPORT
        return str(publish_text(report, beside(model, name, is_folder), private=options.examples))

    if result.passed is False and not options.force:
        keep_work(draft.path.parent)
        result.report = publish_report(out)
        return result

    holds_report = is_folder and not options.examples  # a folder gets uploaded, so it never holds a private one
    if holds_report:
        (draft.path / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
    if draft.write_records:
        draft.write_records(result)
    if draft.card and is_folder:
        (draft.path / CARD).write_text(draft.card(result), encoding="utf-8")
    published = publish(draft.path, out)

    result.out = str(published)
    result.report = str(published / REPORT) if holds_report else publish_report(published)
    if draft.card and is_folder:
        result.card = str(published / CARD)
    elif draft.card:
        result.card = str(publish_text(draft.card(result), beside(published, "card.md")))
    return result
