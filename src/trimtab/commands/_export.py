"""`trimtab export --to gguf`."""

from pathlib import Path
from typing import cast

from trimtab.checkpoint.gguf_metadata import unexpressed_window
from trimtab.checkpoint.gguf_vocabulary import vocabulary_keys
from trimtab.commands.export import ExportOptions, ExportResult
from trimtab.data.files import read_data
from trimtab.data.rows import Row, count_tokens
from trimtab.data.splits import calibration_rows, split_records
from trimtab.decider.device.fixtures import sorted_by_fit
from trimtab.decider.files import read_requests
from trimtab.decider.head import HEAD, Head
from trimtab.decider.layout import Layout, within
from trimtab.errors import InputError
from trimtab.gguf.header import Gguf, is_gguf
from trimtab.gguf.types import DEFAULT_QUANT, Quant
from trimtab.layerwise.loading import Model, open_model
from trimtab.layerwise.workspace import scratch_beside, state_budget
from trimtab.models.provenance import gguf_record, seen_records
from trimtab.models.source import KEV_HEAD, find_source
from trimtab.outputs import check_free, publish
from trimtab.prune.budget import token_budget, working_bytes
from trimtab.quantize.calibration import Calibrator
from trimtab.quantize.export import Export, file_bytes
from trimtab.terminal import note


def run(options: ExportOptions) -> ExportResult:
    if is_gguf(options.model):
        raise InputError(f"{options.model} is not a checkpoint; name the folder or the hub name that it came from.")
    if (find_source(options.model).folder / KEV_HEAD).exists():
        raise InputError(f"{options.model} is in Kev's own layout, which makes no GGUF; use --to litert.")
    model = open_model(options.model, options.device)
    checkpoint, source = model.checkpoint, model.checkpoint.source
    quant = cast(Quant, options.quant or DEFAULT_QUANT)
    out = options.out or Path(f"{Path(source.public_name).name}-{quant}.gguf")
    check_free(out, source.folder)
    export, vocabulary = Export(checkpoint), vocabulary_keys(source, checkpoint.config.vocab_size)
    head = Head.read(source.folder / HEAD) if (source.folder / HEAD).exists() else None
    seen, rows = seen_records(source), []
    if options.data and head:
        rows = _request_rows(options, model, head)
    elif options.data:
        splits = split_records(read_data(options.data, options.field), read_data(options.holdout, options.field))
        calibration = calibration_rows(splits, model.row_maker, token_budget(options.tokens, model))
        seen, rows = seen | set(calibration.records), calibration.rows
    tokens = count_tokens(rows)
    header = export.header(quant, vocabulary | gguf_record(source, tokens, seen) | (head.metadata if head else {}))
    _note_losses(export, header, quant)

    needed = file_bytes(header) + working_bytes(checkpoint, tokens, repair=False)
    with scratch_beside(out, state_budget(options.state_memory, model.device), needed) as work:
        calibrator = Calibrator(model.layerwise, rows) if rows else None
        export.write(work / "unfinished", header, calibrator, model.device)
        out = publish(work / "unfinished", out)
    return ExportResult(out=str(out), quant=quant, bytes=out.stat().st_size, calibration_tokens=tokens)


def _request_rows(options: ExportOptions, model: Model, head: Head) -> list[Row]:
    options.reject_if_set("field", "holdout", because="A decider is calibrated on requests alone")
    layout = Layout(model.tokenizer.encode_piece, head.settings.delimiter_token_ids, head.settings.delimiter_tokens)
    fitting, _ = sorted_by_fit(layout.all_rows(read_requests(options.data)), model.row_maker.context)
    rows = within(fitting, token_budget(options.tokens, model))
    return [Row(tuple(row.ids), (True,) * len(row.ids)) for row in rows]


def _note_losses(export: Export, header: Gguf, quant: Quant) -> None:
    if not export.architecture.gemma and (window := unexpressed_window(export.checkpoint.config)):
        note(f"llama.cpp ignores this model's sliding window, so the file's context is limited to {window:,} tokens.")
    if "vision_config" in export.checkpoint.source.config:
        note("Only the text model is exported.")
    wide = [one for one in header.tensors.values() if one.type == "F16"]
    if wide and quant != "f16":
        note(f"{len(wide)} tensors stay F16, because rows of {wide[0].shape[-1]} are not a multiple of 32.")
