"""Finds an edit that really moves this decider. One that moves some models leaves others unmoved."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np

from trimtab.decider.decider import Decider
from trimtab.decider.device.files import LENGTH_STEP
from trimtab.decider.layout import Layout, Row
from trimtab.decider.parity import MOST_ERROR, NegativeControl
from trimtab.errors import InputError

TRIED_ROWS = 8
LEAST_MOVE = 2.5 * MOST_ERROR  # so that a candidate within the limit still shows it
PREFIX = "red-arm-"


def find_red_arm(
    decider: Decider, rows: Sequence[Row], probabilities: Mapping[str, Sequence[float]]
) -> tuple[NegativeControl, Row, list[float]]:
    """The slightest edit that is enough, to one of the shortest rows, so that it fits every graph that they do."""
    prefix = PREFIX
    while any(key.startswith(prefix) for key in probabilities):
        prefix += "-"
    by_size = sorted((row for row in rows if len(row.opts) > 1), key=_size)
    for _, group in groupby(by_size, _size):
        least_sure = sorted(group, key=lambda row: max(probabilities[row.key]))[:TRIED_ROWS]
        edits = [dict(_edits(row, decider.layout, prefix + row.key)) for row in least_sure]
        for edit in edits[0]:
            answers = decider.probabilities(edited := [one[edit] for one in edits], f"Trying a red arm with {edit}")
            moves = [abs(one - probabilities[row.key]).max() for row, one in zip(least_sure, answers, strict=True)]
            if moves[best := int(np.argmax(moves))] >= LEAST_MOVE:
                red = NegativeControl(
                    key=edited[best].key, edit_of=least_sure[best].key, edit=edit, oracle_moves=moves[best]
                )
                return red, edited[best], answers[best].tolist()
    raise InputError(
        f"No edit moves this decider's answers by {LEAST_MOVE}, so a gate could not tell whether it reads the text; "
        "give requests of the kind that it was trained on, with two options or more."
    )


def _size(row: Row) -> int:
    return (len(row.ids) - 1) // LENGTH_STEP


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
