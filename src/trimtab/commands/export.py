"""`trimtab export` writes a checkpoint as a GGUF, or a decider as a LiteRT bundle."""

import re
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, cast, get_args

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from trimtab.commands.gating import DEFAULT_TOKENS, TASK_FLAGS, GatingOptions, PublishingOptions, criteria_of
from trimtab.data.calibration import Calibration, calibration_rows, with_fragments
from trimtab.data.files import read_data
from trimtab.data.splits import split_records
from trimtab.decider.device.files import LENGTH_STEP
from trimtab.decider.parity import DecisionGateResult
from trimtab.errors import InputError, needs_extra
from trimtab.evaluate.card import gate_section, gguf_card
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.verdict import InconclusiveResult, Published
from trimtab.formats.gguf.digest import seal
from trimtab.formats.gguf.header import Gguf, read_gguf
from trimtab.formats.gguf.presets import FLOATS, NEED_DATA, Preset, PresetName
from trimtab.options import DATA, FIELDS, CalibrationOptions
from trimtab.system.outputs import beside, check_free, publish, publish_text
from trimtab.system.terminal import note
from trimtab.values import Location, Names, Size

if TYPE_CHECKING:
    from trimtab.decider.head import Head
    from trimtab.evaluate.gate import Gate
    from trimtab.layerwise.loading import Model

LITERT_TYPES = {"f16": "float16", "int8": "int8", "int4": "int4"}  # by --quant
FOR_TEXT = (*FIELDS, *TASK_FLAGS, "max_kl", "generate", "examples", "force", "sequence_length")


def _parse_lengths(value: Any) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    parts = [part.strip() for one in values for part in str(one).split(",")]
    bad = [part for part in parts if not re.fullmatch(r"[1-9]\d{0,6}", part) or int(part) % LENGTH_STEP]
    if bad:
        raise ValueError(f"{bad[0]!r} is not a multiple of {LENGTH_STEP}; write lengths like 128,512")
    return sorted(set(map(int, parts)))


Lengths = Annotated[list[int], BeforeValidator(_parse_lengths)]


