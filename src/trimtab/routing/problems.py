"""Splits the records that neither model has seen into those that a rule is fitted on and those that judge it."""

from collections.abc import Sequence
from dataclasses import replace

from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.evaluate.marking import Marker, TaskName
from trimtab.evaluate.problems import choose_records
from trimtab.terminal import note

FEWEST_PROBLEMS = 5  # in each part


def split_problems(
    data: Sequence[Record], holdout: Sequence[Record], seen: set[str], task: TaskName | Marker, count: int | None
) -> tuple[list[Record], list[Record]]:
    """Return up to `count` records to fit on, and as many held out. No prompt is in both, whatever its answers.

    Without a `holdout`, prompts go to each part in turn, in the order of their hashes.
    """
    unseen = [[one for one in records if not one.is_in(seen)] for records in (data, holdout)]
    if left_out := len(data) + len(holdout) - sum(map(len, unseen)):
        note(f"Leaving out {left_out:,} records that a model was calibrated on.")
    fitting, held_out = unseen
    if not holdout:
        prompts = set(sorted(set(map(_prompt_key, fitting)))[::2])
        held_out = [one for one in fitting if _prompt_key(one) in prompts]
    prompts = set(map(_prompt_key, held_out))
    fitting = [one for one in fitting if _prompt_key(one) not in prompts]
    held_out = choose_records(held_out, task, count) if held_out else []
    fitting = choose_records(fitting, task, count) if fitting else []
    check_enough(len(fitting), len(held_out))
    return fitting, held_out


def check_enough(fitting: int, held_out: int) -> None:
    if min(fitting, held_out) < FEWEST_PROBLEMS:
        raise InputError(
            f"Too few problems: {fitting} to fit on and {held_out} to report on, where each part needs "
            f"{FEWEST_PROBLEMS}; add prompts that can be marked, and that neither model was calibrated on."
        )


def _prompt_key(record: Record) -> str:
    return replace(record, content=record.prompt).content_key
