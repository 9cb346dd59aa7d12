"""Fills what the user's records leave of a budget with text that the original writes."""

from collections.abc import Iterable
from dataclasses import astuple, replace
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from trimtab.data.calibration import Calibration
from trimtab.data.fragments import lightly_scored, past_the_sink, with_fragments
from trimtab.data.rows import Row, count_tokens
from trimtab.errors import InputError
from trimtab.evaluate.writer import Writer
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.pipeline.inputs import DistillationText, Inputs, Unwritten
from trimtab.system.terminal import note

NAME = "written-text"
FIRST_DISTILLED_DRAFT = 1 << 30  # so that none of them was calibrated on


class Written(NamedTuple):
    alike: list[Row]  # like the records
    general: list[Row]


def with_written_text(inputs: Inputs, work: Path) -> Inputs:
    """Return the inputs with their calibration complete.

    General text is far less predictable than most work, and scored whole it would outweigh the records.
    """
    unwritten = inputs.unwritten
    if not unwritten:
        return inputs
    own = inputs.calibration
    alike, general = _written_once(_writer(inputs), unwritten, own.train, "calibrate", work)
    train = [*_balanced(own.train, alike), *map(lightly_scored, general)]  # fragments are cut from the last rows
    calibration = with_fragments(Calibration(train, own.validation), inputs.model.row_maker)
    return replace(inputs, calibration=calibration, unwritten=None, written_tokens=calibration.tokens - own.tokens)


def distillation_rows(inputs: Inputs, text: DistillationText, work: Path) -> list[Row]:
    """Return the rows to train on: the records', and then the original's."""
    writer = _writer(inputs)
    writer = replace(writer, maker=replace(writer.maker, for_training=True), first_draft=FIRST_DISTILLED_DRAFT)
    alike, general = _written_once(writer, text.unwritten, text.rows.train, "distil", work)
    return [*text.rows.train, *alike, *map(past_the_sink, general)]


def _balanced(records: list[Row], written: list[Row]) -> list[Row]:
    """Return both, with the same weight in all, of which the records have at least half.

    What the original writes is only roughly like them, and much of it would drown what they say.
    """
    own = count_tokens(records)
    total = count_tokens(records + written)
    if 2 * own >= total:
        return records + written
    heavier = [replace(row, weight=total / 2 / own) for row in records]
    lighter = [replace(row, weight=total / 2 / (total - own)) for row in written]
    return heavier + lighter


def _writer(inputs: Inputs) -> Writer:
    return Writer(inputs.original.generator, inputs.model.row_maker.within(inputs.job.criteria.sequence_length))


def _written_once(writer: Writer, unwritten: Unwritten, like: Iterable[Row], purpose: str, work: Path) -> Written:
    """The first rank writes for all. The rows are saved, since a resumed run is of no use with any others."""
    journal = Journal(work)
    if ranks.is_main() and journal.load(NAME) is None:
        written = _write(writer, unwritten, like, purpose)
        journal.save(NAME, [list(map(astuple, rows)) for rows in written])
    alike, general = ranks.broadcast(journal.load(NAME))
    return Written(list(starmap(Row, alike)), list(starmap(Row, general)))


def _write(writer: Writer, unwritten: Unwritten, like: Iterable[Row], purpose: str) -> Written:
    try:
        writer.generator.check()
    except InputError as error:
        note(f"The original cannot write more text to {purpose} on. {error}")
        return Written([], [])
    note(f"The original writes about {unwritten.tokens:,} more tokens to {purpose} on.")
    rows = [row for row in like if any(row.scored)]
    alike = writer.write_like(unwritten.records, rows, unwritten.alike)
    return Written(alike, writer.write_general(unwritten.general))
