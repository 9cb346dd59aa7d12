"""Regularised least squares. Both solvers fit on one set of rows and choose how far to go on another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from trimtab.checkpoint.spill import Spillable
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.prune.objective import Objective

STRENGTHS = (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
MOST_SWEEPS = 8
LEAST_GAIN = 0.01  # of the choosing rows' loss, for another sweep to be worth its time
SEARCH_DIRECTIONS = 32
NEWTON_RIDGE = 0.3


@dataclass(frozen=True)
class Block:
    """Features that exist for some tokens only, such as one expert's activations."""

    tokens: ChunkedTensor  # [n], each one's place in its chunk, ascending
    weights: ChunkedTensor  # [n, 1], what its features were multiplied by
    features: ChunkedTensor  # [n, width]

    @classmethod
    def whole(cls, features: ChunkedTensor, weights: ChunkedTensor) -> "Block":
        tokens = weights.map(lambda chunk: torch.arange(len(chunk), device=chunk.device))
        return cls(tokens, weights, features.map(torch.mul, weights))

    def gram(self) -> torch.Tensor:
        return self.features.train.total(lambda features: features.T @ features)

    def rows(self, column: ChunkedTensor) -> Iterator[torch.Tensor]:
        """The column's rows at this block's tokens."""
        return (column.rows(chunk, tokens) for chunk, tokens in enumerate(self.tokens))

    def take_off(self, residual: ChunkedTensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        """Subtract the weighted `features @ matrix.T + bias` from the residual, in place."""
        for chunk, (tokens, weights, features) in enumerate(zip(self.tokens, self.weights, self.features, strict=True)):
            given = features @ matrix.T
            residual.add_rows(chunk, tokens, given if bias is None else given.addcmul_(weights, bias), alpha=-1)


def ridge(blocks: Sequence[Block], residual: ChunkedTensor, objective: Objective, start: float) -> list[Spillable]:
    """For each block a matrix C, [outputs, width], such that the sum of `features @ C.T` explains the residual.

    What is explained is taken off `residual` in place. Each feature's penalty is its energy, plus a floor, times
    one strength, which is found by walking `STRENGTHS` from `start` while the choosing rows' loss falls.
    """
    grams = [Spillable(block.gram()) for block in blocks]
    energies = [gram.get().diagonal().clone() for gram in grams]
    # An expert's quiet neurons may be loud on other text, so they get no cheaper penalty than the typical one.
    floor = (1 if len(blocks) > 1 else 0.01) * torch.cat(energies).median() + 1e-6 * torch.cat(energies).mean() + 1e-30

    def solve(remaining: ChunkedTensor, strength: float) -> list[Spillable]:
        """Blocks are fitted in turn against what the others leave (Gauss-Seidel). One block is solved exactly."""
        penalties = [strength * (energy + floor) for energy in energies]
        factors = [
            Spillable(torch.linalg.cholesky_ex(gram.get() + row.diag()).L)
            for gram, row in zip(grams, penalties, strict=True)
        ]
        changes: dict[int, Spillable] = {}
        loss = float(remaining.validation.total(_energy))
        for sweep in range(MOST_SWEEPS if len(blocks) > 1 else 1):
            for n, block in enumerate(blocks):
                pull = block.features.train.total(lambda features, rows: rows.T @ features, block.rows(remaining))
                so_far = changes.pop(n).get() if n in changes else torch.zeros_like(penalties[n])
                step = torch.cholesky_solve(pull.addcmul_(so_far, penalties[n], value=-1).T, factors[n].get()).T
                block.take_off(remaining, step)
                changes[n] = Spillable(step.add_(so_far))
            before, loss = loss, float(remaining.validation.total(_energy))
            if sweep and not loss < (1 - LEAST_GAIN) * before:
                break
        return list(changes.values())

    sketched = residual.map(lambda chunk: chunk @ objective.sketch[:, :SEARCH_DIRECTIONS])

    @cache
    def loss(place: int) -> float:
        solve(remaining := sketched.map(torch.clone), STRENGTHS[place])
        return float(remaining.validation.total(_energy).nan_to_num(torch.inf))

    place = STRENGTHS.index(start)
    while (best := min((p for p in (place, place + 1, place - 1) if 0 <= p < len(STRENGTHS)), key=loss)) != place:
        place = best
    return solve(residual, STRENGTHS[place])


@dataclass(frozen=True)
class Linearised:
    """The path from some units to the residual, token by token. Both functions also take the chunks of `context`."""

    push: Callable[..., torch.Tensor]  # [n, units] to [n, outputs]
    pull: Callable[..., torch.Tensor]  # its transpose
    context: Sequence[ChunkedTensor]
    curvature: torch.Tensor  # [units], the mean diagonal of pull(push(.)) over the fitting rows


def gauss_newton(inputs: ChunkedTensor, residual: ChunkedTensor, path: Linearised, steps: int) -> torch.Tensor:
    """A change V, [units, hidden], to a matrix that feeds a non-linearity: `push(inputs @ V.T)` explains the residual.

    The ridge system is solved by preconditioned conjugate gradients, which stop as soon as the choosing rows' loss no
    longer falls.
    """
    gram = inputs.train.total(lambda known: known.T @ known)
    damping = NEWTON_RIDGE * gram.diagonal().mean() + 1e-30
    whiten = torch.linalg.inv(gram + damping * torch.eye(len(gram), device=gram.device))
    penalty = damping * path.curvature.mean()
    curvature = (path.curvature + 1e-3 * path.curvature.mean() + 1e-30)[:, None]

    def pulled(residual: ChunkedTensor) -> torch.Tensor:
        return inputs.train.total(lambda known, *rest: path.pull(*rest).T @ known, residual, *path.context)

    def pushed(direction: torch.Tensor) -> ChunkedTensor:
        return inputs.map(lambda known, *context: path.push(known @ direction.T, *context), *path.context)

    change = gram.new_zeros(len(curvature), len(gram))
    direction, last_size = torch.zeros_like(change), 1.0
    for _ in range(steps):
        gradient = pulled(residual) - penalty * change
        preconditioned = gradient @ whiten / curvature
        size = float((gradient * preconditioned).sum())
        direction, last_size = preconditioned + size / last_size * direction, size
        effect = pushed(direction)
        length = float(size / (effect.train.total(_energy) + penalty * _energy(direction)))
        remaining = residual.map(partial(torch.sub, alpha=length), effect)
        if not remaining.validation.total(_energy) < residual.validation.total(_energy):
            break
        change, residual = change + length * direction, remaining
    return change


def fit_mean(column: ChunkedTensor, function: Callable[..., torch.Tensor], *others: ChunkedTensor) -> torch.Tensor:
    """The mean over the fitting rows' tokens of a function that gives a row for each token."""
    count = column.train.total(lambda chunk: torch.tensor(len(chunk), device=chunk.device))
    return column.train.total(lambda *chunks: function(*chunks).sum(0), *others) / count


def _energy(values: torch.Tensor) -> torch.Tensor:
    return values.square().sum()
