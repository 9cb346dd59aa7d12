"""Publishes a model or a route if it passed its gate, with its report and its card."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from trimtab.evaluate.examples import Examples
from trimtab.evaluate.verdict import Published
from trimtab.system.outputs import beside, publish, publish_text
from trimtab.system.partials import keep_work

REPORT = "report.html"
CARD = "README.md"

Result = TypeVar("Result", bound=Published)


@dataclass(frozen=True)
class Draft(Generic[Result]):
    """A finished file or folder that still lies in its work folder, and the gate's result for it."""

    path: Path
    result: Result
    examples: Examples
    report: Callable[[Result, Examples | None], str]
    card: Callable[[Result], str] | None = None
    write_records: Callable[[Result], None] | None = None  # into the folder


def publish_if_passed(draft: Draft[Result], out: Path, work: Path, *, force: bool, quotes_records: bool) -> Result:
    """Publish the draft as `out` if it passed, has no limit to pass, or is forced. Otherwise its `work` is kept."""
    result = draft.result
    result.forced = force and result.passed is False
    report = draft.report(result, draft.examples if quotes_records else None)
    is_folder = draft.path.is_dir()

    def publish_report(model: Path) -> str:
        name = f"private-{REPORT}" if quotes_records else REPORT
        return str(publish_text(report, beside(model, name, is_folder), private=quotes_records))

    if result.passed is False and not force:
        keep_work(work)
        result.report = publish_report(out)
        return result

    holds_report = is_folder and not quotes_records  # a folder gets uploaded, so it never holds a private one
    if holds_report:
        (draft.path / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
    if draft.write_records:
        draft.write_records(result)
    published, card = _publish_with_card(draft.path, draft.card(result) if draft.card else None, out)

    result.out = str(published)
    result.card = str(card) if card else None
    result.report = str(published / REPORT) if holds_report else publish_report(published)
    return result


def _publish_with_card(path: Path, card: str | None, out: Path) -> tuple[Path, Path | None]:
    """Return where the model went, and its card: inside a folder, or beside a file."""
    if card is None:
        return publish(path, out), None
    if path.is_dir():
        (path / CARD).write_text(card, encoding="utf-8")
        published = publish(path, out)
        return published, published / CARD
    published = publish(path, out)
    return published, publish_text(card, beside(published, "card.md"))
