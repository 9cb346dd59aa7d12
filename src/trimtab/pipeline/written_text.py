"""Fills what the user's records leave of a budget with text that the original writes."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from itertools import chain
from pathlib import Path

from trimtab.data.calibration import Calibration, lightly_scored, past_the_sink, with_fragments
from trimtab.data.rows import Row
from trimtab.errors import InputError
from trimtab.evaluate.writer import Writer
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.pipeline.inputs import DistillationText, Inputs, Unwritten
from trimtab.system.terminal import note

NAME = "written-text"
FIRST_DISTILLED_DRAFT = 1 << 30  # so that none of them was calibrated on


def with_written_text(inputs: Inputs, work: Path) -> Inputs:
    """Return the inputs with their calibration complete.

    General text is far less predictable than most work, and scored whole it would outweigh the records.
    """
    unwritten = inputs.unwritten
    if not unwritten:
        return inputs
    own = inputs.calibration
    rows = _shared(work, lambda: _write(_writer(inputs), unwritten, own.train, "calibrate", lightly_scored))
    calibration = with_fragments(Calibration(own.train + rows, own.validation), inputs.model.row_maker)
    return replace(inputs, calibration=calibration, unwritten=None, written_tokens=calibration.tokens - own.tokens)


def distillation_rows(inputs: Inputs, text: DistillationText, work: Path) -> list[Row]:
    """Return the rows to train on: the records', and then the original's."""
    writer = _writer(inputs)
    writer = replace(writer, maker=replace(writer.maker, for_training=True), first_draft=FIRST_DISTILLED_DRAFT)
    written = _shared(work, lambda: _write(writer, text.unwritten, text.rows.train, "distil", past_the_sink))
    return list(chain(text.rows.train, written))


def _writer(inputs: Inputs) -> Writer:
    return Writer(inputs.original.generator, inputs.model.row_maker.within(inputs.job.criteria.sequence_length))


def _shared(work: Path, write: Callable[[], list[Row]]) -> list[Row]:
    """The first rank writes for all. The rows are saved, since a resumed run is of no use with any others."""
    journal = Journal(work)
    if ranks.is_main() and journal.load(NAME) is None:
        journal.save(NAME, list(map(astuple, write())))
    return [Row(*fields) for fields in ranks.broadcast(journal.load(NAME))]


def _write(
    writer: Writer, unwritten: Unwritten, like: Iterable[Row], purpose: str, rescore_general: Callable[[Row], Row]
) -> list[Row]:
    """The general rows come last, which is where fragments are cut from."""
    try:
        writer.generator.check()
    except InputError as error:
        note(f"The original cannot write more text to {purpose} on. {error}")
        return []
    note(f"The original writes about {unwritten.tokens:,} more tokens to {purpose} on.")
    rows = [row for row in like if any(row.scored)]
    general = map(rescore_general, writer.write_general(unwritten.general))
    return [*writer.write_like(unwritten.records, rows, unwritten.alike), *general]
