"""Regularised least squares, fitted on the train rows. The validation rows choose how far a solver goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from trimtab.formats.safetensors.spill import Spillable
from trimtab.layerwise.cholesky import cholesky, plus_diagonal
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.products import gram, matmul
from trimtab.prune.objective import Objective

STRENGTHS = (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
MOST_SWEEPS = 8
LEAST_GAIN = 0.01  # of the validation rows' loss, for another sweep to be worth its time
SEARCH_DIRECTIONS = 32
NEWTON_RIDGE = 0.3
OBS_DAMPING = 0.01
OBS_ROUND_SHARE = 1 / 6  # of the neurons still to go, how many go before the costs are worked out again


@dataclass(frozen=True)
class FeatureBlock:
    """A block's features exist for some tokens only, such as one expert's activations."""

    tokens: ChunkedTensor  # [n], each one's place in its chunk, ascending
    weights: ChunkedTensor  # [n, 1], what its features were multiplied by
    features: ChunkedTensor  # [n, width]

    @classmethod
    def whole(cls, features: ChunkedTensor, weights: ChunkedTensor) -> "FeatureBlock":
        tokens = weights.map(lambda chunk: torch.arange(len(chunk), device=chunk.device))
        return cls(tokens, weights, features.map(torch.mul, weights))

    def hessian(self) -> torch.Tensor:
        """Return X^T X, [width, width], for the train rows' features X."""
        return self.features.train.total(gram)

    def subtract_from(self, residual: ChunkedTensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        """Subtract the weighted `features @ matrix.T + bias` from the residual, in place."""
        for chunk, (tokens, weights, features) in enumerate(zip(self.tokens, self.weights, self.features, strict=True)):
            given = matmul(features, matrix.T)
            residual.add_rows(chunk, tokens, given if bias is None else given.addcmul_(weights, bias), alpha=-1)


def ridge(
    blocks: Sequence[FeatureBlock], residual: ChunkedTensor, objective: Objective, start: float
) -> list[Spillable]:
    """Return a matrix C, [outputs, width], for each block, so that the sum of `features @ C.T` explains the residual.

    What is explained is taken off `residual` in place. Each feature's penalty is its energy, plus a floor, times
    one strength, which is found by stepping along `STRENGTHS` from `start` while the validation rows' loss falls.
    """
    hessians = [Spillable(block.hessian()) for block in blocks]
    energies = [hessian.get().diagonal().clone() for hessian in hessians]
    # An expert's quiet neurons may be loud on other text, so they get no cheaper penalty than the typical one.
    floor = (1 if len(blocks) > 1 else 0.01) * torch.cat(energies).median() + 1e-6 * torch.cat(energies).mean() + 1e-30

    def solve(remaining: ChunkedTensor, strength: float) -> list[Spillable]:
        """Fit the blocks in turn against what the others leave (Gauss-Seidel). One block is solved exactly."""
        penalties = [strength * (energy + floor) for energy in energies]
        factors = [
            Spillable(cholesky(plus_diagonal(hessian.get(), row)))
            for hessian, row in zip(hessians, penalties, strict=True)
        ]
        changes: dict[int, Spillable] = {}
        loss = float(remaining.validation.total(_energy))
        for sweep in range(MOST_SWEEPS if len(blocks) > 1 else 1):
            for n, block in enumerate(blocks):
                at_tokens = (remaining.rows(chunk, tokens) for chunk, tokens in enumerate(block.tokens))
                target = block.features.train.total(lambda features, rows: matmul(rows.T, features), at_tokens)
                so_far = changes.pop(n).get() if n in changes else torch.zeros_like(penalties[n])
                step = torch.cholesky_solve(target.addcmul_(so_far, penalties[n], value=-1).T, factors[n].get()).T
                block.subtract_from(remaining, step)
                changes[n] = Spillable(step.add_(so_far))
            before = loss
            loss = float(remaining.validation.total(_energy))
            if sweep and not loss < (1 - LEAST_GAIN) * before:
                break
        return list(changes.values())

    sketched = residual.map(lambda chunk: chunk @ objective.sketch[:, :SEARCH_DIRECTIONS])

    @cache
    def loss(place: int) -> float:
        remaining = sketched.map(torch.clone)
        solve(remaining, STRENGTHS[place])
        return float(remaining.validation.total(_energy).nan_to_num(torch.inf))

    place = STRENGTHS.index(start)
    while True:
        neighbours = [near for near in (place, place + 1, place - 1) if 0 <= near < len(STRENGTHS)]
        best = min(neighbours, key=loss)
        if best == place:
            return solve(residual, STRENGTHS[place])
        place = best


@dataclass(frozen=True)
class Jacobian:
    """The residual's Jacobian with respect to some units, by token. Both products also take `context`'s chunks."""

    jvp: Callable[..., torch.Tensor]  # [n, units] to [n, outputs]
    vjp: Callable[..., torch.Tensor]  # its transpose
    context: Sequence[ChunkedTensor]
    curvature: torch.Tensor  # [units], the mean diagonal of vjp(jvp(.)) over the train rows


def gauss_newton(inputs: ChunkedTensor, residual: ChunkedTensor, jacobian: Jacobian, steps: int) -> torch.Tensor:
    """Return V, [units, hidden], the change to a projection for which `jvp(inputs @ V.T)` best fits the residual.

    Preconditioned conjugate gradients solve the ridge system, and stop when the validation loss no longer falls.
    """
    hessian = inputs.train.total(gram)
    damping = NEWTON_RIDGE * hessian.diagonal().mean() + 1e-30
    whiten = torch.linalg.inv(hessian + damping * torch.eye(len(hessian), device=hessian.device))
    penalty = damping * jacobian.curvature.mean()
    curvature = (jacobian.curvature + 1e-3 * jacobian.curvature.mean() + 1e-30)[:, None]

    def jvp(direction: torch.Tensor, x: torch.Tensor, *context: torch.Tensor) -> torch.Tensor:
        return jacobian.jvp(matmul(x, direction.T), *context)

    change = hessian.new_zeros(len(curvature), len(hessian))
    direction = torch.zeros_like(change)
    last_size = 1.0
    for _ in range(steps):
        gradient = inputs.train.total(lambda x, *rest: matmul(jacobian.vjp(*rest).T, x), residual, *jacobian.context)
        gradient -= penalty * change
        preconditioned = matmul(gradient, whiten) / curvature
        size = float((gradient * preconditioned).sum())
        direction = preconditioned + size / last_size * direction
        last_size = size
        effect = inputs.map(partial(jvp, direction), *jacobian.context)
        length = float(size / (effect.train.total(_energy) + penalty * _energy(direction)))
        remaining = residual.map(partial(torch.sub, alpha=length), effect)
        if not remaining.validation.total(_energy) < residual.validation.total(_energy):
            break
        change = change + length * direction
        residual = remaining
    return change


def obs_select(hessian: torch.Tensor, down: torch.Tensor, count: int) -> torch.Tensor:
    """Return the `count` neurons that leave the least error once `down`, [hidden, width], is refitted, ascending.

    This is backward elimination as in Optimal Brain Surgeon (Hassibi and Stork, 1992): with H, [width, width], the
    Hessian of the activations, removing neuron j and refitting the rest costs |down[:, j]|^2 / inverse(H)[j, j].
    """
    kept = torch.arange(len(hessian), device=hessian.device)
    energy = hessian.diagonal().double()
    damping = OBS_DAMPING * energy.median() + 1e-4 * energy + 1e-8 * energy.mean() + 1e-30
    inverse = torch.cholesky_inverse(cholesky(plus_diagonal(hessian, damping))).mT  # symmetric, and now by rows
    down = down.double()
    while len(kept) > count:
        excess = len(kept) - count
        order = (down.square().sum(0) / inverse.diagonal()).argsort(stable=True)
        going = min(excess, max(int(excess * OBS_ROUND_SHARE), len(hessian) // 64, 1))
        gone = order[:going]
        rest = order[going:].sort().values
        shared = inverse[gone].index_select(1, rest)
        transfer = torch.linalg.solve(inverse[gone[:, None], gone], shared)
        down = down.index_select(1, rest).addmm_(down[:, gone], transfer, alpha=-1)
        inverse = inverse.index_select(0, rest)
        inverse = inverse.index_select(1, rest).addmm_(shared.T, transfer, alpha=-1)
        kept = kept[rest]
    return kept


def train_mean(values: ChunkedTensor, function: Callable[..., torch.Tensor], *others: ChunkedTensor) -> torch.Tensor:
    """Return the mean over the train rows' tokens of a function that gives a row for each token."""
    count = values.train.total(lambda chunk: torch.tensor(len(chunk), device=chunk.device))
    return values.train.total(lambda *chunks: function(*chunks).sum(0), *others) / count


def _energy(values: torch.Tensor) -> torch.Tensor:
    return values.square().sum()
