"""`trimtab export`."""

from pathlib import Path

from trimtab.commands.inputs import open_model, token_budget, working_bytes
from trimtab.commands.options import ExportOptions
from trimtab.commands.record import gguf_record, seen_records
from trimtab.commands.results import ExportResult
from trimtab.commands.workspace import scratch_beside, state_budget
from trimtab.corpus.files import read_data
from trimtab.corpus.splits import calibration_rows, deal
from trimtab.errors import InputError
from trimtab.hub.gguf_file import Gguf, is_gguf
from trimtab.outputs import check_free, publish
from trimtab.targets.calibration import Calibrator
from trimtab.targets.gguf_export import Export, file_bytes
from trimtab.targets.gguf_metadata import unexpressed_window
from trimtab.targets.gguf_vocabulary import vocabulary_keys
from trimtab.terminal import note


def run(options: ExportOptions) -> ExportResult:
    if is_gguf(options.model):
        raise InputError(f"{options.model} is not a checkpoint; name the folder or the hub name that it came from.")
    model = open_model(options.model, options.device)
    checkpoint, source = model.checkpoint, model.checkpoint.source
    out = options.out or Path(f"{Path(source.public_name).name}-{options.quant}.gguf")
    check_free(out, source.folder)
    export, vocabulary = Export(checkpoint), vocabulary_keys(source, checkpoint.config.vocab_size)
    seen, calibration = seen_records(source), None
    if options.data:
        parts = deal(read_data(options.data, options.field), read_data(options.holdout, options.field))
        calibration = calibration_rows(parts, model.row_maker, token_budget(options, model))
        seen |= set(calibration.records)
    tokens = calibration.tokens if calibration else 0
    header = export.header(options.quant, vocabulary | gguf_record(source, tokens, seen))
    _note_losses(export, header, options)

    needed = file_bytes(header) + working_bytes(checkpoint, tokens, repair=False)
    with scratch_beside(out, state_budget(options, model.device), needed) as work:
        calibrator = Calibrator(model.stream, calibration.rows) if calibration else None
        export.write(work / "unfinished", header, calibrator, model.device)
        out = publish(work / "unfinished", out)
    return ExportResult(out=str(out), quant=options.quant, bytes=out.stat().st_size, calibration_tokens=tokens)


def _note_losses(export: Export, header: Gguf, options: ExportOptions) -> None:
    if not export.target.gemma and (window := unexpressed_window(export.checkpoint.config)):
        note(f"llama.cpp ignores this model's sliding window, so the file's context is limited to {window:,} tokens.")
    if "vision_config" in export.checkpoint.source.config:
        note("Only the text model is exported.")
    wide = [one for one in header.tensors.values() if one.type == "F16"]
    if wide and options.quant != "f16":
        note(f"{len(wide)} tensors stay F16, because rows of {wide[0].shape[-1]} are not a multiple of 32.")
