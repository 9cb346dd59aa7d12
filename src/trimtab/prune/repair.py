"""Refits each kept layer in turn, so that the shrunk model's residual stream tracks the original's.

A layer's target is the original's state after it, or after the removed layers that follow it. So each layer
also mends what it can of the drift from those before.
"""

from dataclasses import dataclass, replace

import torch
from torch import nn

from trimtab.checkpoint.layer import Layer
from trimtab.checkpoint.weight import Weight
from trimtab.data.splits import Calibration
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import LayerLoop
from trimtab.layerwise.layer import Running
from trimtab.layerwise.model import Halfway, LayerwiseModel, mix
from trimtab.layerwise.token_weights import calibration_pass, relative_weights
from trimtab.models.families import ATTENTION_IN
from trimtab.prune.cut import CutLayer
from trimtab.prune.fisher import FisherMetrics
from trimtab.prune.objective import Objective
from trimtab.prune.refit import Refit
from trimtab.prune.solvers import Block, ridge


@dataclass
class _Targets:
    """These are what the original's layer read and gave, [tokens, hidden]. Each is freed once it is used."""

    attention_inputs: ChunkedTensor | None = None
    mlp_inputs: ChunkedTensor | None = None
    mlp_outputs: ChunkedTensor | None = None  # the target, where the MLP cannot mend the stream


