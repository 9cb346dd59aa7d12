"""Quantizes matrices to a block type, with GPTQ's error feedback (Frantar et al., 2022).

With H the Hessian of a matrix's inputs, the aim is the least tr((W - Q) H (W - Q)^T). Writing H = R R^T with R upper
triangular makes that a sum of squares, each of which involves only the inputs up to its own. So inputs are quantized in
order, each aimed to cancel the error of those before it. This is GPTQ in the form of LDLQ (Chee et al., 2023), which
needs no inverse of H.

Sub-blocks go in the order of their inputs' size, and each gets its scale only when its turn comes, so that the scale
fits the corrected weights. Several scales are tried side by side, and each row keeps the one that ends best. All rows
of all matrices in a batch share every step. Inside, weights are [matrices, inputs, rows].
"""

import torch

from trimtab.layerwise.cholesky import cholesky
from trimtab.layerwise.products import matmul, transposed
from trimtab.quantize.backends import backend
from trimtab.quantize.block_types import BlockType, QuantizedBlocks, spread
from trimtab.quantize.grids import safe_inverse
from trimtab.quantize.sub_blocks import Affine, Metric, as_half, take, upper_inverse

PANEL = 128  # inputs, which get the errors of all before them in one large product
HEADROOM = 1.08  # of a block's scale, because error feedback makes the later weights a little larger


def quantize(
    weights: torch.Tensor, block_type: BlockType, hessian: torch.Tensor | None = None, reach: int = 1
) -> QuantizedBlocks:
    """Quantize `weights`, [matrices, rows, inputs], for their damped `hessian`, [matrices, inputs, inputs], if any.

    Each sub-block tries the stored scales up to `reach` levels from its fitted one.
    """
    if hessian is None:
        return _quantize_without_feedback(transposed(weights), block_type, reach)
    return Gptq(hessian, block_type, reach).quantize(weights)


