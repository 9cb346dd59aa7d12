"""`trimtab export` writes a checkpoint as a GGUF, or a decider as a LiteRT bundle."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, cast, get_args

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from trimtab.commands.gate import DEFAULT_TOKENS, TASK_FLAGS, GatingOptions, criteria_of
from trimtab.decider.device.files import LENGTH_STEP
from trimtab.decider.parity import DecisionGateResult
from trimtab.errors import InputError, needs_extra
from trimtab.evaluate.verdict import GateResult
from trimtab.gguf.types import DEFAULT_QUANT, Quant
from trimtab.options import DATA, FIELDS, CalibrationOptions
from trimtab.outputs import check_free, publish, publish_text
from trimtab.values import Location, Names

if TYPE_CHECKING:
    from trimtab.data.rows import Row
    from trimtab.decider.head import Head
    from trimtab.evaluate.gate import Gate
    from trimtab.layerwise.loading import Model

LITERT_TYPES = {"f16": "float16", "int8": "int8", "int4": "int4"}  # by --quant
FOR_TEXT = (*FIELDS, *TASK_FLAGS, "max_kl", "generate", "own_answers")


def _parse_lengths(value: Any) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    parts = [part.strip() for one in values for part in str(one).split(",")]
    if bad := [part for part in parts if not re.fullmatch(r"[1-9]\d{0,6}", part) or int(part) % LENGTH_STEP]:
        raise ValueError(f"{bad[0]!r} is not a multiple of {LENGTH_STEP}; write lengths like 128,512")
    return sorted(set(map(int, parts)))


Lengths = Annotated[list[int], BeforeValidator(_parse_lengths)]


class ExportOptions(GatingOptions, CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Rounding then compensates its own error on this text.")
    to: Literal["gguf", "litert"] = Field(default="gguf", description="The format: gguf, or for a decider litert.")
    quant: Literal[Quant, "int8", "int4"] | None = Field(
        default=None,
        description="For gguf: f16, q8_0 (the default) or q4_0. For litert: f16 (the default), int8 or int4.",
    )
    lengths: Lengths = Field(default=[], description="For litert: the graphs' lengths. By default 512,1024,2048.")
    out: Location | None = Field(default=None, description="By default NAME-QUANT.gguf or NAME-litert, here.")

    @property
    def gates(self) -> bool:
        return bool(self.task or self.generate) or self.max_kl is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        quants = get_args(Quant) if self.to == "gguf" else tuple(LITERT_TYPES)
        if self.quant not in (None, *quants):
            raise InputError(f"--to {self.to} has no {self.quant}; give --quant one of {', '.join(quants)}.")
        if self.to == "gguf":
            self.reject_if_set("lengths", because="A GGUF takes any length")
        else:
            self.reject_if_set(
                *FOR_TEXT, "state_memory", because="--to litert reads requests, and loads the model whole"
            )
            if self.data:
                self.reject_if_set("quant", because="--data chooses each matrix's precision")
        if self.data and self.quant == "f16" and not self.gates:
            raise InputError("--data guides rounding, and f16 needs none; leave it out, or use q8_0 or q4_0.")
        if not self.data and (self.tokens or self.own_answers):
            raise InputError("--tokens and --own-answers are for calibration; give --data too.")
        if not self.data and not (self.holdout and self.gates):
            self.reject_if_set("holdout", *FOR_TEXT, because="There is no --data to calibrate or to gate on")
        return self


class ExportResult(BaseModel):
    out: str
    quant: str
    bytes: int
    calibration_tokens: int


class GatedExportResult(ExportResult, GateResult):
    out: str | None  # type: ignore[assignment]  # None when the gate failed, and no file was published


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


def export(options: ExportOptions) -> ExportResult:
    """Write a checkpoint as a GGUF, or a decider as a LiteRT bundle, which gives a `BundleResult`."""
    if options.to == "litert":
        return _export_bundle(options)
    from trimtab.checkpoint.gguf_vocabulary import vocabulary_keys
    from trimtab.data.rows import count_tokens
    from trimtab.decider.head import HEAD, Head
    from trimtab.layerwise.hessian import LayerHessians
    from trimtab.layerwise.loading import open_model
    from trimtab.layerwise.workspace import scratch_beside, state_budget
    from trimtab.models.provenance import gguf_record, seen_records
    from trimtab.prune.budget import working_bytes
    from trimtab.quantize.export import Export, check_is_checkpoint, file_bytes

    check_is_checkpoint(options.model)
    model, quant = open_model(options.model, options.device), cast(Quant, options.quant or DEFAULT_QUANT)
    source = model.checkpoint.source
    out = options.out or Path(f"{Path(source.public_name).name}-{quant}.gguf")
    check_free(out, source.folder)
    exporter, vocabulary = Export(model.checkpoint), vocabulary_keys(source, model.checkpoint.config.vocab_size)
    head = Head.read(source.folder / HEAD) if (source.folder / HEAD).exists() else None

    rows, records, gate = _decider_rows(options, model, head) if head else _text_rows(options, model, quant)
    tokens = count_tokens(rows)
    provenance = gguf_record(source, tokens, seen_records(source) | records)
    header = exporter.header(quant, vocabulary | provenance | (head.metadata if head else {}))
    exporter.note_losses(header, quant)

    needed = file_bytes(header) + working_bytes(model.checkpoint, tokens, repair=False)
    with scratch_beside(out, state_budget(options.state_memory, model.device), needed) as work:
        hessians = LayerHessians(model.layerwise, rows) if rows else None
        exporter.write(work / "unfinished", header, hessians, model.device)
        result = ExportResult(
            out="", quant=quant, bytes=(work / "unfinished").stat().st_size, calibration_tokens=tokens
        )
        if gate and (result := _gate(gate, work / "unfinished", out, result)).passed is False:
            return result
        result.out = str(publish(work / "unfinished", out))
    return result


class _Rows(NamedTuple):
    calibration: list["Row"]
    records: set[str]  # their keys
    gate: "Gate | None"


def _text_rows(options: ExportOptions, model: "Model", quant: Quant) -> _Rows:
    from trimtab.commands.predictors import checkpoint_predictor, quant_beside
    from trimtab.data.files import read_data
    from trimtab.data.splits import calibration_rows, split_records
    from trimtab.evaluate.answers import answering_maker
    from trimtab.evaluate.gate import Gate
    from trimtab.prune.budget import token_budget

    splits = split_records(read_data(options.data, options.columns), read_data(options.holdout, options.columns))
    original = checkpoint_predictor(model, quant_beside(4 if quant == "q4_0" else 8))
    gate = Gate(original, splits.test, criteria_of(options, DEFAULT_TOKENS)) if options.gates else None
    if not options.data or quant == "f16":
        return _Rows([], set(), gate)
    maker = answering_maker(original, options.max_tokens, options.own_answers)
    calibration = calibration_rows(splits, maker, token_budget(options.tokens, model))
    return _Rows(calibration.rows, set(calibration.records), gate)


def _decider_rows(options: ExportOptions, model: "Model", head: "Head") -> _Rows:
    from trimtab.data.rows import Row
    from trimtab.decider.device.fixtures import split_by_length
    from trimtab.decider.files import read_requests
    from trimtab.decider.layout import Layout, within
    from trimtab.prune.budget import token_budget

    options.reject_if_set("holdout", *FOR_TEXT, because="A decider is calibrated on requests alone")
    layout = Layout(model.tokenizer.encode_piece, head.settings.delimiter_token_ids, head.settings.delimiter_tokens)
    fitting, _ = split_by_length(layout.all_rows(read_requests(options.data)), model.row_maker.context)
    rows = within(fitting, token_budget(options.tokens, model)) if options.data else []
    return _Rows([Row(tuple(row.ids), (True,) * len(row.ids)) for row in rows], set(), None)


def _gate(gate: "Gate", file: Path, out: Path, written: ExportResult) -> GatedExportResult:
    """Measure the unpublished `file` against the original, and write the report beside `out`."""
    from trimtab.commands.predictors import open_gguf_predictor
    from trimtab.evaluate.report import render_report

    gated, evidence = gate.measure(open_gguf_predictor(file, out.name), file.parent)
    result = GatedExportResult(**dict(gated) | dict(written) | {"out": None})
    summary = f"It is {written.quant}, calibrated on {written.calibration_tokens:,} tokens."
    report = render_report(f"{out.name} against {gate.original.name}", summary, result, evidence)
    result.report = str(publish_text(report, out.with_name(f"{out.stem}-report.html")))
    return result


def _export_bundle(options: ExportOptions) -> BundleResult:
    with needs_extra("litert"):
        from trimtab.decider.litert.export import GRAPHS, BundleWriter
        from trimtab.decider.litert.search import PrecisionSearch
    from trimtab.decider.files import read_requests
    from trimtab.decider.loading import find_checkpoint
    from trimtab.layerwise.workspace import scratch_beside

    source, quant = find_checkpoint(options.model), options.quant or "f16"
    out = options.out or Path(f"{Path(source.public_name).name}-litert")
    check_free(out, source.folder)
    requests, holdout = read_requests(options.data), read_requests(options.holdout)
    bundle = BundleWriter(source, options.device, options.lengths)
    longest = bundle.lengths[-1]
    search = PrecisionSearch(bundle.decider, requests, holdout, longest, options.tokens) if requests else None

    with scratch_beside(out, 0, bundle.half_bytes) as work:
        gate = bundle.write_graphs(folder := work / "unfinished", search or LITERT_TYPES[quant])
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
