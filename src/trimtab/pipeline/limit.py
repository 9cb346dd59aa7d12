"""Finds the least size within a limit, by making models and judging them. It knows only sizes and losses."""

import math
from collections.abc import Callable
from typing import NamedTuple

CLOSE = 1.01  # sizes within this factor count as the same
LONGEST_STEP = 4  # in the estimated KL, from one attempt to the next
NUDGE = 1.1  # of an aim that gave a size that was already tried
LEAST_AIM = 1e-9
SAFETY = 0.95  # of the limit, at which the next attempt aims
BLIND_STEP = 2.5  # where a limit says only which way to go


class Judgement(NamedTuple):
    is_within: bool
    room: float | None  # the limit on the KL over the KL that was measured, where that limit decides

    @classmethod
    def of(cls, kl_interval: tuple[float, float] | None, max_kl: float | None, passes_the_rest: bool) -> "Judgement":
        """The gate will read other records, so the whole interval has to be under the limit."""
        if max_kl is None:
            return cls(passes_the_rest, None)
        room = max_kl / max(kl_interval[1] if kl_interval else math.inf, 1e-9)
        if room >= 1 and not passes_the_rest:
            return cls(False, None)
        return cls(room >= 1, room)


def smallest_size(
    size_for: Callable[[float], int], judge: Callable[[int], Judgement], aim: float, attempts: int
) -> int:
    """Return the smallest size that was judged within the limit, or else the largest that there is.

    `size_for` gives the size whose estimated KL is an aim, and each judgement corrects the aim. After so many
    `attempts`, it goes on only while none is within the limit.
    """
    tried: dict[int, bool] = {}
    # The nearest aims on each side of the limit.
    safe = 0.0
    unsafe = math.inf
    while len(tried) < attempts or not any(tried.values()):
        aim = max(aim, LEAST_AIM)
        size = size_for(aim)
        known = next((is_within for other, is_within in tried.items() if 1 / CLOSE <= size / other <= CLOSE), None)
        if known is None:
            judgement = judge(size)
            tried[size] = judgement.is_within
        elif len(set(tried.values())) > 1 or size == size_for(math.inf if known else LEAST_AIM):
            break  # the limit lies between two sizes that count as the same, or past the last size
        else:
            judgement = Judgement(known, (NUDGE if known else 1 / NUDGE) / SAFETY)

        if judgement.is_within:
            safe = aim
        else:
            unsafe = aim
        if len(tried) > attempts:
            judgement = judgement._replace(room=None)
        aim *= _step(judgement)
        if safe and unsafe < math.inf and not safe < aim < unsafe:
            aim = math.sqrt(safe * unsafe)
    return min((size for size, is_within in tried.items() if is_within), default=max(tried))


def _step(judgement: Judgement) -> float:
    if judgement.room is None:
        return BLIND_STEP if judgement.is_within else 1 / BLIND_STEP
    return min(max(SAFETY * judgement.room, 1 / LONGEST_STEP), LONGEST_STEP)
