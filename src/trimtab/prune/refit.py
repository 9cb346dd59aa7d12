"""Refits one layer's MLP, or its experts and their router, to give the outputs that are wanted of it."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from trimtab.checkpoint.layer import Layer
from trimtab.checkpoint.mlp import Mlp
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.layer import Decoded, Routing, Running
from trimtab.layerwise.model import LayerwiseModel
from trimtab.prune.experts import refit_gains, router_change, sketch_parts
from trimtab.prune.neurons import activations, all_activations, hardest_to_replace, refit_up, with_features
from trimtab.prune.objective import Objective
from trimtab.prune.solvers import ridge


@dataclass
class Refit:
    """Each step changes the layer, and keeps its activations true to it. Only `finish` writes down projections."""

    layerwise: LayerwiseModel
    skeleton: nn.Module
    running: Running
    inputs: ChunkedTensor
    routing: Routing
    wanted: ChunkedTensor  # times the objective's scale
    objective: Objective

    def __post_init__(self) -> None:
        self.mlps = list(self.running.layer.mlps)
        self.gains = torch.ones(len(self.mlps), device=self.running.device)
        self.blocks = all_activations(self.running, self.mlps, self.inputs, self.routing, self.objective)

    def rebalance(self) -> None:
        """Fit a gain for each expert, and then the router."""
        layer, objective = self.running.layer, self.objective
        parts = sketch_parts(self.running, self.blocks, self.routing, objective)
        wanted = self.wanted.map(lambda chunk: chunk @ objective.sketch)
        self.gains = refit_gains(parts, self.routing, wanted, len(self.mlps))
        if not layer.family.softmax_gates:
            return
        change = router_change(parts, self.gains, self.routing, self.inputs, wanted)
        router = layer.router.with_values(layer.router.decode(torch.float32, change.device) + change)
        self.running = self.layerwise.load(self.running.index, layer.with_weights(router), self.skeleton)
        self.routing = self.running.route(self.inputs)
        for number, mlp in enumerate(self.mlps):
            visits = list(self.routing.visits(number))
            self.blocks[number] = activations(self._decoded(mlp), self.inputs, visits, objective, self.blocks[number])

    def narrow(self, count: int) -> list[list[int]]:
        """Keep the `count` neurons of each MLP that are hardest to replace, and return them."""
        kept = []
        for number, mlp in enumerate(self.mlps):
            down = self.objective.metric.T @ self._decoded(mlp).down
            kept.append(ranks.agreed(hardest_to_replace(self.blocks[number].gram(), down, count).tolist()))
            self.mlps[number], self.blocks[number] = (
                mlp.with_neurons(kept[-1]),
                with_features(self.blocks[number], kept[-1]),
            )
        return kept

    def refit_reading(self) -> None:
        """Fit a dense MLP's gate and up projections against what a refit of its down projection would leave."""
        mlp, residual = self._decoded(self.mlps[0]), self._residual()
        [change] = ridge(self.blocks, residual, self.objective, start=0.1)
        self.blocks = []
        self.mlps = [refit_up(mlp, mlp.down + change.get(), self.inputs, residual, self.objective)]
        self.blocks = all_activations(self.running, self.mlps, self.inputs, self.routing, self.objective)

    def finish(self) -> tuple[Layer, ChunkedTensor]:
        """The layer with its down projections refitted, and the scaled error that remains before they are rounded."""
        layer, residual, count = self.running.layer, self._residual(), len(self.mlps)
        # A shared expert's present output is not among what is wanted, but a change to it can give some of that.
        shared = all_activations(self.running, layer.shared, self.inputs, Routing.dense(self.inputs), self.objective)
        changes = ridge(self.blocks + shared, residual, self.objective, start=0.1 if count == 1 else 1.0)
        self.blocks, gains = [], [*self.gains.tolist(), 1.0]
        mlps = [
            _with_down(self._decoded(mlp), gains[number], changes.pop(0).get())
            for number, mlp in enumerate([*self.mlps, *layer.shared])
        ]
        return layer.with_mlps(mlps[:count]).with_weights(*(mlp.down for mlp in mlps[count:])), residual

    def _residual(self) -> ChunkedTensor:
        residual = self.wanted.map(torch.clone)
        for mlp, block, gain in zip(map(self._decoded, self.mlps), self.blocks, self.gains, strict=True):
            block.take_off(residual, gain * mlp.down, None if mlp.down_bias is None else gain * mlp.down_bias)
        return residual

    def _decoded(self, mlp: Mlp) -> Decoded:
        return self.running.decoded(mlp, torch.float32)


def _with_down(decoded: Decoded, gain: float, change: torch.Tensor) -> Mlp:
    mlp = replace(decoded.mlp, down=decoded.mlp.down.with_values(change.add(decoded.down, alpha=gain), alone=True))
    if mlp.down_bias is None or decoded.down_bias is None:
        return mlp
    return replace(mlp, down_bias=mlp.down_bias.with_values(gain * decoded.down_bias))
