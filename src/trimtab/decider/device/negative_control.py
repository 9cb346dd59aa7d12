"""Finds a negative control: an edit of a row that really moves this decider's answer. No one edit moves every model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np

from trimtab.decider.decider import Decider
from trimtab.decider.device.files import LENGTH_STEP
from trimtab.decider.layout import DecisionRow, Layout
from trimtab.decider.parity import MOST_ERROR, DecisionControl
from trimtab.errors import InputError

TRIED_ROWS = 8
LEAST_MOVE = 2.5 * MOST_ERROR  # so that a candidate within the limit still shows it
NO_CONTROL = (
    f"No edit moves this decider's answers by {LEAST_MOVE}, so a gate could not tell whether it reads the text; "
    "give requests of the kind that it was trained on, with two options or more."
)


def control_prefix(keys: Collection[str]) -> str:
    """Return a prefix for the control's key that none of `keys` has. Stored rows and results spell it this way."""
    prefix = "red-arm-"
    while any(key.startswith(prefix) for key in keys):
        prefix += "-"
    return prefix


def find_negative_control(
    decider: Decider, rows: Sequence[DecisionRow], probabilities: Mapping[str, Sequence[float]]
) -> tuple[DecisionControl, DecisionRow, list[float]]:
    """Return the slightest edit that is enough, its row and its answer. A short row is edited, to fit every graph."""
    prefix = control_prefix(probabilities)
    by_size = sorted((row for row in rows if len(row.opts) > 1), key=_size)
    for _, group in groupby(by_size, _size):
        least_sure = sorted(group, key=lambda row: max(probabilities[row.key]))[:TRIED_ROWS]
        edits = [dict(_edits(row, decider.layout, prefix + row.key)) for row in least_sure]
        for edit in edits[0]:
            edited = [row_edits[edit] for row_edits in edits]
            answers = decider.probabilities(edited, f"Trying a negative control with {edit}")
            moves = [
                abs(answer - probabilities[row.key]).max() for row, answer in zip(least_sure, answers, strict=True)
            ]
            best = int(np.argmax(moves))
            if moves[best] >= LEAST_MOVE:
                row = edited[best]
                key = least_sure[best].key
                control = DecisionControl(key=row.key, edit_of=key, edit=edit, oracle_moves=moves[best])
                return control, row, answers[best].tolist()
    raise InputError(NO_CONTROL)


def _size(row: DecisionRow) -> int:
    return (len(row.ids) - 1) // LENGTH_STEP


def _edits(row: DecisionRow, layout: Layout, key: str) -> Iterator[tuple[str, DecisionRow]]:
    """Yield named edits of a row, from the slightest. None makes the row longer."""

    def joined(opening: list[int], options: list[list[int]]) -> DecisionRow:
        ids = [*opening, *(token for option in options for token in option), row.ids[-1]]
        ends = list(accumulate(map(len, options), initial=len(opening) - 1))[1:]
        return DecisionRow(key=key, ids=ids, decide=len(ids) - 1, opts=ends)

    state = layout.state_length(row)
    first = row.ids.index(layout.ids.option_start)
    options = [row.ids[start + 1 : end + 1] for start, end in pairwise([first - 1, *row.opts])]
    middle = (state + 1) // 2
    yield "one token of the state dropped", joined(row.ids[:middle] + row.ids[min(middle + 1, state) : first], options)
    yield "half of the state dropped", joined(row.ids[:middle] + row.ids[state:first], options)
    yield "the instructions dropped", joined(row.ids[: state + 1], options)
    yield "the options reversed", joined(row.ids[:first], options[::-1])
