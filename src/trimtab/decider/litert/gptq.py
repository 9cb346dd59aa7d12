"""Quantizes to integers under one fixed scale for each row, which is all that LiteRT's kernels take.

With a Hessian, columns go one at a time, the largest inputs first, and each one's error is passed to those still
unrounded, along a row of the Cholesky factor of H's inverse (GPTQ; Frantar et al., 2022).
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from trimtab.layerwise.cholesky import cholesky
from trimtab.layerwise.hessian import DAMPING_PER_DIMENSION, LEAST_DAMPING, Hessian

COLUMNS = 64  # quantized between two updates of the rest


@dataclass(frozen=True)
class HessianFactor:
    """A Hessian, damped and factorized as GPTQ uses it."""

    importance: torch.Tensor  # [in], the cost of a squared error in each column once it has been compensated
    perm: torch.Tensor  # [in], the columns in activation order: the largest inputs first
    cholesky: torch.Tensor  # [in, in] in that order, the upper factor of H's inverse with its diagonal scaled to 1

    @classmethod
    def of(cls, gram: torch.Tensor, tokens: float) -> "HessianFactor":
        """Factorize X^T X. Correlations from few tokens are mostly noise, so damping grows with `in / tokens`."""
        energy = gram.diagonal() + 1e-4 * gram.diagonal().mean() + 1e-30
        perm = energy.argsort(descending=True, stable=True)
        size = energy.sqrt()
        correlation = (gram / size / size[:, None])[perm.flip(0)][:, perm.flip(0)]
        damping = LEAST_DAMPING + DAMPING_PER_DIMENSION * len(gram) / max(tokens, 1e-3)
        # The inverse of the reversed matrix's factor, reversed, is the inverse's upper factor.
        lower = cholesky(correlation.fill_diagonal_(1 + damping))
        identity = torch.eye(len(lower), device=lower.device)
        upper = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1) / size[perm]
        importance = torch.empty_like(energy).index_put_((perm,), upper.diagonal() ** -2)
        return cls(importance / importance.mean(), perm, upper / upper.diagonal()[:, None])

    def scaled(self, factors: torch.Tensor) -> "HessianFactor":
        """Return the Hessian of the same inputs multiplied by `factors`, [in]."""
        ordered = factors[self.perm]
        return HessianFactor(self.importance * factors**2, self.perm, self.cholesky * ordered[:, None] / ordered)


@contextmanager
def collect_grams(modules: Mapping[str, nn.Module], masks: Sequence[torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Sum X^T X, [in, in], of each module's inputs over the batches that run inside this context.

    `masks` has one [rows, length] for each batch in turn, true at the tokens that count.
    """
    grams: dict[str, torch.Tensor] = {}

    def add(name: str, remaining: Iterator[torch.Tensor], _: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        rows = arguments[0][next(remaining)]
        hessian = Hessian(rows.shape[1], rows.device)
        hessian.add(rows, torch.ones(len(rows), 1, device=rows.device))
        grams[name] = hessian.gram.add_(grams.get(name, 0))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(add, name, iter(masks))))
        yield grams


def find_codes(
    weight: torch.Tensor, scales: torch.Tensor, lowest: int, hessian: HessianFactor | None = None
) -> torch.Tensor:
    """Return int8 codes, [out, in], under `scales`, [out]: GPTQ's if there is a `hessian`, or else the nearest."""
    highest = -lowest - 1
    inverses = (1 / scales).nan_to_num_(0, 0, 0)
    if hessian is None:
        return (weight * inverses[:, None]).round_().clamp_(lowest, highest).to(torch.int8)
    left = weight.T[hessian.perm].contiguous()
    codes = torch.empty_like(left, dtype=torch.int8)
    columns = hessian.perm.tolist()
    for first in range(0, len(left), COLUMNS):
        stop = first + COLUMNS
        for at, column in enumerate(columns[first:stop], first):
            # A column that has been quantized holds its error from then on.
            wanted = left[at].addmv_(left[first:at].T, hessian.cholesky[first:at, at], alpha=-1)
            code = (wanted * inverses).round_().clamp_(lowest, highest)
            codes[column] = code
            wanted.addcmul_(code, scales, value=-1)
        left[stop:].addmm_(hessian.cholesky[first:stop, stop:].T, left[first:stop], alpha=-1)
    return codes.T


def lossless_int8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return codes, and a power of two for each row. Their product is exact in any float type, and rounds to itself."""
    scales = (weight.float().abs().amax(1, keepdim=True) / 127).clamp(min=2**-14).log2().ceil().exp2()
    return (weight / scales).round(), scales
