"""Finds an edit that really moves this decider. One that moves some models leaves others unmoved."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from trimtab.decisions.decider import Decider
from trimtab.decisions.layout import Layout, Row
from trimtab.device.files import LENGTH_STEP
from trimtab.errors import InputError
from trimtab.parity.decisions import MOST_ERROR, RedArm

TRIED_ROWS = 8
LEAST_MOVE = 2.5 * MOST_ERROR  # so that a candidate within the limit still shows it
PREFIX = "red-arm-"


def find_red_arm(
    decider: Decider, rows: Sequence[Row], probabilities: Mapping[str, Sequence[float]]
) -> tuple[RedArm, Row, list[float]]:
    """The slightest edit that is enough. It is made to one of the shortest rows that it moves, to fit every graph."""
    prefix = PREFIX
    while any(key.startswith(prefix) for key in probabilities):
        prefix += "-"
    by_size = sorted(rows, key=lambda row: ((len(row.ids) - 1) // LENGTH_STEP, max(probabilities[row.key])))
    by_size = [row for row in by_size if len(row.opts) > 1]
    least_sure = sorted(by_size, key=lambda row: max(probabilities[row.key]))
    for tried in (by_size[:TRIED_ROWS], least_sure[:TRIED_ROWS]):
        edits = [(row, *edit) for row in tried for edit in enumerate(_edits(row, decider.layout, prefix + row.key))]
        answers = decider.probabilities([edited for *_, (_, edited) in edits], "Choosing a red arm")
        enough = [
            ((len(edited.ids) - 1) // LENGTH_STEP, rank, -move, number)
            for number, ((row, rank, (_, edited)), answer) in enumerate(zip(edits, answers, strict=True))
            if (move := np.abs(answer - probabilities[row.key]).max()) >= LEAST_MOVE
        ]
        if enough:
            *_, move, number = min(enough)
            row, _, (edit, edited) = edits[number]
            return (
                RedArm(key=edited.key, edit_of=row.key, edit=edit, oracle_moves=-move),
                edited,
                answers[number].tolist(),
            )
    raise InputError(
        f"No edit moves this decider's answers by {LEAST_MOVE}, so a gate could not tell whether it reads the text; "
        "give requests of the kind that it was trained on, with two options or more."
    )


def _edits(row: Row, layout: Layout, key: str) -> Iterator[tuple[str, Row]]:
    """From the slightest. None makes the row longer."""

    def joined(opening: list[int], options: list[list[int]]) -> Row:
        ids = [*opening, *(token for option in options for token in option), row.ids[-1]]
        ends = list(accumulate(map(len, options), initial=len(opening) - 1))[1:]
        return Row(key=key, ids=ids, decide=len(ids) - 1, opts=ends)

    state, first = layout.state_length(row), row.ids.index(layout.ids.option_start)
    options, middle = (
        [row.ids[start + 1 : end + 1] for start, end in pairwise([first - 1, *row.opts])],
        (state + 1) // 2,
    )
    yield "one token of the state dropped", joined(row.ids[:middle] + row.ids[min(middle + 1, state) : first], options)
    yield "half of the state dropped", joined(row.ids[:middle] + row.ids[state:first], options)
    yield "the instructions dropped", joined(row.ids[: state + 1], options)
    yield "the options reversed", joined(row.ids[:first], options[::-1])
