"""Rounds a matrix to blocks of integers that share a scale.

With H, the second moment of the matrix's inputs, the aim is the least tr((W - Q) H (W - Q)^T). Columns are rounded one
at a time, and each one's error is passed to those still unrounded, along a row of the Cholesky factor of H's inverse
(GPTQ; Frantar et al., 2022). The columns with the largest inputs go first, so scales are chosen beforehand.
"""

from dataclasses import dataclass

import torch

# The largest weight of a block lands this many steps from the end of the range, for codes of 4 bits.
OVERSHOOTS = (0, -1, -0.6, -0.3, 0.3, 0.6, 1, 1.5)
SEARCH_WEIGHTS = 1 << 17  # searched at once, to stay in the cache
COLUMNS = 64  # rounded between two updates of the rest
LEAST_DAMPING, DAMPING_PER_DIMENSION = 0.01, 0.3


@dataclass(frozen=True)
class Inputs:
    """What rounding needs to know of a matrix's inputs."""

    importance: torch.Tensor  # [inputs]
    order: torch.Tensor
    spread: torch.Tensor  # [inputs, inputs] in that order; row i is how column i's error is passed on

    @classmethod
    def of(cls, moment: torch.Tensor, tokens: float) -> "Inputs":
        """Correlations measured on few tokens are mostly noise, so they are damped by dimensions over tokens."""
        energy = moment.diagonal() + 1e-4 * moment.diagonal().mean() + 1e-30
        order, size = energy.argsort(descending=True, stable=True), energy.sqrt()
        correlation = (moment / size / size[:, None])[order.flip(0)][:, order.flip(0)]
        damping = LEAST_DAMPING + DAMPING_PER_DIMENSION * len(moment) / max(tokens, 1e-3)
        # The inverse of the reversed matrix's factor, reversed, is the inverse's upper factor.
        lower = torch.linalg.cholesky(correlation.fill_diagonal_(1 + damping))
        identity = torch.eye(len(lower), device=lower.device)
        upper = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1) / size[order]
        importance = torch.empty_like(energy).index_put_((order,), upper.diagonal() ** -2)
        return cls(importance / importance.mean(), order, upper / upper.diagonal()[:, None])

    def scaled(self, factors: torch.Tensor) -> "Inputs":
        """The same for inputs that are multiplied by these."""
        ordered = factors[self.order]
        return Inputs(self.importance * factors**2, self.order, self.spread * ordered[:, None] / ordered)


def find_scales(weights: torch.Tensor, block: int, lowest: int, importance: torch.Tensor | None = None) -> torch.Tensor:
    """[rows, blocks], for codes from `lowest` to -lowest - 1. The sign puts the largest weight on the long side."""
    costs = (torch.ones_like(weights[0]) if importance is None else importance).view(-1, block)

    def search(blocks: torch.Tensor) -> torch.Tensor:
        extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
        unit = (blocks / extreme).nan_to_num_(0)
        best, best_gain = torch.zeros_like(extreme), torch.zeros_like(extreme)
        for overshoot in OVERSHOOTS:
            codes = (unit * (lowest - overshoot)).round_().clamp_(lowest, -lowest - 1)
            weighted = codes * costs
            overlap = (weighted * unit).sum(-1, keepdim=True)
            scale = overlap / weighted.mul_(codes).sum(-1, keepdim=True)  # the least-squares one for these codes
            better = scale * overlap > best_gain
            best, best_gain = scale.where(better, best), (scale * overlap).where(better, best_gain)
        return (best * extreme)[..., 0]

    parts = weights.unflatten(1, (-1, block)).split(max(1, SEARCH_WEIGHTS // weights.shape[1]))
    return torch.cat(list(map(search, parts)))


def find_codes(weights: torch.Tensor, scales: torch.Tensor, lowest: int, inputs: Inputs | None = None) -> torch.Tensor:
    """[rows, inputs], int8."""
    block = weights.shape[1] // scales.shape[1]
    inverses = (1 / scales).nan_to_num_(0, 0, 0)
    if inputs is None:
        return (weights * inverses.repeat_interleave(block, 1)).round_().clamp_(lowest, -lowest - 1).to(torch.int8)
    left, scales, inverses = weights.T[inputs.order].contiguous(), scales.T.contiguous(), inverses.T.contiguous()
    codes, columns = torch.empty_like(left, dtype=torch.int8), inputs.order.tolist()
    for first in range(0, len(left), COLUMNS):
        stop = first + COLUMNS
        for at, column in enumerate(columns[first:stop], first):
            # A column that has been rounded holds its error from then on.
            wanted = left[at].addmv_(left[first:at].T, inputs.spread[first:at, at], alpha=-1)
            codes[column] = code = (wanted * inverses[column // block]).round_().clamp_(lowest, -lowest - 1)
            wanted.addcmul_(code, scales[column // block], value=-1)
        left[stop:].addmm_(inputs.spread[first:stop, stop:].T, left[first:stop], alpha=-1)
    return codes.T


def lossless_int8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and for each row a power of two. Their product is exact in any float type, and rounds to itself."""
    scales = (weight.float().abs().amax(1, keepdim=True) / 127).clamp(min=2**-14).log2().ceil().exp2()
    return (weight / scales).round(), scales
