"""The options of the gate, wherever there is one, and the criteria that they stand for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.evaluate.tasks import Marker, TaskName, check_task, open_task
from trimtab.evaluate.verdict import Limits
from trimtab.options import DataOptions, Options
from trimtab.text.reasoning import Effort
from trimtab.values import Amount

if TYPE_CHECKING:
    from trimtab.evaluate.gate import Criteria

DEFAULT_TOKENS = 4096
TASK_FLAGS = ("task", "judge", "judge_model", "problems", "max_drop", "max_tokens", "reasoning_effort")
NO_PLAIN_TASK = "the references are not plainly tool calls, JSON, options or numbers; give --task too"


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
        raise ValueError(f"{url!r} is not a URL; write one like http://127.0.0.1:8000/v1")
    return url


class MarkingOptions(Options):
    task: Annotated[TaskName | Marker, BeforeValidator(check_task)] | None = Field(
        default=None,
        description="How to mark answers to held-out prompts: exact, contains, number, choice, json, tool, judge or "
        "none. By default tool, json, choice or number, where the references plainly are that.",
    )
    judge: Annotated[str, AfterValidator(_check_url)] | None = Field(
        default=None, description="For --task judge: an OpenAI-compatible URL. Held-out records are sent there."
    )
    judge_model: str | None = Field(default=None, description="The model to ask there, if it has several.")
    examples: bool = Field(default=False, description="Quote records and answers in the report, which is then private.")

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if self.task == "judge" and not self.judge:
            raise InputError("--task judge needs a model to mark with; give --judge URL, such as `trimtab serve`'s.")
        if self.judge and self.task not in (None, "judge"):
            raise InputError("--judge is for --task judge; leave one of them out.")
        if not self.judge:
            self.reject_if_set("judge_model", because="There is no --judge")
        return self


class GatingOptions(MarkingOptions, DataOptions):
    max_kl: float | None = Field(default=None, ge=0, description="Fail if the mean KL, in nats, is above this.")
    generate: int = Field(default=0, ge=0, description="Also answer this many held-out prompts with each model.")
    problems: int | None = Field(default=None, ge=1, description="Prompts to mark under --task. By default up to 200.")
    max_drop: Amount | None = Field(
        default=None,
        description="Fail if the problems lost, less those gained, are over this: a count, or a share like 2%.",
    )
    max_tokens: int | None = Field(
        default=None, ge=1, description="An answer's most tokens. By default 384, or more where its reference is long."
    )
    reasoning_effort: Effort | None = Field(
        default=None, description="For the gate's chats: none turns thinking off, and low, medium or high turn it on."
    )

    @model_validator(mode="after")
    def _check_problems(self) -> Self:
        if self.task == "none":
            self.reject_if_set("problems", "max_drop", because="--task none marks no answers")
        return self


class PublishingOptions(MarkingOptions):
    force: bool = Field(default=False, description="Publish whatever the verdict. The card then says so.")


def criteria_of(options: GatingOptions, records: Sequence[Record], tokens: int, *, default_limits: bool) -> "Criteria":
    """`default_limits` is for a model that is about to be published, and should match its original."""
    from trimtab.evaluate.gate import Criteria

    task = open_task(options.task, options.judge, options.judge_model, records)
    if not task and (options.problems or options.max_drop):
        raise InputError(f"--problems and --max-drop need answers to be marked, and {NO_PLAIN_TASK}.")
    limits = Limits(options.max_kl, options.max_drop)
    return Criteria(
        tokens=tokens,
        limits=limits.or_default() if default_limits else limits,
        task=task,
        problems=options.problems,
        generate=options.generate,
        sequence_length=options.sequence_length,
        max_tokens=options.max_tokens,
        reasoning_effort=options.reasoning_effort,
    )
