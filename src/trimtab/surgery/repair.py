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
    """What the original did at one layer, for every token."""

    attention_inputs: torch.Tensor
    mlp_inputs: torch.Tensor
    outputs: torch.Tensor
    objective: Objective


class Repairer:
    def __init__(self, stream: Stream, calibration: Calibration, sensitivity: Sensitivity, picks_neurons: bool) -> None:
        self.stream, self.sensitivity, self.picks_neurons = stream, sensitivity, picks_neurons
        self.family = stream.checkpoint.family
        self.original, self.forward = stream.embed(calibration.rows)
        self.shrunk = self.original
        self.choosing = stream.embed(calibration.choose)[1]
        self.fitted = count_tokens(calibration.fit)
        self.weights = token_weights(calibration.rows, stream.device)

    def mend(self, plain: CutLayer, skeleton: nn.Module, stands_for: range) -> CutLayer:
        """Move both streams past the original's layers `stands_for`, and return the better of `plain` and its refit."""
        index, kept = plain.kept.layer, plain.kept
        layer = self.stream.fill(skeleton, plain.tensors)
        if self.shrunk is self.original and len(stands_for) == 1 and not (kept.experts or kept.neurons):
            self.shrunk = self.original = self.forward.run(layer, index, self.original)
            return plain

        lesson = self._watch_original(index, stands_for)
        before = self._error(self.choosing.run(layer, index, self.shrunk[self.fitted :]), lesson)
        try:
            refitted, states = self._refit(plain, layer, lesson)
        except torch.linalg.LinAlgError:
            refitted, states = plain, self.forward.run(layer, index, self.shrunk)
        # The verdict is on the stock layer, holding the weights as they will be stored.
        stored = self.stream.fill(skeleton, refitted.tensors)
        states[self.fitted :] = self.choosing.run(stored, index, self.shrunk[self.fitted :])
        after = self._error(states[self.fitted :], lesson)
        if not (after < before and states.isfinite().all()):
            refitted, after = plain, before
            states = self.forward.run(self.stream.fill(skeleton, plain.tensors), index, self.shrunk)
        self.original, self.shrunk = lesson.outputs, states
        return replace(refitted, kept=refitted.kept.model_copy(update={"error_before": before, "error_after": after}))

    def _watch_original(self, index: int, stands_for: range) -> _Lesson:
        states = self.original
        mlp_inputs = torch.empty_like(states)
        for number in stands_for:
            layer = self.stream.load_layer(number)
            if number == index:
                attention_inputs = layer.get_submodule(self.family.attention_norm)(states)
            states = self.forward.run(layer, number, states, mlp_inputs if number == index else None)
        scale = relative_weights(self.weights, self.original, states).sqrt()[:, None]
        objective = Objective(scale, self.fitted, self.sensitivity.metric(stands_for[-1]))
        return _Lesson(attention_inputs, mlp_inputs, states, objective)

    def _refit(self, plain: CutLayer, layer: nn.Module, lesson: _Lesson) -> tuple[CutLayer, torch.Tensor]:
        """The refitted layer, and the states that it gives."""
        checkpoint, kept, objective = self.stream.checkpoint, plain.kept, lesson.objective
        changed = self._refit_attention(layer, lesson)
        inputs = torch.empty_like(self.shrunk)
        attended = self.forward.run(layer, kept.layer, self.shrunk, inputs, without_mlp=True)
        inputs = inputs.float()
        scale_key = self.family.residual_scale_key
        residual_scale = getattr(checkpoint.config, scale_key) if scale_key else 1.0
        wanted = (lesson.outputs.float() - attended.float()) / residual_scale
        del attended
        if (bias := plain.tensors.get(f"{self.family.mlp_out}.bias")) is not None:
            wanted -= bias.to(wanted)

        count = len(kept.neurons[0]) if kept.neurons and self.picks_neurons else None
        wide = (
            cut(checkpoint, checkpoint.read_layer(kept.layer), kept.model_copy(update={"neurons": None}))
            if count
            else plain
        )
        mlp = Mlp.of(layer, wide.tensors, self.family).float_on(self.stream.device)
        undrift = self._undrift(inputs, lesson.mlp_inputs)
        mlp = replace(mlp, up=mlp.up @ undrift, router=None if mlp.router is None else mlp.router @ undrift)
        mlp, neurons, residual = _refit_mlp(mlp, inputs, wanted, count, objective)

        changed |= mlp.tensors(self.family)
        tensors = plain.tensors | {name: value.to(plain.tensors[name]) for name, value in changed.items()}
        states = lesson.outputs - residual.mul_(residual_scale / objective.scale).to(lesson.outputs.dtype)
        return CutLayer(kept.model_copy(update={"neurons": neurons or kept.neurons}), tensors), states

    def _refit_attention(self, layer: nn.Module, lesson: _Lesson) -> Tensors:
        """Change the layer's query, key and value matrices in place, and return them."""
        inputs = layer.get_submodule(self.family.attention_norm)(self.shrunk)
        undrift = self._undrift(inputs.float(), lesson.attention_inputs)
        weights = {f"{path}.weight": layer.get_parameter(f"{path}.weight") for path in self.family.attention_in}
        for weight in weights.values():
            matrix = upright(weight, self.family)
            matrix.copy_(matrix.float() @ undrift)
        return {name: weight.data for name, weight in weights.items()}

    def _undrift(self, drifted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
        """The map M for which `drifted @ M.T` is nearest `true`. A matrix W that reads them becomes `W @ M`."""
        identity = torch.eye(drifted.shape[1], device=drifted.device)
        objective = Objective(self.weights.sqrt()[:, None], self.fitted, identity)
        block = Block.whole(drifted * objective.scale)
        return identity + ridge([block], (true - drifted).mul_(objective.scale), objective, start=0.03)[0]

    def _error(self, states: torch.Tensor, lesson: _Lesson) -> float:
        """The relative distance of the choosing rows' states from the original's."""
        true, weights = lesson.outputs[self.fitted :].float(), self.weights[self.fitted :]
        squares = (states.float() - true).square().sum(-1) / true.square().sum(-1).clamp(min=1e-20)
        return float((squares @ weights / weights.sum()).sqrt())


def _refit_mlp(
    mlp: Mlp, inputs: torch.Tensor, wanted: torch.Tensor, count: int | None, objective: Objective
) -> tuple[Mlp, list[list[int]] | None, torch.Tensor]:
    """The refitted MLP, the `count` neurons that it kept if it was to choose, and the scaled error that remains."""
    neurons = None
    if mlp.router is not None:
        mlp = refit_mixture(mlp, inputs, wanted, objective)
    blocks = activations(mlp, inputs, objective)
    if count is not None:
        chosen = choose_neurons(mlp, blocks, count, objective)
        blocks = [replace(block, features=block.features[:, row]) for block, row in zip(blocks, chosen, strict=True)]
        mlp, neurons = mlp.with_neurons(chosen), chosen.tolist()
    refitted, residual = refit_down(mlp, blocks, wanted, objective)
    if mlp.router is None:
        del blocks
        mlp = replace(mlp, up=refit_up(refitted, inputs, residual, objective).up)
        refitted, residual = refit_down(mlp, activations(mlp, inputs, objective), wanted, objective)
    return refitted, neurons, residual
