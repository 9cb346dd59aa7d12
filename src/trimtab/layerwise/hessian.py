"""Collects the Hessians of GPTQ (Frantar et al., 2022): for a matrix whose inputs are the rows of X, H = X^T X."""

from typing import Self

import torch

from trimtab.layerwise import ranks
from trimtab.layerwise.cholesky import cholesky, plus_diagonal
from trimtab.layerwise.products import gram, matmul, rough_dtype

LEAST_DAMPING = 0.01
DAMPING_PER_DIMENSION = 0.3
ISOTROPIC = 0.2  # of the median input's energy
RIDGE = 3  # times the damping. Less gains nothing after pruning, and harms text that is unlike the calibration
PADDING = 128  # tokens


class Hessian:
    """Sums over weighted tokens a matrix's Hessian X^T X, [in, in], and R^T X, [out, in], for residuals R to fit."""

    def __init__(self, inputs: int, device: torch.device, outputs: int = 0) -> None:
        self.gram = torch.zeros(inputs, inputs, device=device)
        self.cross = torch.zeros(outputs, inputs, device=device)
        self._powers = torch.zeros(2, dtype=torch.float64, device=device)  # sums of the weights and of their squares

    def add(self, inputs: torch.Tensor, weights: torch.Tensor, residuals: torch.Tensor | None = None) -> None:
        """Add inputs, [tokens, in], with their weights, [tokens, 1], and residuals, [tokens, out]."""
        roots = weights.sqrt()
        dtype = rough_dtype(inputs.device, inputs.numel() * inputs.shape[1])
        weighted = _weighted(inputs, roots, dtype)
        self.gram += gram(weighted)
        if residuals is not None:
            self.cross += matmul(_weighted(residuals, roots, dtype).T, weighted)
        self._powers += torch.cat([weights, weights], 1).double().cumprod(1).sum(0)

    def all_reduce(self) -> Self:
        """Add up all ranks' sums. Call it once, when all tokens are in."""
        self.gram, self.cross, self._powers = map(ranks.all_reduce, (self.gram, self.cross, self._powers))
        return self

    @property
    def effective_tokens(self) -> torch.Tensor:
        """Return how many tokens of equal weight would be as informative (Kish's effective sample size)."""
        return (self._powers[0] ** 2 / self._powers[1]).nan_to_num(0).float()

    def with_prior(self, prior: "Hessian", tokens: int) -> Self:
        """Mix in another Hessian as so many more tokens, which stands in where an expert has few of its own."""
        own = self.effective_tokens
        self.gram = self.gram * (own / self._powers[0]).nan_to_num(0) + prior.gram * (tokens / prior._powers[0])
        self._powers = (own + tokens).double().repeat(2)
        return self

    def damped(self, tokens: int | None = None, strength: float = 1) -> torch.Tensor:
        """Return H with a heavier diagonal.

        Correlations from few tokens are mostly noise, so they shrink with `in / tokens`. And an input that is quiet on
        this text may be loud on another, so each also gets a share of the typical input's energy.
        """
        energy = self.gram.diagonal()
        count = tokens or self.effective_tokens.clamp(min=1)
        damping = (LEAST_DAMPING + DAMPING_PER_DIMENSION * len(energy) / count) * energy + ISOTROPIC * energy.median()
        return plus_diagonal(self.gram, strength * damping + 1e-5 * energy.mean() + 1e-30)

    def regression(self) -> torch.Tensor:
        """Return the ridge solution C, [out, in], for which X C^T is nearest R."""
        return torch.cholesky_solve(self.cross.T, cholesky(self.damped(strength=RIDGE))).T


def _weighted(rows: torch.Tensor, factors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `rows x factors`, padded with zeros so that few shapes occur: oneDNN compiles each anew."""
    count = len(rows)
    padded = rows.new_empty(count + PADDING - count % PADDING, rows.shape[1], dtype=dtype)
    torch.mul(rows, factors, out=padded[:count])
    padded[count:] = 0
    return padded
