"""Refits each kept layer in turn, so that the shrunk model's residual stream tracks the original's.

A layer's target is the original's state after it, or after the removed layers that follow it. So each layer
also mends what it can of the drift from those before.
"""

from dataclasses import replace

import torch
from torch import nn

from trimtab.data.calibration import Calibration
from trimtab.layerwise.cholesky import repairing
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import LayerLoop
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.mending import LayerCorrector, TeacherStates, advance
from trimtab.layerwise.model import AttentionOutput, LayerwiseModel
from trimtab.layerwise.token_weights import calibration_pass, relative_weights
from trimtab.prune.cut import CutLayer, KeptLayer, cut
from trimtab.prune.fisher import Fisher
from trimtab.prune.objective import Objective
from trimtab.prune.refit import Refit


class Repairer:
    """Without `fisher` the repair is light: all directions count alike, and inputs' drift is not undone."""

    def __init__(
        self,
        layerwise: LayerwiseModel,
        calibration: Calibration,
        fisher: Fisher | None,
        picks_neurons: bool,
        loop: LayerLoop,
    ) -> None:
        self.layerwise = layerwise
        self.fisher = fisher
        self.picks_neurons = picks_neurons
        self.family = layerwise.checkpoint.family
        self.quantized = bool(layerwise.checkpoint.quantization.method)
        # Undoing drift changes every matrix a little, which is less than encoding them all again would cost.
        self.undoes_drift = bool(fisher) and not self.quantized
        self.forward, self.weights = calibration_pass(layerwise, calibration)
        self.original = loop.carried("original", self.weights) or self.forward.embed()
        self.shrunk = loop.carried("shrunk", self.weights) or self.original  # the same until the first cut
        self.identity = torch.eye(layerwise.checkpoint.config.hidden_size, device=layerwise.device)

    def carried(self) -> dict[str, ChunkedTensor]:
        """Return the states that the loop must save for a new repairer to go on from here."""
        return {"original": self.original} | ({} if self.shrunk is self.original else {"shrunk": self.shrunk})

    def repair(self, plain: CutLayer, skeleton: nn.Module, stands_for: range) -> CutLayer:
        """Move both streams past the original's layers `stands_for`. Return the better of `plain` and its refit."""

        def run(layer: CutLayer, validation: bool = False) -> ChunkedTensor:
            running = self.layerwise.load(layer.kept.layer, layer.layer, skeleton)
            if validation:
                return self.forward.validation.run(running, self.shrunk.validation)
            return self.forward.run(running, self.shrunk)

        if self.shrunk is self.original and len(stands_for) == 1 and not (plain.kept.experts or plain.kept.neurons):
            self.shrunk = self.original = run(plain)
            return plain

        goal = advance(self.forward, self.original, plain.kept.layer, stands_for)
        scale = relative_weights(self.weights, self.original, goal.after).map(torch.sqrt)
        self.original = goal.after
        with repairing(plain.kept.layer):
            objective = Objective(scale, self.fisher.metric(stands_for[-1]) if self.fisher else self.identity)
            best, predicted = self._refit(plain, skeleton, objective, goal)
        del goal
        # The verdict is on the layer holding its weights as they will be stored.
        states = predicted.with_validation(run(best, validation=True)) if predicted else run(best)
        before = self._error(run(plain, validation=True))
        after = self._error(states.validation)
        if not (after < before and states.total(lambda chunk: chunk.float().sum()).isfinite()):
            best = plain
            states = run(plain)
            after = before
        self.shrunk = states
        return replace(best, kept=best.kept.model_copy(update={"error_before": before, "error_after": after}))

    def _refit(
        self, plain: CutLayer, skeleton: nn.Module, objective: Objective, goal: TeacherStates
    ) -> tuple[CutLayer, ChunkedTensor | None]:
        """Return the refitted layer, and the states that it gives where those follow from the fit."""
        layer = plain.layer
        if self.picks_neurons:
            layer = cut(self.layerwise.checkpoint.layer(plain.kept.layer), plain.kept.with_all_neurons()).layer
        mender = LayerCorrector(self.forward, plain.kept.layer, layer, skeleton)
        if self.undoes_drift:
            mender.undo_attention_drift(goal.before, self.shrunk, self.weights.train)
        halfway = self.forward.attend(mender.running, self.shrunk)
        if not layer.mlps:
            return CutLayer(plain.kept, mender.layer), halfway.rest
        if self.undoes_drift:
            halfway, _ = mender.undo_mlp_drift(goal.mlp_inputs, halfway, self.weights.train)
        kept, residual = refit_mlp(mender, plain.kept, goal, halfway, objective, self.picks_neurons)
        if self.quantized or not self.family.adds_mlp:
            return CutLayer(kept, mender.layer), None
        scale = self.layerwise.residual_scale
        states = goal.after.map(
            lambda after, left, factor: (after - left * (scale / factor)).to(after.dtype), residual, objective.scale
        )
        return CutLayer(kept, mender.layer), states

    def _error(self, states: ChunkedTensor) -> float:
        """Return the relative distance of the validation rows' states from the original's."""

        def squares(actual: torch.Tensor, true: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            true = true.float()
            return (actual - true).square().sum(-1) / true.square().sum(-1).clamp(min=1e-20) @ weights[:, 0]

        weights = self.weights.validation
        return float((states.total(squares, self.original.validation, weights) / weights.total(torch.sum)).sqrt())


def refit_mlp(
    mender: LayerCorrector,
    kept: KeptLayer,
    goal: TeacherStates,
    halfway: AttentionOutput,
    objective: Objective,
    picks_neurons: bool,
) -> tuple[KeptLayer, ChunkedTensor]:
    """Refit the mender's router and MLPs. Return what they keep, and the scaled error that is left."""
    layerwise = mender.forward.layerwise
    running = mender.running
    target = mender.mlp_target(goal, halfway)
    if running.layer.shared and not running.layer.family.adds_mlp:  # the routed experts make up for what it lost
        target = _add_shared(target, layerwise.load(kept.layer), goal.mlp_inputs, 1)
        target = _add_shared(target, running, halfway.inputs, -1)
    inputs = halfway.inputs.map(torch.Tensor.float)
    target = target.map(torch.mul, objective.scale)
    refit = Refit(layerwise, mender.skeleton, running, inputs, halfway.routing, target, objective)
    del inputs, running, target

    if mender.layer.experts:
        refit.refit_routing()
    if kept.neurons and picks_neurons:
        kept = kept.model_copy(update={"neurons": refit.narrow(len(kept.neurons[0]))})
    if not mender.layer.experts:
        refit.refit_up()
    layer, residual = refit.finish()
    mender.use(layer)
    return kept, residual


def _add_shared(outputs: ChunkedTensor, layer: LoadedLayer, inputs: ChunkedTensor, sign: int) -> ChunkedTensor:
    """Return the outputs plus or minus the shared expert's."""
    shared = layer.decoded(layer.layer.shared[0])
    return outputs.map(lambda given, read: given + sign * shared(read), inputs)
