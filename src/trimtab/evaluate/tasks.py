"""A task says what an answer is compared with, and marks it: by a rule, by the user's function or by a judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from trimtab.data.records import Record
from trimtab.evaluate.choices import is_plainly_choice
from trimtab.evaluate.marking import RULES, is_right, parsed_json
from trimtab.evaluate.numbers import is_plainly_number
from trimtab.evaluate.tool_calls import called_names, text_or_calls
from trimtab.system.terminal import note
from trimtab.text.reasoning import without_reasoning

if TYPE_CHECKING:
    from trimtab.evaluate.judge import Judge

TaskName = Literal["exact", "contains", "number", "choice", "json", "tool", "judge", "none"]
Marker = Callable[[str, str, str], bool]  # takes the user's last turn, the answer and the reference

NEARLY_ALL = 0.9  # of the references, which must be of one kind for a task to be chosen
FEWEST_CALLING = 0.1  # of the chats, which must call a tool for that task to be chosen


class Submission(NamedTuple):
    """An answer to mark. It and the reference hold no reasoning."""

    record: Record
    answer: str
    reference: str | None  # only a judge goes without


@dataclass(frozen=True)
class Task:
    name: str
    function: Marker | None = None
    judge: "Judge | None" = None
    is_chosen: bool = False  # by trimtab, where the user named none

    @property
    def rule(self) -> str | None:
        """The name of the built-in rule that marks it, if one does."""
        return None if self.function or self.judge else self.name

    def reference_of(self, record: Record) -> str | None:
        """Return the record's answer without its reasoning. Where calls can be marked, they stand for their turn."""
        if record.answer is None:
            return None
        if self.rule in (None, "tool"):
            return without_reasoning(text_or_calls(record.answer))
        return without_reasoning(record.answer["content"])

    def should_call(self, reference: str | None) -> bool:
        return self.rule == "tool" and reference != "[]"

    def can_mark(self, reference: str) -> bool:
        return not self.rule or RULES[self.rule].read(reference) is not None

    def marks(self, submissions: Sequence[Submission]) -> list[bool | None]:
        """Say whether each answer is right. None stands for a judge's reply that could not be read."""
        if self.judge:
            return self.judge.marks(
                [(_transcript(record), answer, reference) for record, answer, reference in submissions]
            )
        if self.function:
            return [
                bool(self.function(last_question(record), answer, reference or ""))
                for record, answer, reference in submissions
            ]
        return [is_right(self.name, answer, reference or "") for _, answer, reference in submissions]


def check_task(value: Any) -> Any:
    """Validate `--task`."""
    if callable(value):
        return value
    name = str(value).strip().lower()
    if name not in get_args(TaskName):
        raise ValueError(f"{value!r} is not a task; use {', '.join(get_args(TaskName))}, or in Python a function")
    return name


def open_task(
    named: TaskName | Marker | None, judge_url: str | None, judge_model: str | None, records: Sequence[Record]
) -> Task | None:
    """Return the task that the user named, or else the one that the records' references plainly ask for."""
    if callable(named):
        return Task(getattr(named, "__name__", "function"), function=named)
    if judge_url:
        from trimtab.evaluate.judge import Judge  # its HTTP client is slow to import

        return Task("judge", judge=Judge(judge_url, judge_model))
    if named:
        return None if named == "none" else Task(named)
    name = plain_task(records)
    if name is None:
        return None
    note(f"The references hold {RULES[name].needs}, so answers are marked as by --task {name}; --task none skips that.")
    return Task(name, is_chosen=True)


def plain_task(records: Sequence[Record]) -> str | None:
    answered = [record for record in records if record.answer]
    if not answered:
        return None
    if sum(bool(called_names(record)) for record in answered) >= FEWEST_CALLING * len(answered):
        return "tool"
    references = [without_reasoning(record.reference or "") for record in answered]
    kinds = {"json": _is_plainly_json, "choice": is_plainly_choice, "number": is_plainly_number}
    for name, is_plainly in kinds.items():
        if sum(map(is_plainly, references)) >= NEARLY_ALL * len(references):
            return name
    return None


def last_question(record: Record) -> str:
    asked = [turn["content"] for turn in record.prompt if turn["role"] == "user"]
    return asked[-1] if asked else ""


def _transcript(record: Record) -> str:
    return "\n".join(f"{turn['role']}: {text_or_calls(turn)}" for turn in record.prompt)


def _is_plainly_json(text: str) -> bool:
    found = parsed_json(text) if text.startswith(("{", "[", "```")) else None
    return found is not None and isinstance(found.value, dict | list)
