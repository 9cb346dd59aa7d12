"""Refits one layer's MLP, or its experts and their router, to give target outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.mlp import Mlp
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.layer import DecodedMlp, LoadedLayer
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.products import matmul
from trimtab.layerwise.routing import ExpertTokens, Routing
from trimtab.prune.objective import Objective
from trimtab.prune.solvers import FeatureBlock, Jacobian, gauss_newton, obs_select, ridge, train_mean

GAIN_RIDGE = 1e-3
ROUTER_STEPS = 10
UP_STEPS = 3  # of conjugate gradients, at most


@dataclass
class Refit:
    """Each step changes the layer, and keeps its activations true to it. `refit_down` comes last."""

    layerwise: LayerwiseModel
    skeleton: nn.Module
    loaded: LoadedLayer
    inputs: ChunkedTensor
    routing: Routing
    target: ChunkedTensor  # times the objective's scale
    objective: Objective

    def __post_init__(self) -> None:
        self.mlps = list(self.loaded.layer.mlps)
        self.gains = torch.ones(len(self.mlps), device=self.loaded.device)
        self.blocks = self._activations(self.mlps, self.routing)

    def refit_routing(self) -> None:
        """Fit a gain for each expert, and then the router.

        A token that lost an expert hands its gate weight to the others, which then contribute too much. These few
        parameters recover much of that, and generalise.
        """
        layer = self.loaded.layer
        objective = self.objective
        parts = _sketch_parts(self.loaded, self.blocks, self.routing, objective)
        target = self.target.map(lambda chunk: chunk @ objective.sketch)
        self.gains = _fit_gains(parts, self.routing, target, len(self.mlps))
        if not layer.family.softmax_gates:
            return
        change = _router_step(parts, self.gains, self.routing, self.inputs, target)
        router = layer.router.with_values(layer.router.decode(torch.float32, change.device) + change)
        self.loaded = self.layerwise.load(self.loaded.index, layer.with_weights(router), self.skeleton)
        self.routing = self.loaded.route(self.inputs)
        for number, mlp in enumerate(self.mlps):
            by_chunk = list(self.routing.tokens_of(number))
            self.blocks[number] = _activations_of(
                self.loaded.decoded(mlp), self.inputs, by_chunk, objective, self.blocks[number]
            )

    def narrow(self, count: int) -> list[list[int]]:
        """Keep the `count` neurons of each MLP that are hardest to replace, and return them."""
        kept = []
        for number, mlp in enumerate(self.mlps):
            down = matmul(self.objective.metric.T, self._decoded(mlp).down)
            kept.append(ranks.broadcast(obs_select(self.blocks[number].hessian(), down, count).tolist()))
            block = self.blocks[number]
            self.mlps[number] = mlp.with_neurons(kept[-1])
            self.blocks[number] = replace(block, features=block.features.map(lambda features: features[:, kept[-1]]))
        return kept

    def refit_up(self) -> None:
        """Fit a dense MLP's gate and up projections against what a refit of its down projection would leave."""
        [mlp] = self.mlps
        residual = self._residual()
        [change] = ridge(self.blocks, residual, self.objective, start=0.1)
        self.blocks = []
        down = self._decoded(mlp).down + change.get()
        self.mlps = [_step_up(self.loaded.decoded(mlp), down, self.inputs, residual, self.objective)]
        self.blocks = self._activations(self.mlps, self.routing)

    def refit_down(self) -> Layer:
        """Return the layer with its down projections refitted."""
        layer = self.loaded.layer
        residual = self._residual()
        count = len(self.mlps)
        # A shared expert's present output is not in the target, but a change to it can give some of that.
        refitted = () if layer.family.router_reads_apart else layer.shared
        shared = self._activations(refitted, Routing.dense(self.inputs))
        changes = ridge(self.blocks + shared, residual, self.objective, start=0.1 if count == 1 else 1.0)
        gains = [*self.gains.tolist(), 1.0]
        self.blocks = []
        mlps = [
            _with_down(self._decoded(mlp), gains[number], changes.pop(0).get())
            for number, mlp in enumerate([*self.mlps, *refitted])
        ]
        return layer.with_mlps(mlps[:count]).with_weights(*(mlp.down for mlp in mlps[count:]))

    def _activations(self, mlps: Sequence[Mlp], routing: Routing) -> list[FeatureBlock]:
        return [
            _activations_of(self.loaded.decoded(mlp), self.inputs, list(routing.tokens_of(number)), self.objective)
            for number, mlp in enumerate(mlps)
        ]

    def _residual(self) -> ChunkedTensor:
        residual = self.target.map(torch.clone)
        for mlp, block, gain in zip(map(self._decoded, self.mlps), self.blocks, self.gains, strict=True):
            block.subtract_from(residual, gain * mlp.down, None if mlp.down_bias is None else gain * mlp.down_bias)
        return residual

    def _decoded(self, mlp: Mlp) -> DecodedMlp:
        return self.loaded.decoded(mlp, torch.float32)


def _with_down(decoded: DecodedMlp, gain: float, change: torch.Tensor) -> Mlp:
    mlp = replace(decoded.mlp, down=decoded.mlp.down.with_values(change.add(decoded.down, alpha=gain), alone=True))
    if mlp.down_bias is None or decoded.down_bias is None:
        return mlp
    return replace(mlp, down_bias=mlp.down_bias.with_values(gain * decoded.down_bias))


