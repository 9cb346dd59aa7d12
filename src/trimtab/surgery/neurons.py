"""Repair inside an MLP or an expert: which neurons stay, and what they read and write afterwards."""

from dataclasses import replace

import torch

from trimtab.surgery.mlp import Mlp
from trimtab.surgery.objective import Objective
from trimtab.surgery.solvers import Block, gauss_newton, ridge

DAMPING = 0.01
ROUND_SHARE = 1 / 6  # of the neurons still to go, how many go before the costs are worked out again
NEWTON_STEPS = 3


def activations(mlp: Mlp, inputs: torch.Tensor, objective: Objective) -> list[Block]:
    """Each expert's neuron values on its own tokens, times its gate and the token's scale."""
    routing = mlp.route(inputs)
    gates = routing.gates * objective.scale
    return [
        Block(tokens, mlp.activate(mlp.project(expert, inputs[tokens])).mul_(gates[tokens, slots, None]))
        for expert, (tokens, slots) in enumerate(routing.by_expert(len(mlp.down)))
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


def choose_neurons(mlp: Mlp, blocks: list[Block], count: int, objective: Objective) -> torch.Tensor:
    """[experts, count]."""
    grams = (block.fitted_part(objective.fitted).gram() for block in blocks)
    return torch.stack(
        [hardest_to_replace(gram, objective.metric.T @ down, count) for gram, down in zip(grams, mlp.down, strict=True)]
    )


def refit_down(mlp: Mlp, blocks: list[Block], residual: torch.Tensor, objective: Objective) -> Mlp:
    """The MLP with its down projections refitted to give `residual`, which is left holding what they could not."""
    for block, down in zip(blocks, mlp.down, strict=True):
        residual.index_add_(0, block.tokens, block.features @ down.T, alpha=-1)
    changes = ridge(blocks, residual, objective, start=0.1 if len(blocks) == 1 else 1.0)
    return replace(mlp, down=mlp.down + torch.stack(changes))


def refit_up(mlp: Mlp, inputs: torch.Tensor, residual: torch.Tensor, objective: Objective) -> torch.Tensor:
    """A dense MLP's gate and up projections after one Gauss-Newton step against the scaled residual."""
    projected = mlp.project(0, inputs).requires_grad_()
    with torch.enable_grad():
        slopes = torch.autograd.grad(mlp.activate(projected).sum(), projected)[0].mul_(objective.scale[:, None])
    del projected
    down = objective.metric.T @ mlp.down[0]
    change = gauss_newton(
        inputs,
        residual @ objective.metric,
        push=lambda units: units.view_as(slopes).mul_(slopes).sum(1) @ down.T,
        pull=lambda errors: (slopes * (errors @ down)[:, None]).flatten(1),
        curvature=(slopes[: objective.fitted].square().mean(0) * down.square().sum(0)).flatten(),
        fitted=objective.fitted,
        steps=NEWTON_STEPS,
    )
    return mlp.up + change.view_as(mlp.up)
