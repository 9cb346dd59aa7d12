"""Finds the smallest file within a limit, by making files and measuring them. It knows only sizes and losses."""

import math
from collections.abc import Callable
from typing import NamedTuple

CLOSE = 1.01  # sizes within this factor count as the same
LONGEST_STEP = 4  # in the estimated KL, from one file to the next
NUDGE = 1.1  # of an aim that gave a size that was already tried
LEAST_AIM = 1e-9
SAFETY = 0.95  # of the limit, at which the next file aims
BLIND_STEP = 2.5  # where a limit says only which way to go


class Outcome(NamedTuple):
    within: bool
    room: float | None  # the limit on the KL over the KL that was measured, where that limit decides


def smallest_size(size_for: Callable[[float], int], judge: Callable[[int], Outcome], aim: float, files: int) -> int:
    """Return the smallest size that was judged within the limit, or else the largest that there is.

    `size_for` gives the size whose estimated KL is an aim, and each outcome corrects the aim. After so many `files`, it
    goes on only while none is within the limit.
    """
    tried: dict[int, bool] = {}
    safe = 0.0
    unsafe = math.inf  # the nearest aims on each side of the limit
    while len(tried) < files or not any(tried.values()):
        aim = max(aim, LEAST_AIM)
        size = size_for(aim)
        same = [within for other, within in tried.items() if other / CLOSE <= size <= other * CLOSE]
        if not same:
            outcome = judge(size)
            tried[size] = outcome.within
        elif len(set(tried.values())) > 1 or size == size_for(math.inf if same[0] else LEAST_AIM):
            break  # the limit lies between two sizes that count as the same, or past the last size
        else:
            outcome = Outcome(same[0], (NUDGE if same[0] else 1 / NUDGE) / SAFETY)
        safe, unsafe = (aim, unsafe) if outcome.within else (safe, aim)
        aim *= _step(outcome if len(tried) <= files else outcome._replace(room=None))
        if safe and unsafe < math.inf and not safe < aim < unsafe:
            aim = math.sqrt(safe * unsafe)
    return min((size for size, within in tried.items() if within), default=max(tried))


def _step(outcome: Outcome) -> float:
    if outcome.room is None:
        return BLIND_STEP if outcome.within else 1 / BLIND_STEP
    return min(max(SAFETY * outcome.room, 1 / LONGEST_STEP), LONGEST_STEP)