def _activations_of(
    mlp: DecodedMlp,
    inputs: ChunkedTensor,
    by_chunk: Sequence[ExpertTokens],
    objective: Objective,
    known: FeatureBlock | None = None,
) -> FeatureBlock:
    """Return one MLP's activations on its own tokens, [tokens, width], times its gate and the token's scale.

    After a change of router most tokens keep most of their experts, so what is `known` is only rescaled.
    """
    weights = inputs.like(routed.gates * objective.scale.rows(routed.chunk, routed.tokens) for routed in by_chunk)

    def values(routed: ExpertTokens) -> torch.Tensor:
        if known is None or not known.tokens.chunks[routed.chunk].shape[0]:
            return mlp.values(inputs.rows(routed.chunk, routed.tokens)).float()
        old_tokens = known.tokens.chunks[routed.chunk].get()
        places = torch.searchsorted(old_tokens, routed.tokens).clamp_(max=len(old_tokens) - 1)
        old_weights = known.weights.rows(routed.chunk, places)
        fresh = (old_tokens[places] != routed.tokens) | (old_weights[:, 0] < 1e-20)
        result = known.features.rows(routed.chunk, places).div_(old_weights)
        result[fresh] = mlp.values(inputs.rows(routed.chunk, routed.tokens[fresh])).float()
        return result

    features = weights.map(lambda factors, routed: values(routed).mul_(factors), by_chunk)
    return FeatureBlock(inputs.like(routed.tokens for routed in by_chunk), weights, features)


def _step_up(
    running: DecodedMlp, down: torch.Tensor, inputs: ChunkedTensor, residual: ChunkedTensor, objective: Objective
) -> Mlp:
    """Return the dense MLP after one Gauss-Newton step of its gate and up projections against the scaled residual."""

    def slopes_of(chunk: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """Return the activations' derivatives, [tokens, gate and up, width]."""
        projected = running.project(chunk).float().requires_grad_()
        with torch.enable_grad():
            [slopes] = torch.autograd.grad(running.activate(projected).sum(), projected)
        return slopes.mul_(scale).unflatten(1, (-1, down.shape[1]))

    slopes = inputs.map(slopes_of, objective.scale)
    weighted = matmul(objective.metric.T, down)
    jacobian = Jacobian(
        jvp=lambda units, slopes: matmul(units.view_as(slopes).mul_(slopes).sum(1), weighted.T),
        vjp=lambda errors, slopes: (slopes * matmul(errors, weighted)[:, None]).flatten(1),
        context=[slopes],
        curvature=(train_mean(slopes, torch.square) * weighted.square().sum(0)).flatten(),
    )
    change = gauss_newton(inputs, residual.map(lambda chunk: matmul(chunk, objective.metric)), jacobian, UP_STEPS)
    return running.mlp.with_up(replace(running, dtype=torch.float32).up + change)


def _sketch_parts(
    layer: LoadedLayer, blocks: Sequence[FeatureBlock], routing: Routing, objective: Objective
) -> ChunkedTensor:
    """Return what each of a token's k experts adds, in the sketch's directions: [tokens, k, sketch]."""
    sketch = objective.sketch
    k = routing.gates.width
    flat = routing.gates.map(lambda gates: gates.new_zeros(gates.numel(), sketch.shape[1]))
    for number, (mlp, block) in enumerate(zip(layer.layer.mlps, blocks, strict=True)):
        expert = layer.decoded(mlp, torch.float32)
        places = flat.like(routed.tokens * k + routed.slots for routed in routing.tokens_of(number))
        bias = None if expert.down_bias is None else -expert.down_bias @ sketch
        FeatureBlock(places, block.weights, block.features).subtract_from(flat, -sketch.T @ expert.down, bias)
    return flat.map(lambda parts: parts.unflatten(0, (-1, k)))


def _fit_gains(parts: ChunkedTensor, routing: Routing, target: ChunkedTensor, count: int) -> torch.Tensor:
    """Return the factor on each expert's output, [experts], that best gives `target`, [tokens, sketch]."""

    def products(parts: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        pairs = (experts[:, :, None] * count + experts[:, None]).flatten()
        return parts.new_zeros(count * count).index_add_(0, pairs, (parts @ parts.mT).flatten()).view(count, count)

    def correlations(parts: torch.Tensor, experts: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        values = parts @ (target - parts.sum(1))[..., None]
        return parts.new_zeros(count).index_add_(0, experts.flatten(), values.flatten())

    gram = parts.train.total(products, routing.experts)
    penalty = GAIN_RIDGE * (gram.diagonal() + gram.diagonal().median()) + 1e-30
    return 1 + torch.linalg.solve(gram + penalty.diag(), parts.train.total(correlations, routing.experts, target))


def _router_step(
    parts: ChunkedTensor, gains: torch.Tensor, routing: Routing, inputs: ChunkedTensor, target: ChunkedTensor
) -> torch.Tensor:
    """Return one Gauss-Newton step, [experts, hidden], for a router whose gates are a softmax."""
    parts = parts.map(lambda parts, experts: parts * gains[experts, None], routing.experts)
    residual = target.map(lambda target, parts: target - parts.sum(1), parts)
    # Raising an expert's logit adds its part, and takes its gate's share of the total.
    slopes = parts.map(lambda parts, gates: parts - gates[..., None] * parts.sum(1, keepdim=True), routing.gates)
    del parts

    def by_expert(values: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(values), len(gains)).scatter_(1, experts, values)

    jacobian = Jacobian(
        jvp=lambda logits, slopes, experts: (logits.gather(1, experts)[:, None] @ slopes)[:, 0],
        vjp=lambda errors, slopes, experts: by_expert((slopes @ errors[..., None])[..., 0], experts),
        context=[slopes, routing.experts],
        curvature=train_mean(slopes, lambda s, experts: by_expert(s.norm(dim=-1).square(), experts), routing.experts),
    )
    return gauss_newton(inputs, residual, jacobian, ROUTER_STEPS)
