"""Splits the records that neither model has seen into those that a rule is fitted on and those that judge it."""

from collections.abc import Container, Sequence

from trimtab.data.files import Dataset
from trimtab.data.records import Record
from trimtab.data.splits import hold_out, without_seen
from trimtab.errors import InputError
from trimtab.system.terminal import note

HELD_OUT_SHARE = 1 / 2
FEWEST_PROBLEMS = 5  # in each part


def split_unseen(
    data: Sequence[Dataset], holdout: Sequence[Dataset], seen: Container[str]
) -> tuple[list[Record], list[Record]]:
    """Return the records to fit on, and the held-out ones."""
    parts = hold_out(data, holdout, HELD_OUT_SHARE, purpose="route")
    fitting, held_out = (without_seen(records, seen) for records in parts)
    left_out = sum(map(len, parts)) - len(fitting) - len(held_out)
    if left_out:
        note(f"Leaving out {left_out:,} records that a model was calibrated on, or on their like.")
    check_enough(len(fitting), len(held_out))
    return fitting, held_out


def check_enough(fitting: int, held_out: int) -> None:
    if min(fitting, held_out) < FEWEST_PROBLEMS:
        raise InputError(
            f"Too few problems: {fitting} to fit on and {held_out} to report on, where each part needs "
            f"{FEWEST_PROBLEMS}; add prompts that can be marked, and that neither model was calibrated on."
        )
