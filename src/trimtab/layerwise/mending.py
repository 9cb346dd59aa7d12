"""Aims a layer of the compressed model at the original's, so that it mends the error of the layers before it.

Two residual streams go down the layers: the original's, and that of the model as cut or rounded so far. A matrix that
reads the second is corrected for its drift from the first, as in QEP (Arai and Ichikawa, 2025). A matrix that writes to
it is refitted to close the gap between the two. Repair and rounding both work so.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.devices import linear
from trimtab.layerwise.hessian import Hessian
from trimtab.layerwise.model import AttentionOutput, Pass, mix


class TeacherStates(NamedTuple):
    """Holds what the original read and gave where a kept layer stands, each [tokens, hidden]."""

    before: ChunkedTensor
    rest: ChunkedTensor  # the states after attention
    mlp_inputs: ChunkedTensor
    mlp_outputs: ChunkedTensor
    after: ChunkedTensor  # and after the removed layers that follow


def advance(forward: Pass, states: ChunkedTensor, index: int, stands_for: range) -> TeacherStates:
    """Take the original's stream past the layers that the kept layer `index` stands for."""
    for number in stands_for:
        layer = forward.layerwise.load(number)
        halfway = forward.attend(layer, states)
        outputs = mix(layer, halfway)
        if number == index:
            own = states, halfway.rest, halfway.inputs, outputs
        states = forward.join(layer, states, halfway.rest, outputs)
        del layer, halfway, outputs
    return TeacherStates(*own, states)


@dataclass
class LayerCorrector:
    """Changes one layer's matrices, in the order in which they run. Token weights that end early leave out the rest."""

    forward: Pass
    index: int
    layer: Layer
    skeleton: nn.Module
    changes_mlps: bool = True  # not where the file is to keep their codes, and only a cut's repair may touch them

    def __post_init__(self) -> None:
        self.use(self.layer)

    def use(self, layer: Layer) -> None:
        self.running = self.forward.layerwise.load(self.index, layer, self.skeleton)
        self.layer = layer

    def undo_attention_drift(self, true: ChunkedTensor, drifted: ChunkedTensor, weights: ChunkedTensor) -> Hessian:
        """Correct what reads the `drifted` states that enter the layer, and return the moments of its inputs."""
        layer = self.layer
        norm = self.running.module.get_submodule(self.layer.family.attention_norm)
        hidden = self.forward.layerwise.checkpoint.config.hidden_size  # shared keys and values follow the stream
        moments = self._moments((norm(x[:, :hidden]) for x in true), (norm(z[:, :hidden]) for z in drifted), weights)
        drift = moments.regression()
        self.use(layer.with_weights(*(_corrected(layer.weights[f"{path}.weight"], drift) for path in layer.readers)))
        return moments

    def undo_mlp_drift(
        self, true: ChunkedTensor, halfway: AttentionOutput, weights: ChunkedTensor
    ) -> tuple[AttentionOutput, Hessian]:
        """Correct gate, up and the router. Return the tokens as they are then routed, and the moments of the inputs."""
        layer = self.layer
        moments = self._moments(true, halfway.inputs, weights)
        drift = moments.regression()
        if self.changes_mlps:
            mlps = [replace(mlp, ups=tuple(_corrected(up, drift) for up in mlp.ups)) for mlp in layer.mlps]
            layer = layer.with_mlps(mlps)
        if not layer.experts or layer.family.router_reads_apart:
            self.use(layer)
            return halfway, moments
        self.use(layer.with_weights(_corrected(layer.router, drift)))
        return halfway._replace(routing=self.running.route(halfway.inputs)), moments

    def gap(self, goal: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Return what attention or the MLP would have to add to its outputs for `states` to become `goal`."""
        return (goal.float() - states).div_(self.forward.layerwise.residual_scale)

    def mlp_target(self, goal: TeacherStates, halfway: AttentionOutput) -> ChunkedTensor:
        """Return what the MLP is to give. Behind a norm of its own it cannot close the gap, and copies the original."""
        if self.layer.family.adds_mlp:
            return goal.after.map(self.gap, halfway.rest)
        return goal.mlp_outputs.map(lambda outputs: outputs.to(torch.float32, copy=True))

    def _moments(
        self, true: Iterable[torch.Tensor], drifted: Iterable[torch.Tensor], weights: ChunkedTensor
    ) -> Hessian:
        """Return the moments of drifted inputs, whose regression gives their distance to the true ones."""
        hidden = self.forward.layerwise.checkpoint.config.hidden_size
        moments = Hessian(hidden, self.running.device, hidden)
        for weight, x, z in zip(weights, true, drifted, strict=False):
            moments.add(z, weight, x.float() - z)
        return moments.all_reduce()


def _corrected(weight: Weight, drift: torch.Tensor) -> Weight:
    """Return W (I + C), which gives from drifted inputs about what W gave from the true ones."""
    matrix = weight.decode(torch.float32, drift.device)
    return weight.with_values(matrix + linear(matrix, drift.T.contiguous()))
