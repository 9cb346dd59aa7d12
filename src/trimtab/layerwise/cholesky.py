"""Cholesky's factorization of a Hessian that rounding errors may have left short of positive definite."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trimtab.errors import InputError, reason

EXTRA_DAMPINGS = (1e-4, 1e-3, 1e-2, 1e-1, 1)  # of the mean diagonal, tried in turn
CURE = "calibrate on more text, and check that the model's weights are finite"


def cholesky(hessians: torch.Tensor) -> torch.Tensor:
    """Return the lower factors of `hessians`, [..., n, n]. One that has none is damped until it has."""
    lower, failed_at = torch.linalg.cholesky_ex(hessians)
    for damping in EXTRA_DAMPINGS:
        if not failed_at.any():
            return lower
        extra = damping * hessians.diagonal(dim1=-2, dim2=-1).abs().mean(-1) * (failed_at != 0)
        hessians = hessians + torch.diag_embed(extra[..., None].expand(hessians.shape[:-1]))
        lower, failed_at = torch.linalg.cholesky_ex(hessians)
    if failed_at.any():
        raise InputError(f"A Hessian cannot be factorized, however it is damped; {CURE}.")
    return lower


def plus_diagonal(matrix: torch.Tensor, diagonal: torch.Tensor) -> torch.Tensor:
    """Return the sum in the diagonal's type, with one copy of the matrix where `+ diagonal.diag()` makes two."""
    total = matrix.to(diagonal.dtype, copy=True)
    total.diagonal(dim1=-2, dim2=-1).add_(diagonal)
    return total


@contextmanager
def repairing(layer: int) -> Iterator[None]:
    """Turn a failed solve into an error, so that no model is called repaired when it is not."""
    try:
        yield
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        raise InputError(f"Layer {layer} cannot be repaired ({reason(error)}); {CURE}.") from None
