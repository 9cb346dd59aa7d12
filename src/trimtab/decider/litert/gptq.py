"""Rounds to integers under scales that are fixed beforehand, as LiteRT's rows need and a plain Q6_K has.

With a Hessian, columns go one at a time, the largest inputs first, and each one's error is passed to those still
unrounded, along a row of the Cholesky factor of H's inverse (GPTQ; Frantar et al., 2022).
"""

import torch

from trimtab.layerwise.hessian import HessianFactor

# The largest weight of a block lands this many steps from the end of the range, for codes of 4 bits.
OVERSHOOTS = (0, -1, -0.6, -0.3, 0.3, 0.6, 1, 1.5)
SEARCH_WEIGHTS = 1 << 17  # searched at once, to stay in the cache
COLUMNS = 64  # rounded between two updates of the rest


def signed_absmax(blocks: torch.Tensor) -> torch.Tensor:
    return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))


def find_scales(weights: torch.Tensor, block: int, lowest: int) -> torch.Tensor:
    """Return scales, [out, blocks], for codes from `lowest` to -lowest - 1. A block's largest weight goes negative."""

    def search(blocks: torch.Tensor) -> torch.Tensor:
        extreme = signed_absmax(blocks)
        unit = (blocks / extreme).nan_to_num_(0)
        best = torch.zeros_like(extreme)
        best_gain = torch.zeros_like(extreme)
        for overshoot in OVERSHOOTS:
            codes = (unit * (lowest - overshoot)).round_().clamp_(lowest, -lowest - 1)
            overlap = (codes * unit).sum(-1, keepdim=True)
            scale = overlap / codes.square_().sum(-1, keepdim=True)  # the least-squares one for these codes
            better = scale * overlap > best_gain
            best = scale.where(better, best)
            best_gain = (scale * overlap).where(better, best_gain)
        return (best * extreme)[..., 0]

    parts = weights.unflatten(1, (-1, block)).split(max(1, SEARCH_WEIGHTS // weights.shape[1]))
    return torch.cat(list(map(search, parts)))


def find_codes(
    weight: torch.Tensor, scales: torch.Tensor, lowest: int, hessian: HessianFactor | None = None
) -> torch.Tensor:
    """Return int8 codes, [out, in]: GPTQ's where there is a `hessian`, and otherwise the nearest."""
    block = weight.shape[1] // scales.shape[1]
    inverses = (1 / scales).nan_to_num_(0, 0, 0)
    if hessian is None:
        return (weight * inverses.repeat_interleave(block, 1)).round_().clamp_(lowest, -lowest - 1).to(torch.int8)
    left = weight.T[hessian.perm].contiguous()
    scales = scales.T.contiguous()
    inverses = inverses.T.contiguous()
    codes = torch.empty_like(left, dtype=torch.int8)
    columns = hessian.perm.tolist()
    for first in range(0, len(left), COLUMNS):
        stop = first + COLUMNS
        for at, column in enumerate(columns[first:stop], first):
            # A column that has been rounded holds its error from then on.
            wanted = left[at].addmv_(left[first:at].T, hessian.cholesky[first:at, at], alpha=-1)
            codes[column] = code = (wanted * inverses[column // block]).round_().clamp_(lowest, -lowest - 1)
            wanted.addcmul_(code, scales[column // block], value=-1)
        left[stop:].addmm_(hessian.cholesky[first:stop, stop:].T, left[first:stop], alpha=-1)
    return codes.T


def lossless_int8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return codes, and a power of two for each row. Their product is exact in any float type, and rounds to itself."""
    scales = (weight.float().abs().amax(1, keepdim=True) / 127).clamp(min=2**-14).log2().ceil().exp2()
    return (weight / scales).round(), scales
