"""Takes the rows that a gate scores."""

from collections.abc import Sequence

from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker
from trimtab.data.splits import FEWEST_GATE_GROUPS
from trimtab.errors import InputError


def heldout_rows(unseen: Sequence[Record], maker: RowMaker, tokens: int) -> list[Row]:
    """Return rows with about `tokens` scored tokens, or with more if a verdict needs more groups."""
    rows = maker.take(unseen, tokens, scored_only=True)
    used = {row.group for row in rows}
    for record in unseen:
        if len(used) >= FEWEST_GATE_GROUPS:
            break
        if record.group not in used:
            rows += maker.take([record], 1, scored_only=True, quietly=True)
            used = {row.group for row in rows}
    if len({row.record for row in rows}) < 2:
        raise InputError(
            "Too little text: the gate needs 2 records that fit a sequence and that calibration never saw; "
            "add records or text to the data, or raise any --sequence-length."
        )
    return rows
