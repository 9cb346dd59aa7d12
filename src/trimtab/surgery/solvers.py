"""Regularised least squares. Both solvers fit on one set of rows and choose how far to go on another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from trimtab.surgery.objective import Objective

STRENGTHS = (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
SWEEPS = 2
SEARCH_DIRECTIONS = 32
NEWTON_RIDGE = 0.3

TensorMap = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Block:
    """Features that exist for some tokens only, such as one expert's activations."""

    tokens: torch.Tensor  # [n], ascending
    features: torch.Tensor  # [n, width], times each token's scale

    @classmethod
    def whole(cls, features: torch.Tensor) -> "Block":
        return cls(torch.arange(len(features), device=features.device), features)

    def fitted_part(self, fitted: int) -> "Block":
        count = int((self.tokens < fitted).sum())
        return Block(self.tokens[:count], self.features[:count])

    def gram(self) -> torch.Tensor:
        return self.features.T @ self.features


def ridge(blocks: Sequence[Block], residual: torch.Tensor, objective: Objective, start: float) -> list[torch.Tensor]:
    """For each block a matrix C, [outputs, width], such that the sum of `features @ C.T` explains the residual.

    What is explained is taken off `residual` in place. Each feature's penalty is its own energy times one
    strength, which is found by walking `STRENGTHS` from `start` while the choosing rows' loss falls.
    """
    fitted = [block.fitted_part(objective.fitted) for block in blocks]
    grams = [block.gram() for block in fitted]
    energies = torch.stack([gram.diagonal() for gram in grams])
    penalties = energies + 0.01 * energies.median() + 1e-6 * energies.mean() + 1e-30

    def solve(remaining: torch.Tensor, strength: float) -> list[torch.Tensor]:
        """Blocks are fitted in turn against what the others leave (Gauss-Seidel). One block is solved exactly."""
        scaled = strength * penalties
        factors = [torch.linalg.cholesky_ex(gram + row.diag()).L for gram, row in zip(grams, scaled, strict=True)]
        changes = [remaining.new_zeros(len(gram), remaining.shape[1]) for gram in grams]
        for n in list(range(len(blocks))) * (SWEEPS if len(blocks) > 1 else 1):
            pull = fitted[n].features.T @ remaining.index_select(0, fitted[n].tokens) - scaled[n, :, None] * changes[n]
            step = torch.cholesky_solve(pull, factors[n])
            changes[n] += step
            remaining.index_add_(0, blocks[n].tokens, blocks[n].features @ step, alpha=-1)
        return [change.T for change in changes]

    sketched = residual @ objective.sketch[:, :SEARCH_DIRECTIONS]

    @cache
    def loss(place: int) -> float:
        remaining = sketched.clone()
        solve(remaining, STRENGTHS[place])
        return float(remaining[objective.fitted :].square().sum().nan_to_num(torch.inf))

    place = STRENGTHS.index(start)
    while (best := min((p for p in (place, place + 1, place - 1) if 0 <= p < len(STRENGTHS)), key=loss)) != place:
        place = best
    return solve(residual, STRENGTHS[place])


def gauss_newton(
    inputs: torch.Tensor,
    residual: torch.Tensor,
    push: TensorMap,
    pull: TensorMap,
    curvature: torch.Tensor,
    fitted: int,
    steps: int,
) -> torch.Tensor:
    """A change V, [units, hidden], to a matrix that feeds a non-linearity: `push(inputs @ V.T)` explains the residual.

    `push` is the linearised path from the units to the residual, token by token, and `pull` is its transpose.
    `curvature`, [units], is the mean diagonal of `pull(push(.))`. The ridge system is solved by preconditioned
    conjugate gradients, which stop as soon as the choosing rows' loss no longer falls.
    """
    known = inputs[:fitted]
    gram = known.T @ known
    damping = NEWTON_RIDGE * gram.diagonal().mean() + 1e-30
    whiten = torch.linalg.inv(gram + damping * torch.eye(len(gram), device=gram.device))
    penalty = damping * curvature.mean()
    curvature = (curvature + 1e-3 * curvature.mean() + 1e-30)[:, None]

    change = inputs.new_zeros(len(curvature), inputs.shape[1])
    direction, last_size = torch.zeros_like(change), 1.0
    for _ in range(steps):
        gradient = pull(residual)[:fitted].T @ known - penalty * change
        preconditioned = gradient @ whiten / curvature
        size = float((gradient * preconditioned).sum())
        direction, last_size = preconditioned + size / last_size * direction, size
        effect = push(inputs @ direction.T)
        length = size / (effect[:fitted].square().sum() + penalty * direction.square().sum())
        remaining = residual - length * effect
        if not remaining[fitted:].square().sum() < residual[fitted:].square().sum():
            break
        change, residual = change + length * direction, remaining
    return change
