"""`trimtab train`: fine-tune with LoRA, or distil from a teacher, and gate the result on held-out records."""

from pydantic import BaseModel, Field

from trimtab.commands.gating import GatingOptions, PublishingOptions
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import InconclusiveResult, Published
from trimtab.options import HOLDOUT, MODEL, ModelOptions
from trimtab.pipeline.job import Data
from trimtab.values import FEWEST_TOKENS, Location, Name, Names


class TrainOptions(ModelOptions, PublishingOptions, GatingOptions):
    model: Name = Field(description=MODEL)
    teacher: Name | None = Field(
        default=None,
        description="Distil from this checkpoint: learn its predictions in place of the text's own tokens.",
    )
    holdout: Names = Field(default=[], description=HOLDOUT)
    tokens: int | None = Field(
        default=None, ge=FEWEST_TOKENS, description="The most tokens in an epoch. By default all of the data."
    )
    epochs: int = Field(default=2, ge=1, le=1000, description="Passes over the data.")
    batch_size: int = Field(default=8, ge=1, description="Sequences in each step, over all processes.")
    rank: int = Field(default=16, ge=1, le=1024, description="LoRA rank.")
    learning_rate: float = Field(default=5e-4, gt=0, description="Peak learning rate.")
    seed: int = Field(
        default=0, ge=0, lt=2**63, description="Seeds the LoRA's first weights and the order of the data."
    )
    adapter: bool = Field(default=False, description="Write the adapter alone, in place of the merged checkpoint.")
    out: Location = Field(description="The folder to write.")


class TrainingResult(BaseModel):
    training: Training


class TrainResult(TrainingResult, GateResult, Published):
    """The gate's original is the teacher, or without one the model as it came."""

    has_teacher: bool = False  # and so should match it


def train(options: TrainOptions) -> TrainResult | TrainingResult | InconclusiveResult:
    """Train a LoRA, measure the model on held-out records, and publish it if it passes or has no limit.

    Every rank of a `torchrun` but the first returns a `TrainingResult`. Data on which no model could pass gives an
    `InconclusiveResult`, before training.
    """
    from trimtab.pipeline.finetune.prepare import TrainingJob
    from trimtab.pipeline.finetune.run import run_finetuning
    from trimtab.training.finetuning import Hyperparameters

    job = TrainingJob(
        model=options.model,
        teacher=options.teacher,
        data=Data(options.data, options.holdout, options.columns, options.tokens),
        hyperparameters=Hyperparameters(
            epochs=options.epochs,
            batch_size=options.batch_size,
            rank=options.rank,
            learning_rate=options.learning_rate,
            seed=options.seed,
        ),
        criteria=options.criteria(default_limits=bool(options.teacher)),
        device=options.device,
        state_memory=options.state_memory,
        out=options.out,
        writes_adapter=options.adapter,
        force=options.force,
        quotes_records=options.examples,
    )
    outcome = run_finetuning(job)
    if isinstance(outcome, InconclusiveResult):
        return outcome
    training, gated = outcome
    if gated is None:
        return TrainingResult(training=training)
    return TrainResult(**dict(gated), training=training, has_teacher=bool(options.teacher))
