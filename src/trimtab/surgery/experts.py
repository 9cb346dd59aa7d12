"""Repair among experts.

A token that lost an expert hands its gate weight to the others, which then speak too loudly. One gain for each
expert, and a change to the router, mend much of that with few enough parameters to generalise.
"""

from dataclasses import replace

import torch

from trimtab.surgery.mlp import Mlp
from trimtab.surgery.objective import Objective
from trimtab.surgery.solvers import Block, gauss_newton

GAIN_RIDGE = 1e-3
NEWTON_STEPS = 10


def refit_mixture(
    mlp: Mlp, blocks: list[Block], inputs: torch.Tensor, wanted: torch.Tensor, objective: Objective
) -> Mlp:
    """The MLP with gains and router refitted to give `wanted`. `blocks` is brought up to date with the new router."""
    assert mlp.router is not None
    routing, count, fitted = mlp.route(inputs), len(mlp.down), objective.fitted
    # What each of a token's k experts adds, in the sketch's directions: [tokens, k, sketch].
    parts = inputs.new_zeros(*routing.gates.shape, objective.sketch.shape[1])
    for expert, (tokens, slots) in enumerate(routing.by_expert(count)):
        parts[tokens, slots] = blocks[expert].features @ (mlp.down[expert].T @ objective.sketch)
    wanted = wanted @ objective.sketch

    gains = _gains(parts[:fitted], routing.experts[:fitted], (wanted - parts.sum(1))[:fitted], count)
    parts *= gains[routing.experts, None]
    total = parts.sum(1)
    # Through a softmax, raising an expert's logit adds its part and takes its gate's share of the total.
    slopes = parts.sub_(routing.gates[..., None] * total[:, None])

    def by_expert(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(values), count).scatter_(1, routing.experts, values)

    change = gauss_newton(
        inputs,
        wanted - total,
        push=lambda logits: (logits.gather(1, routing.experts)[:, None] @ slopes)[:, 0],
        pull=lambda errors: by_expert((slopes @ errors[..., None])[..., 0]),
        curvature=by_expert(slopes.norm(dim=-1).square())[:fitted].mean(0),
        fitted=fitted,
        steps=NEWTON_STEPS,
    )
    mlp = replace(mlp, down=mlp.down * gains[:, None, None], router=mlp.router + change)
    _reroute(mlp, blocks, inputs, by_expert(routing.gates), objective)
    return mlp


def _reroute(
    mlp: Mlp, blocks: list[Block], inputs: torch.Tensor, old_gates: torch.Tensor, objective: Objective
) -> None:
    """Most tokens keep most of their experts, so their activations are rescaled and not computed again."""
    routing = mlp.route(inputs)
    for expert, (tokens, slots) in enumerate(routing.by_expert(len(blocks))):
        old, known = blocks[expert], old_gates[tokens, expert] > 1e-6
        stayed, came = tokens[known], tokens[~known]
        features = old.features.new_empty(len(tokens), old.features.shape[1])
        features[known] = old.features[torch.searchsorted(old.tokens, stayed)] / old_gates[stayed, expert, None]
        features[~known] = mlp.activate(mlp.project(expert, inputs[came])) * objective.scale[came]
        blocks[expert] = Block(tokens, features.mul_(routing.gates[tokens, slots, None]))


def _gains(parts: torch.Tensor, experts: torch.Tensor, residual: torch.Tensor, count: int) -> torch.Tensor:
    """The factor on each expert's output that best explains the residual."""
    pairs = (experts[:, :, None] * count + experts[:, None]).flatten()
    gram = parts.new_zeros(count * count).index_add_(0, pairs, (parts @ parts.mT).flatten()).view(count, count)
    pull = parts.new_zeros(count).index_add_(0, experts.flatten(), (parts @ residual[..., None]).flatten())
    penalty = GAIN_RIDGE * (gram.diagonal() + gram.diagonal().median()) + 1e-30
    return 1 + torch.linalg.solve(gram + penalty.diag(), pull)
