"""`trimtab export` writes a checkpoint as a GGUF, or a decider as a LiteRT bundle."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast, get_args

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from trimtab.commands.gating import TASK_FLAGS, GatingOptions, PublishingOptions
from trimtab.decider.device.files import LENGTH_STEP
from trimtab.decider.results import BundleSummary
from trimtab.errors import InputError, needs_extra
from trimtab.evaluate.criteria import DEFAULT_TOKENS
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.verdict import InconclusiveResult, Published
from trimtab.formats.gguf.presets import FLOATS, NEED_DATA, Preset, PresetName
from trimtab.formats.gguf.types import DEFAULT_QUANT
from trimtab.models.gguf_source import is_gguf
from trimtab.models.source import find_source
from trimtab.options import DATA, DROP_MTP, DROP_VISION, FIELDS, NO_DATA, Q2_0, CalibrationOptions
from trimtab.pipeline.job import Data, Goal, Job
from trimtab.system.outputs import check_free
from trimtab.values import Location, Names, Size

LITERT_TYPES = {"f16": "float16", "int8": "int8", "int4": "int4"}  # by --quant
FOR_TEXT = (*FIELDS, *TASK_FLAGS, "max_kl", "generate", "examples", "force", "sequence_length")


def _parse_lengths(value: Any) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    parts = [part.strip() for item in values for part in str(item).split(",")]
    bad = [part for part in parts if not re.fullmatch(r"[1-9]\d{0,6}", part) or int(part) % LENGTH_STEP]
    if bad:
        raise ValueError(f"{bad[0]!r} is not a multiple of {LENGTH_STEP}; write lengths like 128,512")
    return sorted(set(map(int, parts)))


Lengths = Annotated[list[int], BeforeValidator(_parse_lengths)]


class ExportOptions(PublishingOptions, GatingOptions, CalibrationOptions):
    data: Names = Field(
        default=[], description=f"{DATA} Quantization is calibrated on it, and the file is gated on it."
    )
    to: Literal["gguf", "litert"] = Field(default="gguf", description="The format to write. litert is for a decider.")
    quant: Annotated[Literal[Preset, "int8", "int4"], PresetName] | None = Field(
        default=None,
        description="A llama.cpp preset, by default q8_0. For litert: f16 (the default), int8 or int4.",
    )
    size: Size | None = Field(
        default=None, description="The most that the file may take, like 500MB. trimtab chooses each tensor's type."
    )
    bits: float | None = Field(
        default=None,
        gt=0,
        description="The size as mean bits for each weight, like 3.2. trimtab chooses each tensor's type.",
    )
    q2_0: bool = Field(default=False, description=Q2_0)
    drop_mtp: bool = Field(default=False, description=DROP_MTP)
    drop_vision: bool = Field(default=False, description=DROP_VISION)
    dry_run: bool = Field(default=False, description="Print each tensor's type, and write nothing.")
    lengths: Lengths = Field(
        default=[], description="For litert: the sequence lengths to build graphs for. By default 512,1024,2048."
    )
    out: Location | None = Field(
        default=None, description="The file or folder to write. By default NAME-QUANT.gguf or NAME-litert."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        quants = get_args(Preset) if self.to == "gguf" else tuple(LITERT_TYPES)
        if self.quant not in (None, *quants):
            raise InputError(f"--to {self.to} has no {self.quant}; give --quant one of {', '.join(quants)}.")
        if self.to == "gguf":
            self.reject_if_set("lengths", because="A GGUF takes any length")
        else:
            unused = (*FOR_TEXT, "state_memory", "size", "bits", "dry_run", "drop_mtp", "drop_vision")
            self.reject_if_set(*unused, because="--to litert reads requests, and loads the model whole")
            if self.data:
                self.reject_if_set("quant", because="--data chooses each matrix's precision")
        if sum(map(bool, (self.quant, self.size, self.bits))) > 1:
            raise InputError("--quant, --size and --bits each set the size; give one of them.")
        if not (self.size or self.bits):
            self.reject_if_set("q2_0", because="Only --size and --bits choose each tensor's type")
        if self.data and self.quant in FLOATS and not _asks_for_gate(self):
            raise InputError(
                f"--data guides quantization, and {self.quant} needs none; leave it out, or use q8_0 or less."
            )
        if self.quant in FLOATS:
            self.reject_if_set("tokens", because=f"{self.quant} needs no calibration")
        if self.dry_run:
            self.reject_if_set(
                "task", "judge", "max_kl", "generate", "examples", "force", because="A dry run writes no file to gate"
            )
        if self.data:
            return self
        if self.size or self.bits:
            raise InputError(NO_DATA)
        if self.quant in NEED_DATA:
            raise InputError(
                f"{self.quant} keeps too few bits to quantize without calibration; give --data, or use q3_k_s."
            )
        if self.tokens:
            raise InputError("--tokens is for calibration; give --data too.")
        if not (self.holdout and _asks_for_gate(self)):
            self.reject_if_set(
                "holdout", "encoding", *FOR_TEXT, because="There is no --data to calibrate or to gate on"
            )
        return self


class ExportPlan(BaseModel):
    """A dry run stops at the plan."""

    quant: str  # "mixed" under --size or --bits
    bytes: int
    calibration_tokens: int
    written_tokens: int = 0  # that the original wrote, besides those
    types: dict[str, str] = {}  # by tensor
    estimated_kl: float | None = None  # what the allocator expects of these types, with --data


class ExportResult(ExportPlan):
    out: str
    modelfile: str | None = None  # for Ollama
    mmproj: str | None = None  # if the model sees images


class GatedExportResult(ExportResult, GateResult, Published):
    out: str | None = None  # type: ignore[assignment]  # None unless it passed or was forced


class BundleResult(ExportResult, BundleSummary):
    """The result of `--to litert`."""


def export(options: ExportOptions) -> ExportResult | ExportPlan | InconclusiveResult:
    """Write a checkpoint as a GGUF, or a decider as a LiteRT bundle, which gives a `BundleResult`.

    With data, the GGUF is gated, which gives a `GatedExportResult`, or an `InconclusiveResult` if it could never pass.
    A dry run returns an `ExportPlan`, as does every rank of a `torchrun` but the first.
    """
    if options.to == "litert":
        return _export_bundle(options)
    from trimtab.decider.export import as_decider_job, read_head
    from trimtab.formats.gguf.convert.conversion import reject_kev_layout
    from trimtab.formats.gguf.source.opening import find_any_model
    from trimtab.pipeline.run import run_pipeline

    if not is_gguf(options.model):
        reject_kev_layout(find_source(options.model))
    source = find_any_model(options.model)
    job = _job(options, Path(source.public_name).name)
    head = read_head(source)
    if head:
        options.reject_if_set("holdout", *FOR_TEXT, because="A decider is calibrated on requests alone")
        job = as_decider_job(job, head)

    outcomes = run_pipeline(job)
    if isinstance(outcomes, InconclusiveResult):
        return outcomes
    [outcome] = outcomes
    plan = ExportPlan(
        quant=job.goal.preset or "mixed",
        bytes=outcome.recipe.bytes,
        calibration_tokens=outcome.calibration_tokens,
        written_tokens=outcome.written_tokens,
        types=outcome.recipe.types,
        estimated_kl=outcome.recipe.estimated_kl,
    )
    written = dict(plan) | outcome.companions.as_text()
    if outcome.gated:
        return GatedExportResult(**dict(outcome.gated) | written)
    return ExportResult(**written, out=str(outcome.out)) if outcome.out else plan


def _job(options: ExportOptions, model_name: str) -> Job:
    if options.size:
        goal = Goal(size=options.size)
        label = options.size.replace(" ", "")
    elif options.bits:
        goal = Goal(bits=options.bits)
        label = f"{options.bits:g}bpw"
    else:
        label = options.quant or DEFAULT_QUANT
        goal = Goal(preset=cast(Preset, label))
    out = options.out or Path(f"{model_name}-{label}.gguf")
    if options.dry_run:
        check_free(out)
    return Job(
        model=options.model,
        format="gguf",
        goal=goal,
        pruning=None,
        data=Data(options.data, options.holdout, options.columns, options.tokens),
        criteria=options.criteria(default_limits=True),
        device=options.device,
        state_memory=options.state_memory,
        out=None if options.dry_run else out,
        q2_0=options.q2_0,
        keeps_draft=not options.drop_mtp,
        keeps_vision=not options.drop_vision,
        gate_tokens=DEFAULT_TOKENS,
        force=options.force,
        quotes_records=options.examples,
    )


def _asks_for_gate(options: ExportOptions) -> bool:
    return bool(options.task or options.judge or options.max_drop or options.generate) or options.max_kl is not None


def _export_bundle(options: ExportOptions) -> BundleResult:
    with needs_extra("litert"):
        from trimtab.decider.litert.export import export_bundle

    quant = options.quant or "f16"
    data = Data(options.data, options.holdout, options.columns, options.tokens)
    out, summary = export_bundle(options.model, data, LITERT_TYPES[quant], options.lengths, options.device, options.out)
    return BundleResult(**dict(summary), out=str(out), quant="mixed" if options.data else quant)
