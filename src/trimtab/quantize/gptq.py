"""Rounds matrices to a block type, with GPTQ's error feedback (Frantar et al., 2022).

With H the Hessian of a matrix's inputs, the aim is the least tr((W - Q) H (W - Q)^T). Writing H = R R^T with R upper
triangular makes that a sum of squares, each of which involves only the inputs up to its own. So inputs are rounded in
order, each aimed to cancel the error of those before it. This is GPTQ in the form of LDLQ (Chee et al., 2023), which
needs no inverse of H.

Sub-blocks go in the order of their inputs' size, and each gets its scale only when its turn comes, so that the scale
fits the corrected weights. Several scales are rounded side by side, and each row keeps the one that ends best. All rows
of all matrices in a batch share every step. Inside, weights are [matrices, inputs, rows].
"""

import torch

from trimtab.layerwise.cholesky import cholesky
from trimtab.quantize.block_types import LARGEST_HALF, BlockType, QuantizedBlocks, spread
from trimtab.quantize.grids import Lattice, safe_inverse

HEADROOM = 1.08  # of a block's `d`, because error feedback makes the later weights a little larger
FLOAT_LEVEL = 0.02  # what counts as a level, where the scale is a float


def quantize(
    weights: torch.Tensor, format: BlockType, hessian: torch.Tensor | None = None, reach: int = 1
) -> QuantizedBlocks:
    """Round `weights`, [matrices, rows, inputs], for their damped `hessian`, [matrices, inputs, inputs], if any.

    Each sub-block tries the stored scales up to `reach` levels from its fitted one.
    """
    w = weights.mT.contiguous()
    size = format.sub_block
    if hessian is None:
        return _quantize_apart(w, format, reach)
    hessian = hessian / hessian.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]  # so that no loss underflows
    order = _input_order(hessian.diagonal(dim1=1, dim2=2), format)
    sub_blocks = order[:, ::size] // size
    restored = order.argsort(1)
    factor = upper_factor(_take(_take(hessian, order).mT, order))
    importance = _take(factor.diagonal(dim1=1, dim2=2).square()[..., None], restored)
    d, m = _block_scales(w, importance, format)
    own_d, own_m = (_take(one, sub_blocks // (format.block // size)) for one in (d, m))

    errors = _take(w, order)  # an input's weights, and once they are rounded their error
    values = torch.empty_like(errors)
    scales = torch.empty_like(own_d)
    offsets = torch.empty_like(own_d)
    for number in range(w.shape[1] // size):
        span = slice(number * size, (number + 1) * size)
        at = slice(number, number + 1)
        own = factor[:, span, span]
        passed = factor[:, : span.start, span].mT @ errors[:, : span.start]
        target = errors[:, span] + _inverse(own).mT @ passed
        values[:, span], scales[:, at], offsets[:, at] = _round(target, own, own_d[:, at], own_m[:, at], format, reach)
        errors[:, span] -= values[:, span] * scales[:, at] + offsets[:, at]

    places = sub_blocks.argsort(1)
    rounded = _as_stored(_take(values, restored), _take(scales, places), _take(offsets, places), d, m, format)
    return _refit(rounded, _take(errors, restored), hessian, format)


def upper_factor(hessian: torch.Tensor) -> torch.Tensor:
    """Return the upper triangular R with H = R R^T, which is Cholesky's factor of H reversed, reversed."""
    return cholesky(hessian.flip(-2, -1)).flip(-2, -1)


def _quantize_apart(w: torch.Tensor, format: BlockType, reach: int) -> QuantizedBlocks:
    """Round with no Hessian. Sub-blocks are then independent, so they are all rounded at once, as more rows."""
    size = format.sub_block
    count = w.shape[1] // format.sub_block
    d, m = _block_scales(w, torch.ones_like(w[..., :1]), format)
    own_d, own_m = (one.repeat_interleave(format.block // size, 1).flatten(1)[:, None] for one in (d, m))
    side_by_side = w.unflatten(1, (count, size)).transpose(1, 2).flatten(2)
    values, scales, offsets = _round(side_by_side, None, own_d, own_m, format, reach)
    values = values.unflatten(2, (count, -1)).transpose(1, 2).flatten(1, 2)
    return _as_stored(values, scales.view(len(w), count, -1), offsets.view(len(w), count, -1), d, m, format)


def _input_order(energy: torch.Tensor, format: BlockType) -> torch.Tensor:
    """Return [matrices, inputs]: sub-blocks by falling energy, and inside each its groups likewise."""
    groups = energy.unflatten(1, (-1, format.sub_block // format.grid.width, format.grid.width)).sum(3)
    outer = groups.sum(2).argsort(dim=1, descending=True, stable=True)
    inner = _take(groups, outer).argsort(dim=2, descending=True, stable=True)
    starts = outer[..., None] * format.sub_block + inner * format.grid.width
    return (starts[..., None] + torch.arange(format.grid.width, device=energy.device)).flatten(1)


def _block_scales(w: torch.Tensor, importance: torch.Tensor, format: BlockType) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `d` and `m`, [matrices, blocks, rows], which let `s` and `t` reach past every sub-block's needs."""
    if not format.levels:
        return (w.new_ones(len(w), w.shape[1] // format.block, w.shape[2]),) * 2  # each is chosen in its turn
    d = []
    m = []
    top = format.levels[-1] / HEADROOM
    for block, costs in zip(w.split(format.block, 1), importance.split(format.block, 1), strict=True):
        fitted = format.grid.fit(*(one.reshape(-1, format.sub_block, one.shape[2]) for one in (block, costs)))
        scales, offsets = (one.view(len(w), -1, w.shape[2]) for one in fitted)
        d.append(scales.abs().amax(1, keepdim=True) / top)
        m.append(offsets.amin(1, keepdim=True).clamp_(max=0) / top)
    return _half(torch.cat(d, 1), format.stored_times), _half(torch.cat(m, 1))


def _round(
    x: torch.Tensor, factor: torch.Tensor | None, d: torch.Tensor, m: torch.Tensor, format: BlockType, reach: int
) -> tuple[torch.Tensor, ...]:
    """Round one sub-block for the least |(x - q)^T factor|^2. Return its values, and each row's scale and offset."""
    grid = format.grid
    size = x.shape[1]
    importance = torch.ones_like(x[..., :1])
    feedback = None
    if factor is not None:
        groups = torch.arange(size, device=x.device) // grid.width
        within = factor * (groups[:, None] == groups)
        importance = within.square().sum(2, keepdim=True)
        feedback = (factor @ _inverse(within)).mT
    scales, offsets = (torch.cat(one, 2) for one in _candidates(*grid.fit(x, importance), d, m, format, reach))
    tries = scales.shape[2] // x.shape[2]
    inverses = safe_inverse(scales)
    errors = x.repeat(1, 1, tries).sub_(offsets)
    values = torch.empty_like(errors)
    step = grid.width if feedback is not None or isinstance(grid, Lattice) else size
    for start in range(0, size, step):
        span = slice(start, start + step)
        target = errors[:, span]
        if feedback is not None and start:
            target = torch.baddbmm(target, feedback[:, span, :start], errors[:, :start])
        values[:, span] = grid.nearest(target * inverses, importance[:, span])
        errors[:, span].addcmul_(values[:, span], scales, value=-1)
    losses = (errors if factor is None else factor.mT @ errors).square_().sum(1, keepdim=True)
    best = losses.unflatten(2, (tries, -1)).min(2, keepdim=True).indices
    return tuple(
        one.unflatten(2, (tries, -1)).gather(2, best.expand(-1, one.shape[1], -1, -1))[:, :, 0]
        for one in (values, scales, offsets)
    )


def _candidates(
    scale: torch.Tensor, offset: torch.Tensor, d: torch.Tensor, m: torch.Tensor, format: BlockType, reach: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return scales and offsets near the fitted ones that the format can store."""
    nudges = sorted(range(reach, -reach - 1, -1), key=abs)
    levels = format.levels
    if not levels:
        factors = [1 + nudge * FLOAT_LEVEL for nudge in nudges]
        return [_half(scale * one) for one in factors], [_half(offset * one) for one in factors]
    s = ((scale * safe_inverse(d) - levels.start) / levels.step).round_().clamp_(reach, len(levels) - 1 - reach)
    scales = [d * (levels.start + levels.step * (s + nudge)) for nudge in nudges]
    if isinstance(format.grid, Lattice) or format.grid.lowest:
        return scales, [offset] * len(scales)
    # The middle of the range stays where it was fitted.
    middles = ((offset + (scale - one) * format.grid.highest / 2) * safe_inverse(m) for one in scales)
    return scales, [m * one.round_().clamp_(0, levels[-1]) for one in middles]


def _as_stored(
    values: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor,
    d: torch.Tensor,
    m: torch.Tensor,
    format: BlockType,
) -> QuantizedBlocks:
    if not format.levels:
        return QuantizedBlocks(values, d, m, scales, offsets)  # `d` and `m` were placeholders of 1, as `s` and `t` are
    s, t = (spread(safe_inverse(outer), inner).round_() for outer, inner in ((d, scales), (m, offsets)))
    return QuantizedBlocks(values, s.clamp_(min=format.levels.start), t, d, m)


def _refit(rounded: QuantizedBlocks, errors: torch.Tensor, hessian: torch.Tensor, format: BlockType) -> QuantizedBlocks:
    """Give each block in turn the `d` with the least loss, with all the integers as they are."""
    integers = spread(rounded.s, rounded.values)
    for block in range(rounded.d.shape[1]):
        span = slice(block * format.block, (block + 1) * format.block)
        d = rounded.d[:, block : block + 1]
        own = integers[:, span]
        slope = (own * (hessian[:, span] @ errors)).sum(1, keepdim=True)
        curvature = (own * (hessian[:, span, span] @ own)).sum(1, keepdim=True)
        better = _half(d + slope * safe_inverse(curvature), format.stored_times)
        errors[:, span].addcmul_(own, d - better)
        d.copy_(better)
    return rounded


def _half(x: torch.Tensor, times: int = 1) -> torch.Tensor:
    """Round to what half precision holds of `times x`, which is never infinite."""
    return (x * times).clamp_(-LARGEST_HALF, LARGEST_HALF).half().float() / times


def _inverse(upper: torch.Tensor) -> torch.Tensor:
    return torch.linalg.solve_triangular(upper, torch.eye(upper.shape[-1], device=upper.device), upper=True)


def _take(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Return each matrix's entries along the second axis at its own `places`, [matrices, count]."""
    return x[torch.arange(len(x), device=x.device)[:, None], places]