class ExportOptions(PublishingOptions, GatingOptions, CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Rounding is calibrated on it, and the file is gated on it.")
    to: Literal["gguf", "litert"] = Field(default="gguf", description="The format: gguf, or for a decider litert.")
    quant: Annotated[Literal[Preset, "int8", "int4"], PresetName] | None = Field(
        default=None,
        description="For gguf: llama.cpp's name, like q4_k_m, iq3_xxs or q8_0 (the default). "
        "For litert: f16 (the default), int8 or int4.",
    )
    size: Size | None = Field(default=None, description="The file's most bytes, like 500MB. trimtab chooses the types.")
    bits: float | None = Field(
        default=None, gt=0, description="The same, as the tensors' bits for each weight, like 3.2."
    )
    dry_run: bool = Field(default=False, description="Print each tensor's type, and write nothing.")
    lengths: Lengths = Field(default=[], description="For litert: the graphs' lengths. By default 512,1024,2048.")
    out: Location | None = Field(default=None, description="By default NAME-QUANT.gguf or NAME-litert, here.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        quants = get_args(Preset) if self.to == "gguf" else tuple(LITERT_TYPES)
        if self.quant not in (None, *quants):
            raise InputError(f"--to {self.to} has no {self.quant}; give --quant one of {', '.join(quants)}.")
        if self.to == "gguf":
            self.reject_if_set("lengths", because="A GGUF takes any length")
        else:
            unused = (*FOR_TEXT, "state_memory", "size", "bits", "dry_run")
            self.reject_if_set(*unused, because="--to litert reads requests, and loads the model whole")
            if self.data:
                self.reject_if_set("quant", because="--data chooses each matrix's precision")
        if sum(map(bool, (self.quant, self.size, self.bits))) > 1:
            raise InputError("--quant, --size and --bits each set the size; give one of them.")
        if self.data and self.quant in FLOATS and not _asks_for_gate(self):
            raise InputError(f"--data guides rounding, and {self.quant} needs none; leave it out, or use q8_0 or less.")
        if self.quant in FLOATS:
            self.reject_if_set("tokens", because=f"{self.quant} needs no calibration")
        if self.dry_run:
            self.reject_if_set(
                "task", "judge", "max_kl", "generate", "examples", "force", because="A dry run writes no file to gate"
            )
        if self.data:
            return self
        if self.size or self.bits:
            raise InputError("Types are chosen by what they lose on your text; give --data, if only sample:python.")
        if self.quant in NEED_DATA:
            raise InputError(
                f"{self.quant} keeps too few bits to round without calibration; give --data, or use q3_k_s."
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
    types: dict[str, str] = {}  # by tensor
    estimated_kl: float | None = None  # what the allocator expects of these types, with --data


class ExportResult(ExportPlan):
    out: str


class GatedExportResult(ExportResult, GateResult, Published):
    out: str | None = None  # type: ignore[assignment]  # None unless it passed or was forced


class BundleResult(ExportResult):
    """The result of `--to litert`, whose `bytes` count only the file of graphs."""

    lengths: list[int]
    share_of_16_bit: float
    matrices: dict[str, int]  # how many are of each type
    unquantized: list[str]
    gate: DecisionGateResult | None  # with --data

    def describe(self) -> str:
        kinds = sorted({re.sub(r"\.\d+\.", ".N.", name) for name in self.unquantized})
        matrices = ", ".join(f"{count} {type}" for type, count in self.matrices.items())
        return (
            f"The graphs of {', '.join(map(str, self.lengths))} tokens take {self.bytes / 1e6:,.1f} MB, which is "
            f"{self.share_of_16_bit:.0%} of the weights in 16 bits. Matrices: {matrices}. "
            f"Left unquantized, in float32: {', '.join(kinds)}."
        )


class _Rows(NamedTuple):
    calibration: Calibration
    gate: "Gate | None"


def export(options: ExportOptions) -> ExportResult | ExportPlan | InconclusiveResult:
    """Write a checkpoint as a GGUF, or a decider as a LiteRT bundle, which gives a `BundleResult`.

    With data, the GGUF is gated, which gives a `GatedExportResult`, or an `InconclusiveResult` if it could never pass.
    A dry run returns an `ExportPlan`, as does every rank of a `torchrun` but the first.
    """
    if options.to == "litert":
        return _export_bundle(options)
    from trimtab.compress.compressor import Compressor
    from trimtab.decider.head import HEAD, Head
    from trimtab.formats.gguf.convert.conversion import Conversion, check_is_checkpoint
    from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
    from trimtab.formats.gguf.write.writer import GgufWriter, file_bytes
    from trimtab.layerwise import ranks
    from trimtab.layerwise.journal import Journal
    from trimtab.layerwise.loading import open_model
    from trimtab.models.card import gguf_origin
    from trimtab.models.provenance import gguf_record, seen_records
    from trimtab.quantize.planning import Target
    from trimtab.quantize.sensitivity import measure_sensitivity

    # Read every input, and refuse what can be refused before any long work.
    check_is_checkpoint(options.model)
    model = open_model(options.model, options.device)
    source = model.checkpoint.source
    exporter = Conversion(model.checkpoint)
    head = Head.read(source.folder / HEAD) if (source.folder / HEAD).exists() else None
    keys = vocabulary_keys(source, model.checkpoint.config.vocab_size) | (head.metadata if head else {})
    target = Target(exporter, cast("Preset | None", options.quant), options.size, options.bits)
    out = options.out or Path(f"{Path(source.public_name).name}-{target.name}.gguf")
    check_free(out, source.folder)
    target.check(keys)
    calibration, gate = (
        _decider_rows(options, model, head)
        if head
        else _text_rows(options, model, target.bits_per_weight, exporter.context)
    )
    keys |= gguf_record(source, calibration.tokens, seen_records(source) | calibration.keys)
    keys |= gguf_origin(source) if calibration.rows else {}
    needed = target.check(keys)
    if not options.dry_run:
        model.checkpoint.check_last_norms()
    exporter.note_losses()
    if gate and not _can_gate(
        exporter.preset_header(target.preset or "f16", keys), None if target.preset else needed, options
    ):
        gate = None
    doubts = gate.examine_original() if gate else []
    if doubts and not options.force:
        return InconclusiveResult.of(doubts)

    together = ranks.joined(model.device) if calibration.rows else nullcontext()
    with together, _workspace(options, model, calibration, out, needed, bool(gate)) as work:
        # Measure, and allocate the bytes.
        journal = Journal(work)
        sensitivity = None
        if calibration.rows and not (options.dry_run and target.preset):
            sensitivity = measure_sensitivity(model.layerwise, calibration, exporter, journal)
        header, estimate = target.plan(keys, sensitivity)
        types = {name: tensor.type for name, tensor in header.tensors.items()}
        plan = ExportPlan(
            quant=target.preset or "mixed",
            bytes=file_bytes(header),
            calibration_tokens=calibration.tokens,
            types=types,
            estimated_kl=estimate,
        )
        if options.dry_run:
            return plan

        # Round and write, a layer at a time.
        is_first = not calibration.rows or ranks.rank() == 0
        file = work / "unfinished"
        writer = GgufWriter(file, header, discards=not is_first)
        if sensitivity:
            Compressor(model.layerwise, calibration, sensitivity, journal).write(exporter, writer, "rounding")
        else:
            exporter.write(writer, model.device)
        if not is_first:
            return plan

        seal(file)
        if gate:
            return _gate_and_publish(gate, model, file, out, plan, len(calibration.records), options)
        out = publish(file, out)
    if options.force:
        unmeasured = "Inconclusive: the gate could not run. It was published all the same, with --force."
        publish_text(gguf_card(source, plan.bytes, _describe(plan), unmeasured), beside(out, "card.md"))
    return ExportResult(**dict(plan), out=str(out))


def _can_gate(header: Gguf, size: int | None, options: ExportOptions) -> bool:
    """Refuse a file that cannot be gated here, such as one for a machine with more memory, unless it is forced."""
    from trimtab.pipeline.predictors import check_gateable

    try:
        check_gateable(header, size)
    except InputError as error:
        if not options.force:
            raise InputError(f"The file could not be gated: {error} --force publishes it without a gate.") from None
        note(f"The file is not gated. {error}")
        return False
    return True


def _asks_for_gate(options: ExportOptions) -> bool:
    return bool(options.task or options.judge or options.max_drop or options.generate) or options.max_kl is not None


def _workspace(
    options: ExportOptions, model: "Model", calibration: Calibration, out: Path, file_bytes: int, is_gated: bool
) -> AbstractContextManager[Path]:
    """Return the folder to work in. Only calibrated or gated work is long enough to be worth resuming."""
    from trimtab.layerwise.workspace import scratch, scratch_beside, state_budget, workspace
    from trimtab.prune.budget import gguf_disk_bytes

    budget = state_budget(options.state_memory, model.device)
    if options.dry_run:
        return scratch(budget)
    if not (calibration.rows or is_gated):
        return scratch_beside(out, budget, file_bytes)
    job = ["export", options.quant, options.size, options.bits, calibration.digest, str(model.layerwise.dtype)]
    needed = gguf_disk_bytes(model.checkpoint, calibration.tokens, file_bytes) if calibration.rows else file_bytes
    return workspace(out, model.checkpoint.source, job, budget, needed)


def _text_rows(options: ExportOptions, model: "Model", bits_per_weight: float, context: int) -> _Rows:
    from trimtab.evaluate.answers import answering_maker
    from trimtab.evaluate.gate import Gate
    from trimtab.pipeline.predictors import checkpoint_predictor, quant_beside
    from trimtab.prune.budget import token_budget

    splits = split_records(read_data(options.data, options.columns), read_data(options.holdout, options.columns))
    original = checkpoint_predictor(model, quant_beside(bits_per_weight))
    gate = None
    original.context = context  # so that the gate's rows fit the file
    if not options.dry_run and (options.data or options.holdout):
        gate = Gate(original, splits.test, criteria_of(options, splits.test, DEFAULT_TOKENS, default_limits=True))
    if not options.data or options.quant in FLOATS:
        return _Rows(Calibration([], []), gate)
    maker = answering_maker(original, options.sequence_length, options.max_tokens)
    return _Rows(with_fragments(calibration_rows(splits, maker, token_budget(options.tokens, model)), maker), gate)


def _decider_rows(options: ExportOptions, model: "Model", head: "Head") -> _Rows:
    from trimtab.data.rows import Row
    from trimtab.decider.device.fixtures import split_by_length
    from trimtab.decider.files import read_requests
    from trimtab.decider.layout import Layout, within
    from trimtab.prune.budget import token_budget

    options.reject_if_set("holdout", *FOR_TEXT, because="A decider is calibrated on requests alone")
    if not options.data:
        return _Rows(Calibration([], []), None)
    layout = Layout(model.tokenizer.encode_piece, head.settings.delimiter_token_ids, head.settings.delimiter_tokens)
    fitting, _ = split_by_length(
        layout.all_rows(read_requests(options.data, options.encoding)), model.row_maker.context
    )
    rows = within(fitting, token_budget(options.tokens, model))
    return _Rows(Calibration([Row(tuple(row.ids), (False,) + (True,) * (len(row.ids) - 1)) for row in rows], []), None)


def _gate_and_publish(
    gate: "Gate", model: "Model", file: Path, out: Path, plan: ExportPlan, records: int, options: ExportOptions
) -> GatedExportResult:
    from trimtab.commands.publishing import Draft, gate_and_publish
    from trimtab.evaluate.report import render_report
    from trimtab.pipeline.predictors import open_gguf_predictor

    def measure() -> tuple[GatedExportResult, Examples]:
        measured = gate.measure_staged(open_gguf_predictor(file, out.name, model), file)
        measured.result.calibration_records = records
        return GatedExportResult(**dict(measured.result) | dict(plan)), measured.examples

    title = f"{out.name} against {gate.original.name}"
    draft = Draft(
        path=file,
        gate=measure,
        report=partial(render_report, title=title, summary=_describe(plan), file=read_gguf(file)),
        card=lambda result: gguf_card(model.checkpoint.source, plan.bytes, _describe(plan), gate_section(result)),
    )
    return gate_and_publish(draft, out, options)


def _describe(plan: ExportPlan) -> str:
    return f"Its types are {plan.quant}, and it was calibrated on {plan.calibration_tokens:,} tokens."


def _export_bundle(options: ExportOptions) -> BundleResult:
    with needs_extra("litert"):
        from trimtab.decider.litert.export import GRAPHS, BundleWriter
        from trimtab.decider.litert.search import PrecisionSearch
    from trimtab.decider.files import read_requests
    from trimtab.decider.loading import find_checkpoint
    from trimtab.layerwise.workspace import scratch_beside

    source = find_checkpoint(options.model)
    quant = options.quant or "f16"
    out = options.out or Path(f"{Path(source.public_name).name}-litert")
    check_free(out, source.folder)
    requests, holdout = (read_requests(names, options.encoding) for names in (options.data, options.holdout))
    bundle = BundleWriter(source, options.device, options.lengths)
    longest = bundle.lengths[-1]
    search = PrecisionSearch(bundle.decider, requests, holdout, longest, options.tokens) if requests else None

    with scratch_beside(out, 0, bundle.half_bytes) as work:
        folder = work / "unfinished"
        gate = bundle.write_graphs(folder, search or LITERT_TYPES[quant])
        result = BundleResult(
            out="",
            quant="mixed" if search else quant,
            bytes=(size := (folder / GRAPHS).stat().st_size),
            calibration_tokens=search.tokens if search else 0,
            lengths=bundle.lengths,
            share_of_16_bit=size / bundle.half_bytes,
            matrices=Counter(type for type in bundle.types.values() if type != "float32"),
            unquantized=[name for name, type in bundle.types.items() if type == "float32"],
            gate=gate,
        )
        bundle.write_card(folder, result.describe(), gate)
        bundle.write_manifest(folder, out)
        result.out = str(publish(folder, out))
    return result
