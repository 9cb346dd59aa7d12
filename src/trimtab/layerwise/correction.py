"""Corrects a layer of the compressed model for the error of the layers before it.

Two residual streams go down the layers: the original's, and that of the model as pruned or quantized so far. A matrix
that reads the second is corrected for its drift from the first, as in QEP (Arai and Ichikawa, 2025). A matrix that
writes to it is refitted to close the gap between the two. Repair and quantization both work so.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.experts import AttentionOutput, run_mlps
from trimtab.layerwise.hessian import Hessian
from trimtab.layerwise.model import Pass
from trimtab.layerwise.products import matmul


class TeacherStates(NamedTuple):
    """What the original read and gave where a kept layer stands, each [tokens, hidden]."""

    before: ChunkedTensor
    rest: ChunkedTensor  # the states after attention
    mlp_inputs: ChunkedTensor
    mlp_outputs: ChunkedTensor
    after: ChunkedTensor  # and after the removed layers that follow


def run_teacher(forward: Pass, states: ChunkedTensor, index: int, stands_for: range) -> TeacherStates:
    """Take the original's stream past the layers that the kept layer `index` stands for."""
    for removed in range(stands_for.start, index):
        states = forward.run(forward.layerwise.load(removed), states)

    layer = forward.layerwise.load(index)
    attention = forward.attend(layer, states)
    outputs = run_mlps(layer, attention)
    after = forward.join(layer, states, attention.rest, outputs)
    del layer

    for removed in range(index + 1, stands_for.stop):
        after = forward.run(forward.layerwise.load(removed), after)
    return TeacherStates(states, attention.rest, attention.inputs, outputs, after)


class LayerCorrector:
    """Holds a layer while its matrices change, in the order in which they run."""

    def __init__(self, forward: Pass, index: int, layer: Layer, skeleton: nn.Module, changes_mlps: bool) -> None:
        """Without `changes_mlps`, the experts keep their stored codes, unless a repair has to refit them."""
        self.forward = forward
        self.index = index
        self.skeleton = skeleton
        self.changes_mlps = changes_mlps
        self._hidden = forward.layerwise.checkpoint.config.hidden_size
        self.use(layer)

    def use(self, layer: Layer) -> None:
        self.layer = layer
        self.loaded = self.forward.layerwise.load(self.index, layer, self.skeleton)

    def undo_attention_drift(self, true: ChunkedTensor, drifted: ChunkedTensor, weights: ChunkedTensor) -> Hessian:
        """Correct what reads the `drifted` states that enter the layer, and return the Hessian of its inputs."""
        path = self.layer.family.attention_norm
        norm = self.loaded.module.get_submodule(path) if path else nn.Identity()

        def normed(states: torch.Tensor) -> torch.Tensor:
            return norm(states[:, : self._hidden])  # shared keys and values follow the residual stream

        hessian = self._drift_hessian(map(normed, true), map(normed, drifted), weights)
        drift = hessian.regression()
        readers = [self.layer.weights[f"{path}.weight"] for path in self.layer.readers]
        self.use(self.layer.with_weights(*(_corrected(reader, drift) for reader in readers)))
        return hessian

    def undo_mlp_drift(
        self, true: ChunkedTensor, attention: AttentionOutput, weights: ChunkedTensor
    ) -> tuple[AttentionOutput, Hessian]:
        """Correct gate, up and the router. Return the tokens as they are then routed, and the inputs' Hessian."""
        layer = self.layer
        hessian = self._drift_hessian(true, attention.inputs, weights)
        drift = hessian.regression()
        if self.changes_mlps:
            mlps = [replace(mlp, ups=tuple(_corrected(up, drift) for up in mlp.ups)) for mlp in layer.mlps]
            layer = layer.with_mlps(mlps)
        if not layer.experts or layer.family.router_reads_apart or layer.hash_table:
            self.use(layer)
            return attention, hessian
        self.use(layer.with_weights(_corrected(layer.router, drift)))
        return attention._replace(routing=self.loaded.route(attention.inputs)), hessian

    def gap(self, wanted: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Return what attention or the MLP would have to add to its outputs for `states` to become `wanted`."""
        return (wanted.float() - states).div_(self.forward.layerwise.residual_scale)

    def mlp_target(self, teacher: TeacherStates, attention: AttentionOutput) -> ChunkedTensor:
        """Return what the MLP is to give. Behind a norm of its own it cannot close the gap, and copies the original."""
        if self.layer.family.adds_mlp:
            return teacher.after.map(self.gap, attention.rest)
        return teacher.mlp_outputs.map(lambda outputs: outputs.to(torch.float32, copy=True))

    def _drift_hessian(
        self, true: Iterable[torch.Tensor], drifted: Iterable[torch.Tensor], weights: ChunkedTensor
    ) -> Hessian:
        """Return the Hessian of drifted inputs, whose regression gives their distance to the true ones.

        If `weights` covers only the train chunks, so does the Hessian.
        """
        hessian = Hessian(self._hidden, self.loaded.device, self._hidden)
        for weight, true_inputs, inputs in zip(weights, true, drifted, strict=False):
            hessian.add(inputs, weight, true_inputs.float() - inputs)
        return hessian.all_reduce()


def _corrected(weight: Weight, drift: torch.Tensor) -> Weight:
    """Return W (I + C), which gives from drifted inputs about what W gave from the true ones."""
    matrix = weight.decode(torch.float32, drift.device)
    return weight.with_values(matrix + matmul(matrix, drift))
