"""`trimtab observe`."""

from trimtab.commands.inputs import open_model, token_budget, working_bytes
from trimtab.commands.options import ObserveOptions
from trimtab.commands.results import ObserveResult
from trimtab.commands.workspace import state_budget, workspace
from trimtab.corpus.files import read_data
from trimtab.corpus.splits import calibration_rows, deal
from trimtab.outputs import check_free, publish
from trimtab.stream import ranks
from trimtab.stream.journal import Journal
from trimtab.surgery.observe import observe


def run(options: ObserveOptions) -> ObserveResult:
    out = options.out
    check_free(out)
    parts = deal(read_data(options.data, options.field), read_data(options.holdout, options.field))
    model = open_model(options.model, options.device)
    source = model.checkpoint.source
    check_free(out, source.folder)
    calibration = calibration_rows(parts, model.row_maker, token_budget(options, model))
    stream, needed = model.stream, working_bytes(model.checkpoint, calibration.tokens, repair=False)
    job = ["observe", calibration.digest, str(stream.dtype)]
    with ranks.joined(model.device), workspace(out, source, job, state_budget(options, model.device), needed) as work:
        observations = observe(stream, calibration, Journal(work))
        if ranks.rank() == 0:
            observations.save(work / "observations")
            out = publish(work / "observations", out)
    return ObserveResult(out=str(out), calibration_tokens=calibration.tokens)
