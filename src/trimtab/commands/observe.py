"""`trimtab observe`."""

from trimtab.commands.inputs import open_model, token_budget
from trimtab.commands.options import ObserveOptions
from trimtab.commands.results import ObserveResult
from trimtab.corpus.files import read_data
from trimtab.corpus.splits import calibration_rows, deal
from trimtab.outputs import check_free, publish, staging
from trimtab.surgery.observe import observe


def run(options: ObserveOptions) -> ObserveResult:
    check_free(options.out)
    parts = deal(read_data(options.data), read_data(options.holdout))
    model = open_model(options.model, options.device)
    check_free(options.out, model.checkpoint.source.folder)
    calibration = calibration_rows(parts, model.row_maker, token_budget(options, model))
    with staging(options.out) as staged:
        observe(model.stream, calibration).save(staged)
        return ObserveResult(out=str(publish(staged, options.out)), calibration_tokens=calibration.tokens)
