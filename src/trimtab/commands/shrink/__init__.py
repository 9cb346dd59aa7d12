"""`trimtab shrink`: fit a model to a target, as a GGUF or a checkpoint, and gate it on held-out records."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from trimtab.commands.gating import TASK_FLAGS, GatingOptions, PublishingOptions
from trimtab.errors import InputError
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import InconclusiveResult, Published
from trimtab.options import DATA, FIELDS, CalibrationOptions
from trimtab.prune.plan import FrontierPoint, Plan
from trimtab.values import Amount, AmountOrAuto, Location, Lowered, Name, Names, Size


class ShrinkOptions(PublishingOptions, GatingOptions, CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Only a plain cut from --observations goes without.")
    out: Location | None = Field(default=None, description="The file or folder to write. Only a dry run goes without.")
    to: Annotated[Literal["gguf", "checkpoint"], Lowered] | None = Field(
        default=None, description="gguf or checkpoint. By default gguf if --out ends in .gguf."
    )
    keep: Amount | None = Field(default=None, description="Parameters to keep, like 70%. trimtab chooses the mix.")
    size: Size | None = Field(
        default=None, description="The most that the GGUF or the weights may take, like 1.5GB. trimtab chooses the mix."
    )
    experts: Amount | None = Field(default=None, description="Experts to keep in each layer: a count or a share.")
    neurons: Amount | None = Field(default=None, description="Neurons to keep in each MLP or expert, likewise.")
    layers: Amount | None = Field(default=None, description="Layers to keep, likewise.")
    vocabulary: AmountOrAuto | None = Field(
        default=None, description="Tokens to keep, likewise, or auto. The least likely on the data go."
    )
    effort: Annotated[Literal["quick", "normal", "best"], Lowered] = Field(
        default="normal", description="quick, normal or best: more time loses less. best also distils a GGUF."
    )
    protect: Amount = Field(default="15%", description="Layers at each end that are never removed, likewise.")
    score: Names = Field(
        default=[], description="Rank one axis by another score, such as reap or block-influence. Repeats."
    )
    no_repair: bool = Field(default=False, description="Cut only: every kept weight keeps its value.")
    observations: Location | None = Field(
        default=None, description="Reuse a file that `trimtab observe` or REAP wrote."
    )
    reference: Name | None = Field(
        default=None, description="A checkpoint that REAP pruned, which must keep the same experts."
    )
    balance_groups: bool = Field(default=False, description="Apply REAP's scores within each routing group.")
    pad_to: int | None = Field(default=None, ge=1, description="Add experts that no token can reach, up to this count.")
    keep_mtp: bool = Field(
        default=False, description="Cut the multi-token prediction head to match, instead of dropping it."
    )
    dry_run: bool = Field(default=False, description="Print the plan and write nothing.")

    @property
    def writes_gguf(self) -> bool:
        return self.to == "gguf" if self.to else bool(self.out and self.out.suffix.lower() == ".gguf")

    @property
    def searches(self) -> bool:
        """Return whether trimtab chooses the shape."""
        return bool(self.keep or self.size) or self.finds_size

    @property
    def finds_size(self) -> bool:
        """Return whether the target is the smallest model within a limit."""
        named = self.experts or self.neurons or self.layers or self.vocabulary
        return not (self.keep or self.size) and (self.writes_gguf or not named)

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.writes_gguf:
            self.reject_if_set("keep", because="A GGUF's target is its --size, --max-kl or --max-drop")
            for_checkpoints = ("no_repair", "pad_to", "reference", "keep_mtp")
            self.reject_if_set(
                *for_checkpoints, because="A GGUF is always repaired, and has no padding and no draft head"
            )
            if self.finds_size:
                self.reject_if_set("observations", because="Files are judged on records that saved observations saw")
            if self.finds_size and self.max_kl is None and (self.dry_run or not self.max_drop):
                raise InputError("A GGUF needs a target; give --size, --max-kl or, outside a dry run, --max-drop.")
        elif self.keep and self.size:
            raise InputError("--keep and --size both set the size; give one of them.")
        elif self.finds_size and self.max_kl is None:
            raise InputError("There is no target; give --keep, --size, --experts, --neurons, --layers or --max-kl.")
        if self.tokens and not self.searches:
            self.reject_if_set("effort", because="With --tokens and a named shape, nothing is left to choose")
        if self.vocabulary:
            self.reject_if_set("keep_mtp", because="A draft head cannot follow --vocabulary")
        if (self.pad_to or self.reference) and (self.searches or not self.experts):
            raise InputError("--pad-to and --reference need a fixed shape; give --experts, and no --keep or --size.")
        if self.reference and self.layers:
            raise InputError("--reference compares every layer, so none can go; leave --layers out.")
        if not self.data and not (self.observations and self.no_repair and not (self.searches or self.vocabulary)):
            raise InputError(
                "--data is missing; only a cut of named counts, with --observations and --no-repair, goes without."
            )
        if not (self.data or self.holdout):
            unused = (
                "max_kl",
                "generate",
                "tokens",
                "effort",
                "encoding",
                "sequence_length",
                "examples",
                "force",
                *FIELDS,
                *TASK_FLAGS,
            )
            self.reject_if_set(*unused, because="There is no text without --data or --holdout")
        if self.out is None and not self.dry_run:
            raise InputError("--out is missing; name the .gguf file or the folder to write.")
        return self


class PlanResult(BaseModel):
    """A dry run stops at the plan."""

    plan: Plan
    parameters_kept: float  # as a share of the original's
    calibration_tokens: int


class CutResult(PlanResult):
    """A cut from saved observations has no data to gate on, so its figures are null."""

    out: str | None
    seconds_before_gate: float
    kl: None = None
    top1: None = None
    tokens: int = 0
    passed: None = None
    verdict: None = None


class ShrinkResult(PlanResult, GateResult, Published):
    seconds_before_gate: float


class GgufPlanResult(PlanResult):
    bytes: int
    types: dict[str, str]  # by tensor
    estimated_kl: float
    frontier: list[FrontierPoint]  # by size


class GgufShrinkResult(GgufPlanResult, ShrinkResult):
    training: Training | None = None  # the distillation of --effort best


def shrink(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult | InconclusiveResult:
    """Fit a model to the target, measure it on held-out records, and publish it if it passes.

    A dry run stops at the plan, and returns a `PlanResult`, as does every rank of a `torchrun` but the first. A cut
    with no data has no gate, and returns a `CutResult`. A GGUF gives a `GgufShrinkResult` or a `GgufPlanResult`.
    Data on which no model could pass gives an `InconclusiveResult`, before the long work.
    """
    from trimtab.commands.shrink.checkpoint import shrink_to_checkpoint
    from trimtab.commands.shrink.gguf import shrink_to_gguf

    return (shrink_to_gguf if options.writes_gguf else shrink_to_checkpoint)(options)
