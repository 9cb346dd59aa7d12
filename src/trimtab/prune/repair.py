"""Refits a pruned layer, so that the model's residual stream tracks the original's.

A layer's target is the original's state after it, or after the removed layers that follow it. So each layer also makes
up for what it can of the drift from those before.
"""

import torch

from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.correction import LayerCorrector, TeacherStates
from trimtab.layerwise.experts import AttentionOutput
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.routing import Routing
from trimtab.prune.objective import Objective
from trimtab.prune.refit import Refit
from trimtab.prune.removal import KeptLayer


def refit_mlp(
    corrector: LayerCorrector,
    kept: KeptLayer,
    teacher: TeacherStates,
    attention: AttentionOutput,
    objective: Objective,
    picks_neurons: bool,
) -> tuple[KeptLayer, Routing]:
    """Refit the corrector's router and MLPs. Return what they keep, and where the tokens now go."""
    layerwise = corrector.forward.layerwise
    layer = corrector.layer
    target = corrector.mlp_target(teacher, attention)
    if layer.shared and not layer.family.adds_mlp:  # the routed experts make up for what the shared one lost
        target = _add_shared(target, layerwise.load(kept.layer), teacher.mlp_inputs, 1)
        target = _add_shared(target, corrector.loaded, attention.inputs, -1)
    target = target.map(torch.mul, objective.scale)
    inputs = attention.inputs.map(torch.Tensor.float)
    refit = Refit(layerwise, corrector.skeleton, corrector.loaded, inputs, attention.routing, target, objective)
    del inputs, target

    if layer.experts:
        refit.refit_routing()
    if kept.neurons and picks_neurons:
        kept = kept.model_copy(update={"neurons": refit.narrow(len(kept.neurons[0]))})
    if not layer.experts:
        refit.refit_up()
    corrector.use(refit.refit_down())
    return kept, refit.routing


def relative_error(states: ChunkedTensor, expected: ChunkedTensor, weights: ChunkedTensor) -> float:
    """Return the root of the weighted mean, over tokens, of |state - expected|^2 / |expected|^2."""

    def squares(states: torch.Tensor, expected: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        expected = expected.float()
        errors = (states - expected).square().sum(-1) / expected.square().sum(-1).clamp(min=1e-20)
        return errors @ weights[:, 0]

    return float((states.total(squares, expected, weights) / weights.total(torch.sum)).sqrt())


def _add_shared(outputs: ChunkedTensor, layer: LoadedLayer, inputs: ChunkedTensor, sign: int) -> ChunkedTensor:
    """Return the outputs plus or minus the shared expert's."""
    shared = layer.decoded(layer.layer.shared[0])
    return outputs.map(lambda given, read: given + sign * shared(read), inputs)