class Repairer:
    """Without `fisher` the repair is light: all directions count alike, and inputs' drift is not undone."""

    def __init__(
        self,
        layerwise: LayerwiseModel,
        calibration: Calibration,
        fisher: FisherMetrics | None,
        picks_neurons: bool,
        loop: LayerLoop,
    ) -> None:
        self.layerwise, self.fisher, self.picks_neurons = layerwise, fisher, picks_neurons
        self.family, self.quantized = layerwise.checkpoint.family, bool(layerwise.checkpoint.quantization.method)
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

        try:
            best, predicted = self._refit(plain, skeleton, *self._advance_original(plain.kept.layer, stands_for))
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            best, predicted = plain, None
        # The verdict is on the layer holding its weights as they will be stored.
        states = predicted.with_validation(run(best, validation=True)) if predicted else run(best)
        before, after = self._error(run(plain, validation=True)), self._error(states.validation)
        if not (after < before and states.total(lambda chunk: chunk.float().sum()).isfinite()):
            best, states, after = plain, run(plain), before
        self.shrunk = states
        return replace(best, kept=best.kept.model_copy(update={"error_before": before, "error_after": after}))

    def _advance_original(self, index: int, stands_for: range) -> tuple[Objective, _Targets]:
        entering, targets = self.original, _Targets()
        for number in stands_for:
            layer = self.layerwise.load(number)
            halfway = self.forward.attend(layer, self.original)
            outputs = mix(layer, halfway)
            if number == index and self.undoes_drift:
                norm = layer.module.get_submodule(self.family.attention_norm)
                targets = _Targets(self.original.map(norm), halfway.inputs)
            elif number == index and not self.family.adds_mlp:
                targets.mlp_outputs = _with_shared(outputs, layer, halfway.inputs, 1)
            self.original = self.forward.join(layer, self.original, halfway.rest, outputs)
            del layer, halfway, outputs
        scale = relative_weights(self.weights, entering, self.original).map(torch.sqrt)
        return Objective(scale, self.fisher.metric(stands_for[-1]) if self.fisher else self.identity), targets

    def _refit(
        self, plain: CutLayer, skeleton: nn.Module, objective: Objective, targets: _Targets
    ) -> tuple[CutLayer, ChunkedTensor | None]:
        """Return the refitted layer, and the states that it gives where those follow from the fit."""
        kept, layer, scale = plain.kept, plain.layer, self.layerwise.residual_scale
        count = len(kept.neurons[0]) if kept.neurons and self.picks_neurons else None
        if count:
            wide = self.layerwise.checkpoint.layer(kept.layer).mlps
            layer = layer.with_mlps([wide[number] for number in kept.experts or range(len(wide))])
        running, (rest, inputs, routing) = self._attend(kept.layer, layer, skeleton, targets)
        if targets.mlp_outputs:
            target = _with_shared(targets.mlp_outputs, running, inputs, -1).map(torch.mul, objective.scale)
        else:
            target = rest.map(
                lambda rest, goal, factor: (goal.float() - rest).mul_(factor / scale), self.original, objective.scale
            )
        refit = Refit(self.layerwise, skeleton, running, inputs.map(torch.Tensor.float), routing, target, objective)
        del rest, inputs, running, target

        if layer.experts:
            refit.refit_routing()
        if count:
            kept = kept.model_copy(update={"neurons": refit.narrow(count)})
        if not layer.experts:
            refit.refit_up()
        layer, residual = refit.finish()
        if self.quantized or not self.family.adds_mlp:
            return CutLayer(kept, layer), None
        states = self.original.map(
            lambda goal, left, factor: (goal - left * (scale / factor)).to(goal.dtype), residual, objective.scale
        )
        return CutLayer(kept, layer), states

    def _attend(self, index: int, layer: Layer, skeleton: nn.Module, targets: _Targets) -> tuple[Running, Halfway]:
        """Run the layer's first half on the shrunk stream, undoing the drift in what its matrices read."""
        running = self.layerwise.load(index, layer, skeleton)
        if targets.attention_inputs:
            drifted = self.shrunk.map(running.module.get_submodule(self.family.attention_norm))
            correction, targets.attention_inputs = self._drift_correction(drifted, targets.attention_inputs), None
            readers = [layer.weights[name] for path in ATTENTION_IN if (name := f"{path}.weight") in layer.weights]
            layer = layer.with_weights(*(_times(weight, correction) for weight in readers))
            del running, drifted
            running = self.layerwise.load(index, layer, skeleton)
        halfway = self.forward.attend(running, self.shrunk)
        if targets.mlp_inputs:
            correction, targets.mlp_inputs = self._drift_correction(halfway.inputs, targets.mlp_inputs), None
            mlps = [replace(mlp, ups=tuple(_times(up, correction) for up in mlp.ups)) for mlp in layer.mlps]
            running = running.with_mlps(mlps)
            if layer.experts:
                layer = running.layer.with_weights(_times(layer.router, correction))
                running = self.layerwise.load(index, layer, skeleton)
                halfway = halfway._replace(routing=running.route(halfway.inputs))
        return running, halfway

    def _drift_correction(self, drifted: ChunkedTensor, true: ChunkedTensor) -> torch.Tensor:
        """Return M, [hidden, hidden], with `drifted @ M.T` nearest `true`. A matrix W that reads them becomes W M."""
        objective = Objective(self.weights.map(torch.sqrt), self.identity)
        residual = true.map(lambda true, drifted, scale: (true.float() - drifted).mul_(scale), drifted, objective.scale)
        return self.identity + ridge([Block.whole(drifted, objective.scale)], residual, objective, start=0.03)[0].get()

    def _error(self, states: ChunkedTensor) -> float:
        """Return the relative distance of the validation rows' states from the original's."""

        def squares(actual: torch.Tensor, true: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            true = true.float()
            return (actual - true).square().sum(-1) / true.square().sum(-1).clamp(min=1e-20) @ weights[:, 0]

        weights = self.weights.validation
        return float((states.total(squares, self.original.validation, weights) / weights.total(torch.sum)).sqrt())


def _times(weight: Weight, matrix: torch.Tensor) -> Weight:
    return weight.with_values(weight.decode(torch.float32, matrix.device) @ matrix)


def _with_shared(outputs: ChunkedTensor, layer: Running, inputs: ChunkedTensor, sign: int) -> ChunkedTensor:
    """Return the outputs plus or minus the shared expert's."""
    if not layer.layer.shared:
        return outputs
    shared = layer.decoded(layer.layer.shared[0])
    return outputs.map(lambda given, read: given + sign * shared(read), inputs)
