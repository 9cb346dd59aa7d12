"""`trimtab shrink`: fit a model to a target, in one of four formats, and gate it on held-out records."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, SerializeAsAny, model_validator

from trimtab.commands.gating import TASK_FLAGS, GatingOptions, PublishingOptions
from trimtab.errors import InputError
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import InconclusiveResult, Judged, Published
from trimtab.models.gguf_source import is_gguf
from trimtab.models.source import find_source
from trimtab.options import DATA, DROP_MTP, DROP_VISION, FIELDS, NO_DATA, Q2_0, CalibrationOptions
from trimtab.pipeline.job import EFFORTS, Data, Goal, Job, Outcome, OutputFormat, Pruning
from trimtab.prune.plan import FrontierPoint, Plan
from trimtab.system.outputs import beside, check_free, publish_text
from trimtab.system.terminal import note
from trimtab.values import Amount, AmountOrAuto, Location, Lowered, Name, Names, Scheme, Size, Sizes

# `trimtab.json` leaves these out of its settings: they name the user's files, or leave the weights as they are.
NOT_SETTINGS = {"model", "revision", "base", "data", "holdout", "observations", "reference", "out", "to", "dry_run"}
NOT_SETTINGS |= {"state_memory", "generate", "examples", "force", "no_prune", "q2_0", *TASK_FLAGS}
NOT_SETTINGS |= {"drop_mtp", "drop_vision", "memory", "context"}


class ShrinkOptions(PublishingOptions, GatingOptions, CalibrationOptions):
    data: Names = Field(default=[], description=DATA)
    out: Location | None = Field(default=None, description="The .gguf file or the folder to write.")
    to: Annotated[OutputFormat, Lowered] | None = Field(
        default=None,
        description="The format to write: compressed-tensors is for vLLM, and a checkpoint is only pruned. "
        "By default gguf if --out ends in .gguf, and else checkpoint.",
    )
    scheme: Annotated[Scheme, Lowered] | None = Field(
        default=None, description="One type for all of compressed-tensors' matrices. By default 4 and 8 bits are mixed."
    )
    keep: Amount | None = Field(
        default=None,
        description="Parameters that a checkpoint keeps: a count or a percentage (70%). trimtab chooses what to prune.",
    )
    size: Sizes | None = Field(
        default=None,
        description="The most that the model may take on disk, like 1.5GB. trimtab chooses how to get there. "
        "Several, like 3GB,4GB, each give a GGUF.",
    )
    memory: Size | None = Field(
        default=None, description="The most memory that a GGUF may take when it runs, like 8GB, in place of --size."
    )
    context: int | None = Field(
        default=None,
        ge=1,
        description="The tokens whose KV cache --memory must hold too. By default the model's own, up to 8192.",
    )
    experts: Amount | None = Field(
        default=None, description="Experts to keep in each layer: a count (16) or a percentage (50%)."
    )
    neurons: Amount | None = Field(
        default=None, description="Neurons to keep in each MLP or expert: a count (1024) or a percentage (75%)."
    )
    layers: Amount | None = Field(default=None, description="Layers to keep: a count (24) or a percentage (80%).")
    vocabulary: AmountOrAuto | None = Field(
        default=None,
        description="Tokens to keep, the likeliest on the data: a count (20000), a percentage (40%) or auto.",
    )
    no_prune: bool = Field(default=False, description="Reach the target by quantizing alone.")
    q2_0: bool = Field(default=False, description=Q2_0)
    drop_mtp: bool = Field(default=False, description=DROP_MTP)
    drop_vision: bool = Field(default=False, description=DROP_VISION)
    effort: Annotated[Literal["quick", "normal", "best"], Lowered] = Field(
        default="normal", description="More effort takes longer and loses less. best also distils a quantized model."
    )
    protect: Amount = Field(
        default="15%", description="Layers at each end of the model that are never pruned: a count or a percentage."
    )
    score: Names = Field(
        default=[],
        description="Rank what is pruned by another score. Layers: measured, block-influence. Neurons: refit, "
        "importance, activity. Experts: energy, reap, saliency-sum, frequency, gate-sum, output-norm, "
        "output-norm-sum, max-activation, mean-output.",
    )
    no_repair: bool = Field(default=False, description="Prune without refitting the weights that stay.")
    observations: Location | None = Field(
        default=None, description="Prune by the statistics in a file that `trimtab observe` or REAP wrote."
    )
    reference: Name | None = Field(
        default=None, description="A checkpoint that REAP pruned. Fail unless the same experts are kept."
    )
    balance_groups: bool = Field(
        default=False, description="Keep as many experts in each routing group, where REAP's scores would not."
    )
    pad_to: int | None = Field(
        default=None,
        ge=1,
        description="Add unreachable experts up to this count, for kernels that take only some counts.",
    )
    keep_mtp: bool = Field(
        default=False, description="Prune a checkpoint's multi-token prediction head too. By default it is dropped."
    )
    dry_run: bool = Field(default=False, description="Print the plan and write nothing.")

    @property
    def format(self) -> OutputFormat:
        return self.to or ("gguf" if self.out and self.out.suffix.lower() == ".gguf" else "checkpoint")

    @property
    def quantizes(self) -> bool:
        return self.format != "checkpoint"

    @property
    def sizes(self) -> list[str]:
        return self.size.split(",") if self.size else []

    @property
    def searches(self) -> bool:
        """Return whether trimtab chooses the shape."""
        return bool(self.keep or self.size or self.memory) or self.finds_size

    @property
    def finds_size(self) -> bool:
        """Return whether the target is the smallest model within a limit."""
        named = self.experts or self.neurons or self.layers or self.vocabulary
        return not (self.keep or self.size or self.memory or self.scheme) and (self.quantizes or not named)

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        needs_no_text = self.observations and self.no_repair and not (self.searches or self.vocabulary)
        if not (self.data or needs_no_text):
            raise InputError(NO_DATA)
        return self

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.format != "compressed-tensors":
            self.reject_if_set("scheme", because="Only --to compressed-tensors has schemes")
        if self.format == "gguf":
            self.reject_if_set("keep_mtp", because="A GGUF keeps its draft head, unless --drop-mtp is given")
            return self
        self.reject_if_set("q2_0", because="Q2_0 is a type of GGUF's")
        self.reject_if_set("memory", "context", because="Only a GGUF's memory is estimated")
        if self.format == "mlx":
            self.reject_if_set("keep_mtp", "drop_mtp", "drop_vision", because="MLX gets the language model alone")
        self.reject_if_set(
            "drop_mtp", because="A checkpoint that is pruned or sized keeps a draft head only under --keep-mtp"
        )
        self.reject_if_set("drop_vision", because="A checkpoint keeps its vision tower")
        if len(self.sizes) > 1:
            raise InputError("Several sizes are for GGUFs; name a .gguf file with --out, or give one size.")
        if self.quantizes and self.out and self.out.suffix.lower() == ".gguf":
            raise InputError(f"--to {self.to} writes a folder; give --out a name that does not end in .gguf.")
        return self

    @model_validator(mode="after")
    def _check_quantizing(self) -> Self:
        if not self.quantizes:
            self.reject_if_set("no_prune", because="A checkpoint gets smaller only by pruning")
            return self
        what = "A GGUF" if self.format == "gguf" else "A quantized model"
        if self.no_prune:
            for_pruning = ("experts", "neurons", "layers", "protect", "score", "observations", "balance_groups")
            self.reject_if_set(*for_pruning, because="--no-prune keeps every expert, neuron and layer")
        self.reject_if_set("keep", because=f"{what}'s target is its --size, --max-kl or --max-drop")
        for_checkpoints = ("no_repair", "pad_to", "reference")
        self.reject_if_set(*for_checkpoints, because=f"{what} is always repaired, and has no padding")
        if self.finds_size:
            self.reject_if_set("observations", because="Files are judged on records that saved observations saw")
        if self.finds_size and self.max_kl is None and (self.dry_run or not self.max_drop):
            other = {"gguf": "--memory, ", "compressed-tensors": "--scheme, "}.get(self.format, "")
            raise InputError(f"{what} needs a target; give --size, {other}--max-kl or, outside a dry run, --max-drop.")
        return self

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.keep and self.size:
            raise InputError("--keep and --size both set the size; give one of them.")
        if self.memory and self.size:
            raise InputError("--memory and --size both set the size; give one of them.")
        if not self.memory:
            self.reject_if_set("context", because="Only --memory depends on the context")
        if self.finds_size and self.max_kl is None and not self.quantizes:
            raise InputError("There is no target; give --size, --keep, --experts, --neurons, --layers or --max-kl.")
        if self.tokens and not (self.searches or self.quantizes):
            self.reject_if_set("effort", because="With --tokens and a named shape, nothing is left to choose")
        if self.vocabulary:
            self.reject_if_set("keep_mtp", because="A draft head cannot follow --vocabulary")
        if (self.pad_to or self.reference) and (self.searches or not self.experts):
            raise InputError("--pad-to and --reference need a fixed shape; give --experts, and no --keep or --size.")
        if self.reference and self.layers:
            raise InputError("--reference compares every layer, so none can go; leave --layers out.")
        if not (self.data or self.holdout):
            unused = ("max_kl", "generate", "tokens", "effort", "encoding", "sequence_length", "examples", "force")
            self.reject_if_set(*unused, *FIELDS, *TASK_FLAGS, because="There is no text without --data or --holdout")
        if self.out is None and not self.dry_run:
            raise InputError("--out is missing; name the .gguf file or the folder to write.")
        return self


class PlanResult(BaseModel):
    """A dry run stops at the plan."""

    plan: Plan
    parameters_kept: float  # as a share of the original's
    calibration_tokens: int
    written_tokens: int = 0  # that the original wrote, besides those


class CutResult(PlanResult):
    """A model that was published with no gate, as after pruning by saved observations alone. Its figures are null."""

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
    estimated_kl: float | None  # None for a `scheme` with no size, where no types are weighed
    frontier: list[FrontierPoint]  # by size


class GgufShrinkResult(GgufPlanResult, ShrinkResult):
    training: Training | None = None  # the distillation of --effort best
    modelfile: str | None = None  # for Ollama
    mmproj: str | None = None  # if the model sees images


class SizesResult(Judged):
    """The result of several sizes. Its verdict is the worst of theirs, and its report compares them."""

    files: list[SerializeAsAny[PlanResult]]  # the smallest first


def shrink(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult | SizesResult | InconclusiveResult:
    """Fit a model to the target, measure it on held-out records, and publish it if it passes.

    A dry run returns a `PlanResult`, as does every rank of a `torchrun` but the first. Pruning with no data has no
    gate, and returns a `CutResult`. A model that is quantized, in any format, gives a `GgufShrinkResult` or a
    `GgufPlanResult`. Data on which no model could pass gives an `InconclusiveResult`, before the long work. Several
    sizes give a `SizesResult`.
    """
    from trimtab.decider.head import HEAD
    from trimtab.formats.gguf.convert.conversion import reject_kev_layout
    from trimtab.pipeline.run import run_pipeline

    if options.out and len(options.sizes) < 2:
        check_free(options.out)
    source = None if is_gguf(options.model) else find_source(options.model)
    if source and options.quantizes:
        reject_kev_layout(source)
    if source and (source.folder / HEAD).exists():
        note("The pointer head would not fit the shrunk model, and is left out; run `trimtab decide train`.")
    outcomes = run_pipeline(_job(options))
    if isinstance(outcomes, InconclusiveResult):
        return outcomes
    files = [_result(outcome, options.quantizes) for outcome in outcomes]
    return files[0] if len(files) == 1 else _compared(files, options)


def _compared(files: Sequence[PlanResult], options: ShrinkOptions) -> SizesResult:
    from trimtab.evaluate.report import render_sizes
    from trimtab.evaluate.sizes import sizes_findings
    from trimtab.formats.gguf.source.opening import find_any_model

    result = SizesResult(files=list(files))
    gated = [file for file in files if isinstance(file, ShrinkResult)]
    if gated and options.out:
        result.decide(sizes_findings(gated))
        if any(file.out for file in gated) and not all(file.out for file in gated):
            note("To take up that work, leave the sizes that were published out of --size.")
        result.forced = any(file.forced for file in gated)
        report = render_sizes(gated, f"{find_any_model(options.model).public_name}, at {len(gated)} sizes")
        result.report = str(publish_text(report, beside(options.out, "report.html")))
    return result


def _job(options: ShrinkOptions) -> Job:
    pruning = Pruning(
        layers=options.layers,
        experts=options.experts,
        neurons=options.neurons,
        vocabulary=options.vocabulary,
        searches=not options.no_prune,
        protect=options.protect,
        scores=options.score,
        repair=not options.no_repair,
        balance_groups=options.balance_groups,
        pad_to=options.pad_to,
        keep_mtp=options.keep_mtp,
        observations=options.observations,
        reference=options.reference,
    )
    return Job(
        model=options.model,
        format=options.format,
        goal=Goal(
            size=options.sizes[-1] if options.size else None,
            keep=options.keep,
            within_limits=options.finds_size,
            memory=options.memory,
        ),
        pruning=pruning,
        data=Data(options.data, options.holdout, options.columns, options.tokens),
        criteria=options.criteria(default_limits=True),
        device=options.device,
        state_memory=options.state_memory,
        out=None if options.dry_run else options.out,
        effort=EFFORTS[options.effort],
        scheme=options.scheme,
        q2_0=options.q2_0,
        keeps_draft=not options.drop_mtp,
        keeps_vision=not options.drop_vision,
        context=options.context,
        sizes=options.sizes if len(options.sizes) > 1 else (),
        force=options.force,
        quotes_records=options.examples,
        metadata={} if options.format == "gguf" else options.model_dump(mode="json", exclude=NOT_SETTINGS),
    )


def _result(outcome: Outcome, is_quantized: bool) -> ShrinkResult | CutResult | PlanResult:
    recipe = outcome.recipe
    planned = PlanResult(
        plan=recipe.plan,
        parameters_kept=recipe.plan.share_kept,
        calibration_tokens=outcome.calibration_tokens,
        written_tokens=outcome.written_tokens,
    )
    if is_quantized:
        planned = GgufPlanResult(
            **dict(planned),
            bytes=recipe.bytes,
            types=recipe.types,
            estimated_kl=recipe.estimated_kl,
            frontier=outcome.frontier,
        )
    if not (outcome.gated or outcome.out):
        return planned

    finished: dict[str, Any] = dict(planned) | {"seconds_before_gate": outcome.seconds_before_gate}
    if not outcome.gated:
        return CutResult(**finished, out=str(outcome.out))
    finished |= dict(outcome.gated) | outcome.companions.as_text()
    return GgufShrinkResult(**finished, training=outcome.training) if is_quantized else ShrinkResult(**finished)
