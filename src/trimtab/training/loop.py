"""The one training loop: AdamW over batches, on every rank, with validation, early stopping and resuming."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trimtab.evaluate.training import Training
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.system.progress import progress
from trimtab.system.terminal import note
from trimtab.training.examples import Example, micro_batches

Batch = Sequence[Example[Any]]
WARM_UP = 0.08  # the share of the steps over which the learning rate rises
# A check measures the validation loss, and saves the run.
FEWEST_CHECKS = 6
MOST_STEPS_UNCHECKED = 200
PATIENCE = 3  # checks in a row that are no better than one before them
LONGEST_EAGER = 2048  # tokens of a row
STATE = "training"


class Trainer:
    """Trains the parameters that require a gradient. `objective` takes some examples, and gives their summed loss.

    Ranks share each batch, so their number does not change the result. With no journal, nothing is saved.
    """

    def __init__(self, objective: nn.Module, validation: Batch = (), journal: Journal | None = None) -> None:
        self._objective = objective
        self._validation = validation
        self._journal = journal
        self._parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, weight_decay=0, fused=True)
        self._best = list[torch.Tensor]()
        self._is_shared = ranks.count() > 1 and bool(journal and journal.together)
        self._parallel = None
        if self._is_shared:  # every rank starts from the same seed, and an expert may get no token
            self._parallel = DistributedDataParallel(
                objective, init_sync=False, broadcast_buffers=False, find_unused_parameters=True
            )

    def fit(self, batches: Sequence[Batch], learning_rate: float, label: str = "Training steps") -> Training:
        """Take a step for each batch, and leave the parameters as they were at the lowest validation loss.

        The learning rate rises and falls linearly. A loss that is not finite ends the run before it reaches them.
        """
        run = self._resume() or self._check(Training(planned_steps=len(batches)))
        interval = min(math.ceil(len(batches) / FEWEST_CHECKS), MOST_STEPS_UNCHECKED)
        for step in progress(range(len(run.train_loss) + 1, len(batches) + 1), label):
            if run.diverged or _has_stalled(run):
                break
            done = step / (len(batches) + 1)
            started = time.monotonic()
            loss = self._step(batches[step - 1], learning_rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP)))
            run.diverged = not math.isfinite(loss)
            if not run.diverged:
                run.train_loss.append(loss)
                run.tokens += sum(len(example.ids) for example in batches[step - 1])
                run.seconds += time.monotonic() - started
            if run.diverged or step % interval == 0 or step == len(batches):
                self._check(run)
        self._set(self._best or self._parameters)
        return run

    def _step(self, batch: Batch, learning_rate: float) -> float:
        """Return the batch's mean loss. If that or its gradient is not finite, return NaN and take no step."""
        parts = micro_batches(self._share(batch))
        total = torch.zeros((), device=self._parameters[0].device)
        weight = bool(parts) / sum(example.terms for example in batch)
        parts = parts or [list(batch[:1])]  # a rank with no share still joins in the sum of the gradients
        for part in parts:
            with self._parallel.no_sync() if self._parallel and part is not parts[-1] else nullcontext():
                loss = weight * (self._parallel or self._objective)(part)
                (loss * ranks.count() if self._parallel else loss).backward()  # which takes the mean over ranks
            total += loss.detach()
        loss = self._sum(total)
        norm = nn.utils.clip_grad_norm_(self._parameters, 1)
        is_finite = math.isfinite(loss + norm)
        if is_finite:
            self._optimizer.param_groups[0]["lr"] = learning_rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return loss if is_finite else math.nan

    @torch.no_grad()
    def _check(self, run: Training) -> Training:
        """Measure the validation loss, remember the parameters if it is the lowest yet, and save the run."""
        step = run.kept_step = len(run.train_loss)
        if self._validation:
            losses = map(self._objective, micro_batches(self._share(self._validation)))
            loss = self._sum(sum(losses, self._parameters[0].new_zeros(())))
            if math.isfinite(loss) or not step:
                run.validation_loss[step] = loss / sum(example.terms for example in self._validation)
                note(f"Validation loss after {step:,} steps: {run.validation_loss[step]:.4g}")
            run.diverged |= not math.isfinite(loss)
            run.kept_step = min(run.validation_loss, key=run.validation_loss.__getitem__)
            if run.kept_step == step:
                self._best = [parameter.to("cpu", copy=True) for parameter in self._parameters]
        if self._journal and (ranks.is_main() or not self._is_shared):
            parameters = [parameter.data for parameter in self._parameters]
            self._journal.save(STATE, (run.model_dump(), parameters, self._best, self._optimizer.state_dict()))
        return run

    def _resume(self) -> Training | None:
        saved = self._journal.load(STATE) if self._journal else None
        saved = ranks.broadcast(saved) if self._is_shared else saved
        if not saved:
            return None
        record, parameters, self._best, optimizer = saved
        self._set(parameters)
        self._optimizer.load_state_dict(optimizer)
        run = Training(**record)
        note(f"Resuming after {len(run.train_loss):,} of {run.planned_steps:,} steps")
        return run

    @torch.no_grad()
    def _set(self, values: Sequence[torch.Tensor]) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.copy_(value)

    def _share(self, batch: Batch) -> Batch:
        return batch[ranks.rank() :: ranks.count()] if self._is_shared else batch

    def _sum(self, loss: torch.Tensor) -> float:
        return float(ranks.all_reduce(loss) if self._is_shared else loss)


def suit_attention(model: Any, device: torch.device, length: int = 0) -> None:
    """On a CPU, the fused kernel's backward pass is slow, so it is kept for rows whose scores would be too large."""
    wanted = "sdpa" if length > LONGEST_EAGER and model._supports_sdpa else "eager"
    if device.type == "cpu" and model.config._attn_implementation != wanted:
        model.set_attn_implementation(wanted)


def _has_stalled(run: Training) -> bool:
    """The loss often rises while the learning rate is high. So the start does not count, and a falling loss goes on."""
    losses = list(run.validation_loss.values())[1:]
    return len(losses) > PATIENCE and min(losses[-PATIENCE:]) >= min(losses[:-PATIENCE]) and losses[-1] >= losses[-2]
