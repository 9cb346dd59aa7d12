"""`trimtab observe`: save the statistics of one calibration pass."""

from pydantic import BaseModel, Field

from trimtab.data.calibration import calibration_rows
from trimtab.data.files import read_data
from trimtab.data.splits import split_records
from trimtab.options import CalibrationOptions
from trimtab.system.outputs import check_free, publish
from trimtab.system.progress import overall
from trimtab.values import Location


class ObserveOptions(CalibrationOptions):
    out: Location = Field(description="The observations file to write.")


class ObserveResult(BaseModel):
    out: str
    calibration_tokens: int


def observe(options: ObserveOptions) -> ObserveResult:
    """Record what a model's experts, neurons and layers do on the data, for `shrink` to reuse."""
    from trimtab.evaluate.answers import answering_maker
    from trimtab.layerwise import ranks
    from trimtab.layerwise.loading import open_model
    from trimtab.layerwise.workspace import state_budget, workspace
    from trimtab.pipeline import measure
    from trimtab.pipeline.budget import token_budget
    from trimtab.pipeline.observations_file import save_observations
    from trimtab.pipeline.predictors import checkpoint_predictor
    from trimtab.pipeline.room import observing_bytes

    with overall("prepare", "measure") as steps:
        out = options.out
        check_free(out)
        splits = split_records(read_data(options.data, options.columns), read_data(options.holdout, options.columns))
        model = open_model(options.model, options.device)
        check_free(out, model.checkpoint.source.folder)
        maker = answering_maker(checkpoint_predictor(model), options.sequence_length)
        calibration = calibration_rows(splits, maker, token_budget(options.tokens, model))

        steps.begin("measure")
        job = ["observe", calibration.digest, model.layerwise.layout]
        budget = state_budget(options.state_memory, model.device)
        needed = observing_bytes(model, calibration.tokens, budget)
        with ranks.joined(model.device), workspace(out, model.checkpoint.source, job, budget, needed) as work:
            observations = measure.observe(model.layerwise, calibration, work)
            if ranks.is_main():
                save_observations(observations, work / "observations")
                out = publish(work / "observations", out)
        return ObserveResult(out=str(out), calibration_tokens=calibration.tokens)
