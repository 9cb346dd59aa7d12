"""The record of a run of training, for results and reports."""

from pydantic import BaseModel


class Training(BaseModel):
    """Losses are in nats for each scored token: the KL from a teacher, or without one the cross-entropy."""

    planned_steps: int
    train_loss: list[float] = []  # of each step that was taken
    validation_loss: dict[int, float] = {}  # by the steps taken before it
    kept_step: int = 0  # whose weights the result has. 0 is the model as it came
    diverged: bool = False  # whether a loss or a gradient that was not finite ended the run
    tokens: int = 0  # that the steps read, prompts included and padding not
    seconds: float = 0  # that the steps took

    def describe(self) -> str:
        taken = len(self.train_loss)
        start = self.validation_loss[0]
        kept = self.validation_loss[self.kept_step]
        why = "the loss was no longer finite" if self.diverged else "the validation loss had stopped falling"
        ending = f", and stopped short of {self.planned_steps:,} because {why}" if taken < self.planned_steps else ""
        outcome = (
            f"The validation loss fell from {start:.4g} to {kept:.4g} at step {self.kept_step:,}, which is kept."
            if self.kept_step
            else f"Nothing beat the validation loss of {start:.4g} at the start, so none of them is kept."
        )
        return f"Training took {taken:,} steps over {self.tokens:,} tokens in {self.seconds:,.0f} s{ending}. {outcome}"