class Gptq:
    """Factorizes Hessians once, for any number of rows."""

    def __init__(self, hessian: torch.Tensor, block_type: BlockType, reach: int) -> None:
        self._block_type = block_type
        self._reach = reach
        self._hessian = hessian / hessian.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]  # so that no loss underflows
        self._order = _input_order(self._hessian.diagonal(dim1=1, dim2=2), block_type)
        self._factor = upper_factor(self._hessian, self._order)
        triangles = diagonal_blocks(self._factor, block_type.sub_block)
        self._inverses = upper_inverse(triangles)
        self._metrics = Metric.of(triangles, block_type).unstacked()

    def quantize(self, weights: torch.Tensor) -> QuantizedBlocks:
        block_type = self._block_type
        size = block_type.sub_block
        weights = transposed(weights)
        inverse_order = self._order.argsort(1)
        sub_block_order = self._order[:, ::size] // size

        importance = take(self._factor.diagonal(dim1=1, dim2=2).square()[..., None], inverse_order)
        blocks = _fit_blocks(weights, importance, block_type)
        enclosing = blocks.take(sub_block_order // (block_type.block // size))

        errors = take(weights, self._order)
        values, sub_blocks = self._sweep(errors, enclosing)
        sub_blocks = sub_blocks.take(sub_block_order.argsort(1))
        quantized = _as_stored(take(values, inverse_order), sub_blocks, blocks, block_type)
        if block_type.holds_floats:
            return quantized
        return _refit_block_scales(quantized, take(errors, inverse_order), self._hessian, block_type)

    def _sweep(self, errors: torch.Tensor, enclosing: Affine) -> tuple[torch.Tensor, Affine]:
        """Return the values and the sub-blocks' scales. `errors` starts as the ordered weights."""
        block_type = self._block_type
        size = block_type.sub_block
        factor = self._factor
        kernels = backend(errors.device, block_type)
        values = torch.empty_like(errors)
        sub_blocks = Affine(torch.empty_like(enclosing.scale), torch.empty_like(enclosing.scale))
        for index, (inverse, metric) in enumerate(zip(self._inverses, self._metrics, strict=True)):
            span = slice(index * size, (index + 1) * size)
            if span.start % PANEL == 0:
                panel = span.start
                from_earlier_panels = matmul(factor[:, :panel, panel : panel + PANEL].mT, errors[:, :panel])
            within_panel = factor[:, panel : span.start, span].mT @ errors[:, panel : span.start]
            earlier_errors = within_panel.add_(from_earlier_panels[:, span.start - panel : span.stop - panel])

            target = errors[:, span] + inverse.mT @ earlier_errors
            values[:, span], chosen = kernels.quantize(target, metric, enclosing.at(index), block_type, self._reach)
            errors[:, span] -= values[:, span] * chosen.scale + chosen.offset
            sub_blocks.at(index).scale.copy_(chosen.scale)
            sub_blocks.at(index).offset.copy_(chosen.offset)
        return values, sub_blocks


def upper_factor(hessian: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Return the upper triangular R with R R^T = H in this `order`: Cholesky's factor of H reversed, reversed."""
    backwards = order.flip(1)
    reversed_hessian = take(hessian, backwards).gather(2, backwards[:, None].expand(hessian.shape))
    lower = cholesky(reversed_hessian)
    del reversed_hessian
    return lower.flip(1, 2)


def _quantize_without_feedback(weights: torch.Tensor, block_type: BlockType, reach: int) -> QuantizedBlocks:
    """Sub-blocks are then independent, so they are all quantized at once, as more rows."""
    matrices, inputs, _ = weights.shape
    size = block_type.sub_block
    count = inputs // size

    def for_each_sub_block(by_block: torch.Tensor) -> torch.Tensor:
        return by_block.repeat_interleave(block_type.block // size, 1).flatten(1)[:, None]

    blocks = _fit_blocks(weights, torch.ones_like(weights[..., :1]), block_type)
    enclosing = Affine(for_each_sub_block(blocks.scale), for_each_sub_block(blocks.offset))
    side_by_side = weights.unflatten(1, (count, size)).transpose(1, 2).flatten(2)
    metric = Metric(torch.ones_like(side_by_side[..., :1]))
    values, chosen = backend(weights.device, block_type).quantize(side_by_side, metric, enclosing, block_type, reach)

    values = values.unflatten(2, (count, -1)).transpose(1, 2).flatten(1, 2)
    sub_blocks = Affine(chosen.scale.view(matrices, count, -1), chosen.offset.view(matrices, count, -1))
    return _as_stored(values, sub_blocks, blocks, block_type)


def diagonal_blocks(factor: torch.Tensor, size: int) -> torch.Tensor:
    """Return [blocks, matrices, size, size]."""
    tiles = factor.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return tiles.diagonal(dim1=1, dim2=3).movedim(3, 0).contiguous()


def _input_order(energy: torch.Tensor, block_type: BlockType) -> torch.Tensor:
    """Return [matrices, inputs]: sub-blocks by falling energy, and inside each its groups likewise."""
    width = block_type.grid.width
    groups = energy.unflatten(1, (-1, block_type.sub_block // width, width)).sum(3)
    outer = groups.sum(2).argsort(dim=1, descending=True, stable=True)
    inner = take(groups, outer).argsort(dim=2, descending=True, stable=True)
    starts = outer[..., None] * block_type.sub_block + inner * width
    return (starts[..., None] + torch.arange(width, device=energy.device)).flatten(1)


def _fit_blocks(weights: torch.Tensor, importance: torch.Tensor, block_type: BlockType) -> Affine:
    """Return each block's scale and min, under which the sub-blocks' integers reach a little past their needs."""
    matrices, inputs, rows = weights.shape
    if not block_type.levels:  # each is then chosen in its turn
        ones = weights.new_ones(matrices, inputs // block_type.block, rows)
        return Affine(ones, ones)

    top = block_type.levels[-1] / HEADROOM
    block_scales = []
    block_mins = []
    for start in range(0, inputs, block_type.block):
        span = slice(start, start + block_type.block)
        sub_blocks = weights[:, span].reshape(-1, block_type.sub_block, rows)
        costs = importance[:, span].reshape(-1, block_type.sub_block, 1)
        scales, offsets = backend(weights.device, block_type).fit(sub_blocks, costs, block_type)
        block_scales.append(scales.view(matrices, -1, rows).abs().amax(1, keepdim=True) / top)
        block_mins.append(offsets.view(matrices, -1, rows).amin(1, keepdim=True).clamp_(max=0) / top)
    return Affine(as_half(torch.cat(block_scales, 1), block_type.stored_times), as_half(torch.cat(block_mins, 1)))


def _as_stored(values: torch.Tensor, sub_blocks: Affine, blocks: Affine, block_type: BlockType) -> QuantizedBlocks:
    if not block_type.levels:  # a block is then its one sub-block, and `blocks` is all ones
        return QuantizedBlocks(values, blocks.scale, blocks.offset, sub_blocks.scale, sub_blocks.offset)
    sub_scales = spread(safe_inverse(blocks.scale), sub_blocks.scale).round_().clamp_(min=block_type.levels.start)
    sub_mins = spread(safe_inverse(blocks.offset), sub_blocks.offset).round_()
    return QuantizedBlocks(values, sub_scales, sub_mins, blocks.scale, blocks.offset)


def _refit_block_scales(
    quantized: QuantizedBlocks, errors: torch.Tensor, hessian: torch.Tensor, block_type: BlockType
) -> QuantizedBlocks:
    """Give each block in turn the scale with the least loss, with all the integers as they are."""
    all_integers = spread(quantized.sub_scales, quantized.values)
    for index in range(quantized.block_scale.shape[1]):
        span = slice(index * block_type.block, (index + 1) * block_type.block)
        scale = quantized.block_scale[:, index : index + 1]
        integers = all_integers[:, span]
        slope = (integers * matmul(hessian[:, span], errors)).sum(1, keepdim=True)
        curvature = (integers * matmul(hessian[:, span, span], integers)).sum(1, keepdim=True)
        better = as_half(scale + slope * safe_inverse(curvature), block_type.stored_times)
        errors[:, span].addcmul_(integers, scale - better)
        scale.copy_(better)
    return quantized
