"""Collects the Hessians of GPTQ (Frantar et al., 2022): for a matrix whose inputs are the rows of X, H = X^T X."""

from typing import Self

import torch

from trimtab.layerwise import ranks
from trimtab.layerwise.cholesky import cholesky, plus_diagonal
from trimtab.layerwise.products import gram, matmul, rough_dtype
from trimtab.layerwise.routing import EVERY, Places

LEAST_DAMPING = 0.01
DAMPING_PER_DIMENSION = 0.3
ISOTROPIC = 0.2  # of the median input's energy
RIDGE = 3  # times the damping. Less gains nothing after pruning, and harms text that is unlike the calibration
PADDING = 128  # tokens


class Hessian:
    """Sums over weighted tokens a matrix's Hessian X^T X, [in, in], and R^T X, [out, in], for residuals R to fit.

    For a `stack` of experts, each of these has that many more axes in front.
    """

    def __init__(self, inputs: int, device: torch.device, outputs: int = 0, stack: tuple[int, ...] = ()) -> None:
        self.gram = torch.zeros(*stack, inputs, inputs, device=device)
        self.cross = torch.zeros(*stack, outputs, inputs, device=device)
        self._powers = torch.zeros(*stack, 1, 2, dtype=torch.float64, device=device)  # sums of weights, and of squares

    def add(
        self, inputs: torch.Tensor, weights: torch.Tensor, residuals: torch.Tensor | None = None, at: Places = EVERY
    ) -> None:
        """Add inputs, [tokens, in], with their weights, [tokens, 1], and residuals, [tokens, out], or tiles of them."""
        roots = weights.sqrt()
        dtype = rough_dtype(inputs.device, inputs.numel() * inputs.shape[-1])
        weighted = _weighted(inputs, roots, dtype)
        self.gram[at] += gram(weighted)
        if residuals is not None:
            self.cross[at] += matmul(_weighted(residuals, roots, dtype).mT, weighted)
        self._powers[at] += torch.cat([weights, weights], -1).double().cumprod(-1).sum(-2, keepdim=True)

    def all_reduce(self) -> Self:
        """Add up all ranks' sums. Call it once, when all tokens are in."""
        self.gram, self.cross, self._powers = map(ranks.all_reduce, (self.gram, self.cross, self._powers))
        return self

    def with_prior(self, prior: "Hessian", tokens: int) -> Self:
        """Mix in another Hessian as so many more tokens, which stands in where an expert has few of its own."""
        own = self._effective_tokens
        own_factor = (own / self._total_weight).nan_to_num(0).float()
        prior_factor = (tokens / prior._total_weight).float()
        self.gram = self.gram * own_factor[..., None] + prior.gram * prior_factor
        self._powers = (own + tokens).double()[..., None].expand_as(self._powers)
        return self

    def damped(self, tokens: int | None = None, strength: float = 1, least: float = LEAST_DAMPING) -> torch.Tensor:
        """Return H with a heavier diagonal.

        Correlations from few tokens are mostly noise, so they shrink with `in / tokens`. And an input that is quiet on
        this text may be loud on another, so each also gets a share of the typical input's energy.
        """
        energy = self.gram.diagonal(dim1=-2, dim2=-1)
        count = tokens or self._effective_tokens.clamp(min=1)
        shrinkage = least + DAMPING_PER_DIMENSION * energy.shape[-1] / count
        damping = shrinkage * energy + ISOTROPIC * energy.median(-1, keepdim=True).values
        return plus_diagonal(self.gram, strength * damping + 1e-5 * energy.mean(-1, keepdim=True) + 1e-30)

    def regression(self) -> torch.Tensor:
        """Return the ridge solution C, [out, in], for which X C^T is nearest R."""
        return torch.cholesky_solve(self.cross.mT, cholesky(self.damped(strength=RIDGE))).mT

    @property
    def _total_weight(self) -> torch.Tensor:
        return self._powers[..., 0]

    @property
    def _effective_tokens(self) -> torch.Tensor:
        """Return how many tokens of equal weight would be as informative (Kish's effective sample size)."""
        return (self._total_weight**2 / self._powers[..., 1]).nan_to_num(0).float()


def _weighted(rows: torch.Tensor, factors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `rows x factors`, padded with zeros so that few shapes occur: oneDNN compiles each anew."""
    *stack, count, width = rows.shape
    padded = rows.new_empty(*stack, count + PADDING - count % PADDING, width, dtype=dtype)
    torch.mul(rows, factors, out=padded[..., :count, :])
    padded[..., count:, :] = 0
    return padded
