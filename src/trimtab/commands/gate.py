"""`trimtab gate`: measure what a candidate lost, beside its original and any rivals."""

from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from trimtab.data.files import read_data
from trimtab.data.splits import distinct
from trimtab.decider.parity import DecisionGateResult
from trimtab.errors import InputError
from trimtab.evaluate.marking import Marker, TaskName, check_task
from trimtab.evaluate.verdict import GateResult
from trimtab.models.gguf_source import is_gguf
from trimtab.options import FIELDS, RUNNABLE, DataOptions, RevisionOptions
from trimtab.outputs import check_free, publish_text
from trimtab.paths import expanded
from trimtab.sae.options import SAE, SaeOptions
from trimtab.text.reasoning import Effort
from trimtab.values import Amount, Location, Name, Names

if TYPE_CHECKING:
    from trimtab.evaluate.gate import Criteria
    from trimtab.sae.audit import Auditor

DEFAULT_TOKENS = 4096
TASK_FLAGS = ("task", "problems", "max_drop", "max_tokens", "reasoning_effort")


class GatingOptions(DataOptions):
    max_kl: float | None = Field(default=None, ge=0, description="Fail if the mean KL, in nats, is above this.")
    generate: int = Field(default=0, ge=0, description="Also answer this many held-out prompts with each model.")
    task: Annotated[TaskName | Marker, BeforeValidator(check_task)] | None = Field(
        default=None,
        description="Mark both models' answers to held-out prompts: exact, contains, number, choice or json.",
    )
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
        if not self.task and (self.problems or self.max_drop):
            raise InputError("--problems and --max-drop need answers to be marked; give --task too.")
        return self


class GateOptions(RevisionOptions, SaeOptions, GatingOptions):
    sae: Names = Field(default=[], description=f"{SAE} The features that faded are then reported.")
    original: Name = Field(description=RUNNABLE)
    candidate: Name = Field(description=f"{RUNNABLE} For a decider, also a LiteRT bundle or a device's results.")
    against: Names = Field(default=[], description="A rival GGUF, to score on the same rows and problems. Repeats.")
    tokens: int | None = Field(default=None, ge=1, description="Tokens to score. By default 4096, or a decider's all.")
    out: Location | None = Field(default=None, description="The HTML report to write.")


def gate(options: GateOptions) -> GateResult | DecisionGateResult:
    """Measure how far the candidate is from the original, on records that it was not calibrated on.

    Deciders are compared by their answers to requests, and give a `DecisionGateResult`.
    """
    from trimtab.commands.predictors import open_predictors
    from trimtab.decider.gate import applies, gate_decider
    from trimtab.evaluate.gate import Gate
    from trimtab.evaluate.report import render_report

    if applies(options.original, options.candidate):
        because = "A decider is judged by fixed limits on its requests"
        options.reject_if_set("max_kl", "generate", "sae", "against", *FIELDS, *TASK_FLAGS, because=because)
        return gate_decider(
            options.original,
            options.candidate,
            options.data,
            options.tokens,
            options.device,
            options.out,
            options.encoding,
        )

    names = [options.original, options.candidate, *options.against]
    if other := next((name for name in options.against if not is_gguf(name)), None):
        raise InputError(f"--against {other} is not a GGUF; export it first, or gate it as the candidate.")
    if options.out:
        check_free(options.out, *filter(Path.is_dir, map(expanded, names)))
    records = distinct(read_data(options.data, options.columns))
    original, candidate, *rivals = open_predictors(names, options.device)
    auditor = _open_auditor(options) if options.sae else None
    scratch = _scratch(options, names)
    judge = Gate(original, records, criteria_of(options, options.tokens or DEFAULT_TOKENS), [candidate, *rivals])

    with scratch as work:
        result, evidence = judge.measure(candidate, Path(work), rivals)
        if auditor:
            result.features = auditor.audit(
                judge.rows, [row.domain for row in judge.rows for flag in row.scored if flag]
            )
    if options.out:
        summary = f"The candidate has {candidate.parameters:,} parameters, and the original {original.parameters:,}."
        report = render_report(f"{candidate.name} against {original.name}", summary, result, evidence)
        result.report = str(publish_text(report, options.out))
    return result


def criteria_of(options: GatingOptions, tokens: int) -> "Criteria":
    from trimtab.evaluate.gate import Criteria

    return Criteria(tokens, *(getattr(options, field.name) for field in fields(Criteria)[1:]))


def _open_auditor(options: GateOptions) -> "Auditor":
    if is_gguf(options.original) or is_gguf(options.candidate):
        raise InputError("--sae reads each layer's states, which a GGUF does not give; name both checkpoints.")
    from trimtab.layerwise.loading import check_vocabulary, open_model
    from trimtab.sae.inputs import open_auditor, selection_of

    models = [open_model(name, options.device) for name in (options.original, options.candidate)]
    check_vocabulary(*models)
    return open_auditor(selection_of(options), *models)


def _scratch(options: GateOptions, names: list[str]) -> AbstractContextManager[str | Path]:
    """Return a folder to work in, into which checkpoints' states spill."""
    if all(map(is_gguf, names)):
        options.reject_if_set("device", "state_memory", because="GGUFs run on the engine, on the CPU")
        return TemporaryDirectory(prefix="trimtab-")
    from trimtab.layerwise.devices import find_device
    from trimtab.layerwise.workspace import scratch, state_budget

    return scratch(state_budget(options.state_memory, find_device(options.device)))
