"""Repair among experts.

A token that lost an expert hands its gate weight to the others, which then speak too loudly. One gain for each
expert, and a change to the router, mend much of that with few enough parameters to generalise.
"""

from collections.abc import Sequence

import torch

from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.layer import Routing, Running
from trimtab.prune.objective import Objective
from trimtab.prune.solvers import Block, Linearised, fit_mean, gauss_newton

GAIN_RIDGE = 1e-3
NEWTON_STEPS = 10


def sketch_parts(layer: Running, blocks: Sequence[Block], routing: Routing, objective: Objective) -> ChunkedTensor:
    """What each of a token's k experts adds, in the sketch's directions: [tokens, k, sketch]."""
    sketch, k = objective.sketch, routing.gates.width
    flat = routing.gates.map(lambda gates: gates.new_zeros(gates.numel(), sketch.shape[1]))
    for number, (mlp, block) in enumerate(zip(layer.layer.mlps, blocks, strict=True)):
        expert, places = (
            layer.decoded(mlp, torch.float32),
            flat.like(v.tokens * k + v.slots for v in routing.visits(number)),
        )
        bias = None if expert.down_bias is None else -expert.down_bias @ sketch
        Block(places, block.weights, block.features).take_off(flat, -sketch.T @ expert.down, bias)
    return flat.map(lambda parts: parts.unflatten(0, (-1, k)))


def refit_gains(parts: ChunkedTensor, routing: Routing, wanted: ChunkedTensor, count: int) -> torch.Tensor:
    """The factor on each expert's output that best gives `wanted`, which is in the sketch's directions."""

    def products(parts: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        pairs = (experts[:, :, None] * count + experts[:, None]).flatten()
        return parts.new_zeros(count * count).index_add_(0, pairs, (parts @ parts.mT).flatten()).view(count, count)

    def pulls(parts: torch.Tensor, experts: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return parts.new_zeros(count).index_add_(
            0, experts.flatten(), (parts @ (wanted - parts.sum(1))[..., None]).flatten()
        )

    gram, pull = parts.train.total(products, routing.experts), parts.train.total(pulls, routing.experts, wanted)
    penalty = GAIN_RIDGE * (gram.diagonal() + gram.diagonal().median()) + 1e-30
    return 1 + torch.linalg.solve(gram + penalty.diag(), pull)


def router_change(
    parts: ChunkedTensor, gains: torch.Tensor, routing: Routing, inputs: ChunkedTensor, wanted: ChunkedTensor
) -> torch.Tensor:
    """One Gauss-Newton step for a router whose gates are a softmax."""
    parts = parts.map(lambda parts, experts: parts * gains[experts, None], routing.experts)
    residual = wanted.map(lambda wanted, parts: wanted - parts.sum(1), parts)
    # Raising an expert's logit adds its part, and takes its gate's share of the total.
    slopes = parts.map(lambda parts, gates: parts - gates[..., None] * parts.sum(1, keepdim=True), routing.gates)
    del parts

    def by_expert(values: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(values), len(gains)).scatter_(1, experts, values)

    path = Linearised(
        push=lambda logits, slopes, experts: (logits.gather(1, experts)[:, None] @ slopes)[:, 0],
        pull=lambda errors, slopes, experts: by_expert((slopes @ errors[..., None])[..., 0], experts),
        context=[slopes, routing.experts],
        curvature=fit_mean(
            slopes, lambda slopes, experts: by_expert(slopes.norm(dim=-1).square(), experts), routing.experts
        ),
    )
    return gauss_newton(inputs, residual, path, NEWTON_STEPS)
