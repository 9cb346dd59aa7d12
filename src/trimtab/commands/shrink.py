"""`trimtab shrink`."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from trimtab.commands.gate import GatingOptions
from trimtab.errors import InputError
from trimtab.evaluate.verdict import GateResult
from trimtab.options import DATA, CalibrationOptions
from trimtab.prune.plan import Plan
from trimtab.values import Amount, Location, Name, Names, Size


class ShrinkOptions(GatingOptions, CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Only a plain cut from --observations goes without.")
    out: Location | None = Field(default=None, description="The folder to write. Only a dry run goes without.")
    keep: Amount | None = Field(default=None, description="Parameters to keep, like 70%. trimtab chooses the mix.")
    size: Size | None = Field(
        default=None, description="The most that the weights may take, like 1.5GB. trimtab chooses the mix."
    )
    experts: Amount | None = Field(default=None, description="Experts to keep in each layer: a count or a share.")
    neurons: Amount | None = Field(default=None, description="Neurons to keep in each MLP or expert, likewise.")
    layers: Amount | None = Field(default=None, description="Layers to keep, likewise.")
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
    def searches(self) -> bool:
        """Whether trimtab chooses the shape."""
        return bool(self.keep or self.size) or not (self.experts or self.neurons or self.layers)

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.keep and self.size:
            raise InputError("--keep and --size both set the size; give one of them.")
        if not (self.keep or self.size or self.experts or self.neurons or self.layers) and self.max_kl is None:
            raise InputError("There is no target; give --keep, --size, --experts, --neurons, --layers or --max-kl.")
        if (self.pad_to or self.reference) and (self.searches or not self.experts):
            raise InputError("--pad-to and --reference need a fixed shape; give --experts, and no --keep or --size.")
        if self.reference and self.layers:
            raise InputError("--reference compares every layer, so none can go; leave --layers out.")
        if not self.data and not (self.observations and self.no_repair and not self.searches):
            raise InputError(
                "--data is missing; only a cut of named counts, with --observations and --no-repair, goes without."
            )
        if not (self.data or self.holdout) and (self.max_kl is not None or self.generate or self.tokens or self.field):
            raise InputError("--max-kl, --generate, --tokens and --field need text; give --data or --holdout.")
        if self.out is None and not self.dry_run:
            raise InputError("--out is missing; name the folder to write.")
        return self


class PlanResult(BaseModel):
    """The result of a dry run."""

    plan: Plan
    parameters_kept: float  # as a share of the original's
    calibration_tokens: int


class CutResult(PlanResult):
    """A model that was cut from saved observations. With no data there was no gate, so its figures are null."""

    out: str | None
    seconds_before_gate: float
    kl: None = None
    top1: None = None
    tokens: int = 0
    passed: None = None


class ShrinkResult(PlanResult, GateResult):
    out: str | None  # None when the gate failed, and no model was published
    seconds_before_gate: float


def shrink(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult:
    """Cut a model, repair it, measure it on held-out records, and publish it unless the gate fails.

    A dry run stops at the plan, and returns a `PlanResult`, as does every rank of a `torchrun` but the first. A cut
    with no data has no gate, and returns a `CutResult`.
    """
    from trimtab.commands._shrink import run

    return run(options)
