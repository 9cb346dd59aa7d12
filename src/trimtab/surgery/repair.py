"""Walks down the layers with two residual streams, and refits each kept layer so that the shrunk one tracks the other.

A layer's target is the original's state after it, or after the removed layers that follow it. So each layer
also mends what it can of the drift from those before.
"""

from dataclasses import dataclass, replace

import torch
from torch import nn

from trimtab.checkpoint.layout import Tensors
from trimtab.corpus.rows import count_tokens
from trimtab.corpus.splits import Calibration
from trimtab.stream.model import Stream
from trimtab.surgery.cut import CutLayer, cut
from trimtab.surgery.experts import refit_mixture
from trimtab.surgery.mlp import Mlp, upright
from trimtab.surgery.neurons import activations, choose_neurons, refit_down, refit_up
from trimtab.surgery.objective import Objective, relative_weights, token_weights
from trimtab.surgery.sensitivity import Sensitivity
from trimtab.surgery.solvers import Block, ridge


@dataclass(frozen=True)
class _Lesson:
    """What a layer is fitted by, besides the original's states after it."""

    objective: Objective
    attention_inputs: torch.Tensor | None
    mlp_inputs: torch.Tensor | None


class Repairer:
    """Without a `sensitivity` the repair is light: all directions count alike, and inputs' drift is not undone."""

    def __init__(
        self, stream: Stream, calibration: Calibration, sensitivity: Sensitivity | None, picks_neurons: bool
    ) -> None:
        self.stream, self.sensitivity, self.picks_neurons = stream, sensitivity, picks_neurons
        self.family = stream.checkpoint.family
        key = self.family.residual_scale_key
        self.residual_scale: float = getattr(stream.checkpoint.config, key) if key else 1.0
        self.original, self.forward = stream.embed(calibration.rows)
        self.shrunk = self.original
        self.choosing = stream.embed(calibration.choose)[1]
        self.fitted = count_tokens(calibration.fit)
        self.weights = token_weights(calibration.rows, stream.device)

    def mend(self, plain: CutLayer, skeleton: nn.Module, stands_for: range) -> CutLayer:
        """Move both streams past the original's layers `stands_for`. Returns the better of `plain` and its refit."""
        index = plain.kept.layer

        def run(layer: CutLayer) -> torch.Tensor:
            return self.forward.run(self.stream.fill(skeleton, layer.tensors), index, self.shrunk)

        def run_choosing(layer: CutLayer) -> torch.Tensor:
            return self.choosing.run(self.stream.fill(skeleton, layer.tensors), index, self.shrunk[self.fitted :])

        if self.shrunk is self.original and len(stands_for) == 1 and not (plain.kept.experts or plain.kept.neurons):
            self.shrunk = self.original = run(plain)
            return plain

        lesson = self._advance_original(index, stands_for)
        try:
            best, states = self._refit(plain, skeleton, lesson)
        except torch.linalg.LinAlgError:
            best, states = plain, run(plain)
        # The verdict is on the stock layer, holding the weights as they will be stored.
        states[self.fitted :] = run_choosing(best)
        before, after = self._error(run_choosing(plain)), self._error(states[self.fitted :])
        if not (after < before and states.isfinite().all()):
            best, states, after = plain, run(plain), before
        self.shrunk = states
        return replace(best, kept=best.kept.model_copy(update={"error_before": before, "error_after": after}))

    def _advance_original(self, index: int, stands_for: range) -> _Lesson:
        entering = self.original
        attention_inputs = mlp_inputs = None
        for number in stands_for:
            layer = self.stream.load_layer(number)
            if number == index and self.sensitivity:
                attention_inputs = layer.get_submodule(self.family.attention_norm)(self.original)
                mlp_inputs = torch.empty_like(self.original)
            self.original = self.forward.run(layer, number, self.original, mlp_inputs if number == index else None)
            del layer
        scale = relative_weights(self.weights, entering, self.original).sqrt()[:, None]
        metric = self.sensitivity.metric(stands_for[-1]) if self.sensitivity else self._identity()
        return _Lesson(Objective(scale, self.fitted, metric), attention_inputs, mlp_inputs)

    def _refit(self, plain: CutLayer, skeleton: nn.Module, lesson: _Lesson) -> tuple[CutLayer, torch.Tensor]:
        """The refitted layer, and the states that it gives."""
        checkpoint, kept, objective = self.stream.checkpoint, plain.kept, lesson.objective
        changed, inputs, wanted = self._attend(plain, skeleton, lesson)

        count, tensors = None, plain.tensors
        if kept.neurons and self.picks_neurons:
            count, all_neurons = len(kept.neurons[0]), kept.model_copy(update={"neurons": None})
            tensors = cut(checkpoint, checkpoint.read_layer(kept.layer), all_neurons).tensors
        mlp = Mlp.of(skeleton, tensors, self.family).float_on(self.stream.device)
        if lesson.mlp_inputs is not None:
            undrift = self._undrift(inputs, lesson.mlp_inputs)
            mlp = replace(mlp, up=mlp.up @ undrift, router=None if mlp.router is None else mlp.router @ undrift)
        mlp, neurons, residual = _refit_mlp(mlp, inputs, wanted, count, objective)

        changed |= mlp.tensors(self.family)
        tensors = plain.tensors | {name: value.to(plain.tensors[name]) for name, value in changed.items()}
        states = residual.mul_(-self.residual_scale / objective.scale).add_(self.original).to(self.stream.dtype)
        return CutLayer(kept.model_copy(update={"neurons": neurons or kept.neurons}), tensors), states

    def _attend(
        self, plain: CutLayer, skeleton: nn.Module, lesson: _Lesson
    ) -> tuple[Tensors, torch.Tensor, torch.Tensor]:
        """Refit and run the attention. Returns its changed weights, the MLP's inputs, and what the MLP should give."""
        layer, changed = self.stream.fill(skeleton, plain.tensors), {}
        if lesson.attention_inputs is not None:
            drifted = layer.get_submodule(self.family.attention_norm)(self.shrunk)
            undrift = self._undrift(drifted.float(), lesson.attention_inputs)
            changed = {
                f"{path}.weight": layer.get_parameter(f"{path}.weight").data for path in self.family.attention_in
            }
            for matrix in (upright(weight, self.family) for weight in changed.values()):
                matrix.copy_(matrix.float() @ undrift)
        inputs = torch.empty_like(self.shrunk)
        attended = self.forward.run(layer, plain.kept.layer, self.shrunk, inputs, without_mlp=True)
        wanted = attended.float().sub_(self.original).div_(-self.residual_scale)
        if (bias := plain.tensors.get(f"{self.family.mlp_out}.bias")) is not None:
            wanted -= bias.to(wanted)
        return changed, inputs.float(), wanted

    def _undrift(self, drifted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
        """The map M for which `drifted @ M.T` is nearest `true`. A matrix W that reads them becomes `W @ M`."""
        objective = Objective(self.weights.sqrt()[:, None], self.fitted, self._identity())
        residual = (true - drifted).mul_(objective.scale)
        return self._identity() + ridge([Block.whole(drifted * objective.scale)], residual, objective, start=0.03)[0]

    def _error(self, states: torch.Tensor) -> float:
        """The relative distance of the choosing rows' states from the original's."""
        true, weights = self.original[self.fitted :].float(), self.weights[self.fitted :]
        squares = (states.float() - true).square().sum(-1) / true.square().sum(-1).clamp(min=1e-20)
        return float((squares @ weights / weights.sum()).sqrt())

    def _identity(self) -> torch.Tensor:
        return torch.eye(self.original.shape[1], device=self.stream.device)


def _refit_mlp(
    mlp: Mlp, inputs: torch.Tensor, wanted: torch.Tensor, count: int | None, objective: Objective
) -> tuple[Mlp, list[list[int]] | None, torch.Tensor]:
    """The refitted MLP, the `count` neurons that it kept if it was to choose, and the scaled error that remains."""
    wanted, neurons = wanted.mul_(objective.scale), None
    blocks = activations(mlp, inputs, objective)
    if mlp.router is not None:
        mlp = refit_mixture(mlp, blocks, inputs, wanted, objective)
    if count is not None:
        chosen = choose_neurons(mlp, blocks, count, objective)
        blocks = [replace(block, features=block.features[:, row]) for block, row in zip(blocks, chosen, strict=True)]
        mlp, neurons = mlp.with_neurons(chosen), chosen.tolist()
    if mlp.router is None:
        residual = wanted.clone()
        mlp = replace(mlp, up=refit_up(refit_down(mlp, blocks, residual, objective), inputs, residual, objective))
        blocks = activations(mlp, inputs, objective)
    return refit_down(mlp, blocks, wanted, objective), neurons, wanted
