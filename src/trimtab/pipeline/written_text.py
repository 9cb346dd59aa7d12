"""Fills what the user's records leave of the calibration budget with text that the original writes."""

from dataclasses import astuple, replace
from pathlib import Path

from trimtab.data.calibration import Calibration, with_fragments
from trimtab.data.rows import Row
from trimtab.errors import InputError
from trimtab.evaluate.writer import Writer
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.pipeline.inputs import Inputs, Unwritten
from trimtab.system.terminal import note

NAME = "written-text"


def with_written_text(inputs: Inputs, work: Path) -> Inputs:
    """The first rank writes for all. The rows are saved, since saved states are of no use with any others."""
    if not inputs.unwritten:
        return inputs
    rows = ranks.broadcast(_saved_or_written(inputs, inputs.unwritten, Journal(work)) if ranks.is_main() else [])
    own = inputs.calibration
    calibration = with_fragments(Calibration(own.train + rows, own.validation), inputs.model.row_maker)
    return replace(inputs, calibration=calibration, unwritten=None, written_tokens=calibration.tokens - own.tokens)


def _saved_or_written(inputs: Inputs, unwritten: Unwritten, journal: Journal) -> list[Row]:
    if journal.load(NAME) is None:
        journal.save(NAME, list(map(astuple, _write(inputs, unwritten))))
    return [Row(*fields) for fields in journal.load(NAME)]


def _write(inputs: Inputs, unwritten: Unwritten) -> list[Row]:
    generator = inputs.original.generator
    try:
        generator.check()
    except InputError as error:
        note(f"The original cannot write more text to calibrate on. {error}")
        return []
    note(f"The original writes about {unwritten.tokens:,} more tokens to calibrate on.")
    writer = Writer(generator, inputs.model.row_maker.within(inputs.job.criteria.sequence_length))
    rows = [row for row in inputs.calibration.train if any(row.scored)]
    return writer.write_general(unwritten.general) + writer.write_like(unwritten.records, rows, unwritten.alike)
