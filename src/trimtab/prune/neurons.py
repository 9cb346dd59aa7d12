"""Repair inside an MLP or an expert: which neurons stay, and what they read and write afterwards."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from trimtab.checkpoint.mlp import Mlp
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.layer import Decoded, Routing, Running, Visit
from trimtab.prune.objective import Objective
from trimtab.prune.solvers import Block, Linearised, fit_mean, gauss_newton

DAMPING = 0.01
ROUND_SHARE = 1 / 6  # of the neurons still to go, how many go before the costs are worked out again
NEWTON_STEPS = 3


def activations(
    mlp: Decoded, inputs: ChunkedTensor, visits: Sequence[Visit], objective: Objective, known: Block | None = None
) -> Block:
    """One MLP's neuron values on its own tokens, times its gate and the token's scale.

    After a change of router most tokens keep most of their experts, so what is `known` is only rescaled.
    """
    weights = inputs.like(visit.gates * objective.scale.rows(visit.chunk, visit.tokens) for visit in visits)

    def values(visit: Visit) -> torch.Tensor:
        if known is None or not known.tokens.chunks[visit.chunk].shape[0]:
            return mlp.values(inputs.rows(visit.chunk, visit.tokens))
        old_tokens = known.tokens.chunks[visit.chunk].get()
        places = torch.searchsorted(old_tokens, visit.tokens).clamp_(max=len(old_tokens) - 1)
        old_weights = known.weights.rows(visit.chunk, places)
        fresh = (old_tokens[places] != visit.tokens) | (old_weights[:, 0] < 1e-20)
        result = known.features.rows(visit.chunk, places).div_(old_weights)
        result[fresh] = mlp.values(inputs.rows(visit.chunk, visit.tokens[fresh]))
        return result

    features = weights.map(lambda factors, visit: values(visit).mul_(factors), visits)
    return Block(inputs.like(visit.tokens for visit in visits), weights, features)


def all_activations(
    layer: Running, mlps: Sequence[Mlp], inputs: ChunkedTensor, routing: Routing, objective: Objective
) -> list[Block]:
    return [
        activations(layer.decoded(mlp, torch.float32), inputs, list(routing.visits(number)), objective)
        for number, mlp in enumerate(mlps)
    ]


def hardest_to_replace(gram: torch.Tensor, down: torch.Tensor, count: int) -> torch.Tensor:
    """The `count` neurons that leave the least error once the others' outputs are refitted, in ascending order.

    Backward elimination as in Optimal Brain Surgeon: with H the Gram matrix of the activations, removing neuron
    j and refitting the rest costs |down[:, j]|^2 / inverse(H)[j, j].
    """
    kept = torch.arange(len(gram), device=gram.device)
    energy = gram.diagonal().double()
    damping = DAMPING * energy.median() + 1e-4 * energy + 1e-8 * energy.mean() + 1e-30
    inverse, down = (
        torch.cholesky_inverse(torch.linalg.cholesky(gram.double() + damping.diag())).contiguous(),
        down.double(),
    )
    while (excess := len(kept) - count) > 0:
        order = (down.square().sum(0) / inverse.diagonal()).argsort(stable=True)
        going = min(excess, max(int(excess * ROUND_SHARE), len(gram) // 64, 1))
        gone, rest = order[:going], order[going:].sort().values
        shared = inverse[gone].index_select(1, rest)
        transfer = torch.linalg.solve(inverse[gone[:, None], gone], shared)
        down = down.index_select(1, rest).addmm_(down[:, gone], transfer, alpha=-1)
        inverse = inverse.index_select(0, rest).index_select(1, rest).addmm_(shared.T, transfer, alpha=-1)
        kept = kept[rest]
    return kept


def with_features(block: Block, kept: list[int]) -> Block:
    return replace(block, features=block.features.map(lambda features: features[:, kept]))


def refit_up(
    mlp: Decoded, down: torch.Tensor, inputs: ChunkedTensor, residual: ChunkedTensor, objective: Objective
) -> Mlp:
    """A dense MLP whose gate and up projections took one Gauss-Newton step against the scaled residual."""

    def slopes_of(chunk: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """[tokens, gate and up, width]."""
        projected = mlp.project(chunk).requires_grad_()
        with torch.enable_grad():
            return (
                torch.autograd.grad(mlp.activate(projected).sum(), projected)[0]
                .mul_(scale)
                .unflatten(1, (-1, down.shape[1]))
            )

    slopes, weighed = inputs.map(slopes_of, objective.scale), objective.metric.T @ down
    path = Linearised(
        push=lambda units, slopes: units.view_as(slopes).mul_(slopes).sum(1) @ weighed.T,
        pull=lambda errors, slopes: (slopes * (errors @ weighed)[:, None]).flatten(1),
        context=[slopes],
        curvature=(fit_mean(slopes, torch.square) * weighed.square().sum(0)).flatten(),
    )
    change = gauss_newton(inputs, residual.map(lambda chunk: chunk @ objective.metric), path, NEWTON_STEPS)
    return mlp.mlp.with_up(mlp.up + change)
