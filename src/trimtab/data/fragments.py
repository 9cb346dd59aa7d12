"""Keeps a quantized model able to make its attention sink from any first token."""

from dataclasses import replace

from trimtab.data.calibration import Calibration
from trimtab.data.prefixes import Prefixes
from trimtab.data.rows import Row, RowMaker, count_tokens, first_rows
from trimtab.text.images import is_image_token

FRAGMENT_SHARE = 1 / 8
FRAGMENT_TOKENS = 17
FRAGMENT_SCORED = 5  # its last tokens


def with_fragments(calibration: Calibration, maker: RowMaker) -> Calibration:
    """Cut the last train rows into fragments, unless the model has a BOS token of its own.

    A model makes its attention sink from whatever token comes first. Rounded on a few long rows, or on chats that all
    open alike, it can forget how to make one from other tokens, and then a text that opens with one gives nonsense.
    The sink's own prediction is so unsteady that it would draw bits from all else, so no row scores it.
    """
    if maker.tokenizer.opening:
        return calibration
    whole = first_rows(calibration.train, int((1 - FRAGMENT_SHARE) * count_tokens(calibration.train)))
    scored = (False,) * (FRAGMENT_TOKENS - FRAGMENT_SCORED) + (True,) * FRAGMENT_SCORED
    prefixes = Prefixes(row.ids for row in whole + calibration.validation)
    fragments = []
    for row in calibration.train[len(whole) :]:
        for start in range(prefixes.add(row.ids), len(row.ids), FRAGMENT_TOKENS):
            ids = row.ids[start : start + FRAGMENT_TOKENS]
            if not any(map(is_image_token, ids)):
                fragments.append(replace(row, ids=ids, scored=scored[: len(ids)]))
    train = list(map(past_the_sink, whole)) + fragments
    return Calibration(train, list(map(past_the_sink, calibration.validation)))


def lightly_scored(row: Row) -> Row:
    """Return the row with only those tokens scored that its fragments would score."""
    unscored = FRAGMENT_TOKENS - FRAGMENT_SCORED
    scored = (is_scored and place % FRAGMENT_TOKENS >= unscored for place, is_scored in enumerate(row.scored))
    return replace(row, scored=tuple(scored))


def past_the_sink(row: Row) -> Row:
    """Return the row without the prediction that its first token makes."""
    return replace(row, scored=tuple(is_scored and place > 1 for place, is_scored in enumerate(row.scored)))
