"""What a gate is asked to measure, and the limits that it holds a model to."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.evaluate.tasks import Marker, Task, TaskName, open_task
from trimtab.evaluate.verdict import Limits
from trimtab.text.reasoning import Effort

DEFAULT_TOKENS = 4096
NO_PLAIN_TASK = "the references are not plainly tool calls, JSON, options or numbers; give --task too"


@dataclass(frozen=True)
class Criteria:
    """The fields are the flags of the same names."""

    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    task: TaskName | Marker | None = None
    judge: str | None = None
    judge_model: str | None = None
    problems: int | None = None
    generate: int = 0
    sequence_length: int | None = None
    max_tokens: int | None = None
    reasoning_effort: Effort | None = None

    def open_task(self, records: Sequence[Record]) -> Task | None:
        task = open_task(self.task, self.judge, self.judge_model, records)
        if not task and (self.problems or self.limits.max_drop):
            raise InputError(f"--problems and --max-drop need answers to be marked, and {NO_PLAIN_TASK}.")
        return task
