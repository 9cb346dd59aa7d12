"""`trimtab observe`."""

from trimtab.commands.observe import ObserveOptions, ObserveResult
from trimtab.data.files import read_data
from trimtab.data.splits import calibration_rows, split_records
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import state_budget, workspace
from trimtab.outputs import check_free, publish
from trimtab.prune.budget import token_budget, working_bytes
from trimtab.prune.observe import observe


def run(options: ObserveOptions) -> ObserveResult:
    out = options.out
    check_free(out)
    splits = split_records(read_data(options.data, options.field), read_data(options.holdout, options.field))
    model = open_model(options.model, options.device)
    source = model.checkpoint.source
    check_free(out, source.folder)
    calibration = calibration_rows(splits, model.row_maker, token_budget(options.tokens, model))
    layerwise, needed = model.layerwise, working_bytes(model.checkpoint, calibration.tokens, repair=False)
    job = ["observe", calibration.digest, str(layerwise.dtype)]
    with (
        ranks.joined(model.device),
        workspace(out, source, job, state_budget(options.state_memory, model.device), needed) as work,
    ):
        observations = observe(layerwise, calibration, Journal(work))
        if ranks.rank() == 0:
            observations.save(work / "observations")
            out = publish(work / "observations", out)
    return ObserveResult(out=str(out), calibration_tokens=calibration.tokens)
