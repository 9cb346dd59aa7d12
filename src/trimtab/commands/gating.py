"""The options of the gate, wherever there is one, and the criteria that they stand for."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trimtab.errors import InputError
from trimtab.evaluate.criteria import Criteria
from trimtab.evaluate.tasks import Marker, TaskName, check_task
from trimtab.evaluate.verdict import Limits
from trimtab.options import DataOptions, Options
from trimtab.text.reasoning import Effort
from trimtab.values import Amount

TASK_FLAGS = ("task", "judge", "judge_model", "problems", "max_drop", "max_tokens", "reasoning_effort")


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
        raise ValueError(f"{url!r} is not a URL; write one like http://127.0.0.1:8000/v1")
    return url


class MarkingOptions(Options):
    task: Annotated[TaskName | Marker, BeforeValidator(check_task)] | None = Field(
        default=None,
        description="How to mark answers to held-out prompts. By default tool, json, choice or number, where the "
        "reference answers plainly are that.",
    )
    judge: Annotated[str, AfterValidator(_check_url)] | None = Field(
        default=None, description="For --task judge: an OpenAI-compatible URL. Held-out records are sent there."
    )
    judge_model: str | None = Field(
        default=None, description="The model to ask at the --judge URL, if it serves several."
    )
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
    max_kl: float | None = Field(
        default=None, ge=0, description="The most mean KL divergence from the original that passes, in nats."
    )
    generate: int = Field(default=0, ge=0, description="Show both models' answers to this many held-out prompts.")
    problems: int | None = Field(
        default=None, ge=1, description="Held-out prompts whose answers are marked. By default up to 200."
    )
    max_drop: Amount | None = Field(
        default=None,
        description="The most problems that may be lost, less those gained: a count (4) or a percentage (2%).",
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The most tokens in an answer. By default 384, or more where the reference is long.",
    )
    reasoning_effort: Effort | None = Field(
        default=None, description="How hard the models reason when they answer. none turns reasoning off."
    )

    @model_validator(mode="after")
    def _check_problems(self) -> Self:
        if self.task == "none":
            self.reject_if_set("problems", "max_drop", because="--task none marks no answers")
        return self

    def criteria(self, *, default_limits: bool) -> Criteria:
        """`default_limits` is for a model that is about to be published, and should match its original."""
        limits = Limits(self.max_kl, self.max_drop)
        return Criteria(
            limits=limits.or_default() if default_limits else limits,
            task=self.task,
            judge=self.judge,
            judge_model=self.judge_model,
            problems=self.problems,
            generate=self.generate,
            sequence_length=self.sequence_length,
            max_tokens=self.max_tokens,
            reasoning_effort=self.reasoning_effort,
        )


class PublishingOptions(MarkingOptions):
    force: bool = Field(default=False, description="Publish whatever the gate's verdict. The model card then says so.")
