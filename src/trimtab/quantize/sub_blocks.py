"""Quantizes one sub-block of many rows at once, in torch. It is the reference of `native.py` and `gpu.py`.

Weights are [matrices, inputs, rows].
"""

from typing import NamedTuple

import torch

from trimtab.quantize.block_types import LARGEST_HALF, BlockType
from trimtab.quantize.grids import Fp4, Fp8, Lattice, safe_inverse

FLOAT_LEVEL = 0.02  # what counts as a level, where the scale is a float
LARGEST_E4M3_BITS = 0x7E


class Affine(NamedTuple):
    """Scales and offsets, each [matrices, blocks or sub-blocks, rows]."""

    scale: torch.Tensor
    offset: torch.Tensor

    def take(self, places: torch.Tensor) -> "Affine":
        return Affine(take(self.scale, places), take(self.offset, places))

    def at(self, index: int) -> "Affine":
        return Affine(self.scale[:, index : index + 1], self.offset[:, index : index + 1])


class Metric(NamedTuple):
    """What errors in a sub-block's inputs cost. With no Hessian, they cost alike and are not fed back."""

    importance: torch.Tensor  # [matrices, inputs, 1], of a squared error once the later inputs have made up for it
    factor: torch.Tensor | None = None  # [matrices, inputs, inputs], upper triangular
    feedback: torch.Tensor | None = None  # likewise: how much of each earlier error an input is aimed to cancel

    @classmethod
    def of(cls, factor: torch.Tensor, block_type: BlockType) -> "Metric":
        """The inputs of a group are quantized together, so they cannot make up for each other."""
        groups = torch.arange(factor.shape[-1], device=factor.device) // block_type.grid.width
        within_groups = factor * (groups[:, None] == groups)
        importance = within_groups.square().sum(-1, keepdim=True)
        return cls(importance, factor, (factor @ upper_inverse(within_groups)).mT)

    def unstacked(self) -> list["Metric"]:
        """Return a metric for each entry along a further first axis."""
        parts = [part.contiguous() for part in self if part is not None]
        return [Metric(*entry) for entry in zip(*parts, strict=True)]


def fit(weights: torch.Tensor, importance: torch.Tensor, block_type: BlockType) -> Affine:
    """Return the scale and the offset that suit each row, whether or not the type can store them."""
    return Affine(*block_type.grid.fit(weights, importance))


def quantize(
    weights: torch.Tensor, metric: Metric, block: Affine, block_type: BlockType, reach: int
) -> tuple[torch.Tensor, Affine]:
    """Quantize for the least |(weights - q)^T factor|^2. Return the values, and each row's scale and offset."""
    grid = block_type.grid
    _, size, rows = weights.shape
    importance, factor, feedback = metric

    # Each candidate gets a copy of the rows.
    candidates = _candidates(fit(weights, importance, block_type), block, block_type, reach)
    scales = torch.cat([candidate.scale for candidate in candidates], 2)
    offsets = torch.cat([candidate.offset for candidate in candidates], 2)
    inverse_scales = safe_inverse(scales)
    errors = weights.repeat(1, 1, len(candidates)).sub_(offsets)
    values = torch.empty_like(errors)
    step = grid.width if feedback is not None or isinstance(grid, Lattice) else size
    for start in range(0, size, step):
        span = slice(start, start + step)
        target = errors[:, span]
        if feedback is not None and start:
            target = torch.baddbmm(target, feedback[:, span, :start], errors[:, :start])
        values[:, span] = grid.nearest(target * inverse_scales, importance[:, span])
        errors[:, span].addcmul_(values[:, span], scales, value=-1)

    weighted_errors = errors if factor is None else factor.mT @ errors
    losses = weighted_errors.square_().sum(1, keepdim=True)
    winners = losses.unflatten(2, (-1, rows)).min(2, keepdim=True).indices

    def of_winners(tried: torch.Tensor) -> torch.Tensor:
        return tried.unflatten(2, (-1, rows)).gather(2, winners.expand(-1, tried.shape[1], -1, -1))[:, :, 0]

    return of_winners(values), Affine(of_winners(scales), of_winners(offsets))


def _candidates(fitted: Affine, block: Affine, block_type: BlockType, reach: int) -> list[Affine]:
    """Return the scales and offsets near the fitted ones that the type can store."""
    nudges = sorted(range(reach, -reach - 1, -1), key=abs)
    if isinstance(block_type.grid, Fp4):
        return [Affine(_e4m3_beside(fitted.scale.abs(), nudge), fitted.offset) for nudge in nudges]
    levels = block_type.levels
    if not levels:
        factors = [1 + nudge * FLOAT_LEVEL for nudge in nudges]
        return [Affine(as_half(fitted.scale * factor), as_half(fitted.offset * factor)) for factor in factors]

    level = (fitted.scale * safe_inverse(block.scale) - levels.start) / levels.step
    level = level.round_().clamp_(reach, len(levels) - 1 - reach)
    scales = [block.scale * (levels.start + levels.step * (level + nudge)) for nudge in nudges]
    grid = block_type.grid
    if isinstance(grid, Lattice) or grid.lowest:
        return [Affine(scale, fitted.offset) for scale in scales]

    candidates = []
    for scale in scales:
        offset = fitted.offset + (fitted.scale - scale) * grid.highest / 2  # which keeps the middle of the range
        sub_min = (offset * safe_inverse(block.offset)).round_().clamp_(0, levels[-1])
        candidates.append(Affine(scale, block.offset * sub_min))
    return candidates


def _e4m3_beside(scales: torch.Tensor, nudge: int) -> torch.Tensor:
    """Return the positive E4M3 that is `nudge` places from the nearest."""
    bits = scales.clamp(max=Fp8.highest).to(torch.float8_e4m3fn).view(torch.uint8).int()
    return (bits + nudge).clamp_(1, LARGEST_E4M3_BITS).byte().view(torch.float8_e4m3fn).float()


def upper_inverse(upper: torch.Tensor) -> torch.Tensor:
    return torch.linalg.solve_triangular(upper, torch.eye(upper.shape[-1], device=upper.device), upper=True)


def as_half(x: torch.Tensor, times: int = 1) -> torch.Tensor:
    """Round to what half precision holds of `times x`, which is never infinite."""
    return (x * times).clamp_(-LARGEST_HALF, LARGEST_HALF).half().float() / times


def take(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Return each matrix's entries along the second axis at its own `places`, [matrices, count]."""
    starts = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, (starts + places).flatten()).unflatten(0, places.shape)
