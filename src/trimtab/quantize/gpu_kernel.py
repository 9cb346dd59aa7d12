"""The Triton kernel that does as `sub_blocks.py`. A program holds a tile of one sub-block, [inputs, rows], throughout.

A tile cannot be indexed, so an input is picked out of it by a mask and a sum. The arguments in capitals are the block
type's, and each type compiles a kernel of its own.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tensor

from trimtab.quantize import block_types, sub_blocks

FLOAT_LEVEL = tl.constexpr(sub_blocks.FLOAT_LEVEL)
LARGEST_HALF = tl.constexpr(float(block_types.LARGEST_HALF))
HUGE = tl.constexpr(3e38)
WORDS_AT_ONCE = tl.constexpr(128)
NONLINEAR_LEVELS = tl.constexpr(16)


@triton.jit
def _safe_inverse(x: Tensor) -> Tensor:
    is_invertible = tl.abs(x) > 1 / HUGE
    return tl.where(is_invertible, 1 / tl.where(is_invertible, x, 1.0), 0.0)


@triton.jit
def _nearest_integer(x: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    return tl.minimum(tl.maximum(tl.floor(x + 0.5), lowest), highest)


@triton.jit
def _as_half(x: Tensor) -> Tensor:
    return tl.minimum(tl.maximum(x, -LARGEST_HALF), LARGEST_HALF).to(tl.float16).to(tl.float32)


@triton.jit
def _input(tile: Tensor, index: Tensor) -> Tensor:
    """Return one input's entry in each row."""
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None] == index, tile, 0.0), 0)


@triton.jit
def _nearest_value(x: Tensor, table: Tensor, GRID: tl.constexpr, LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> Tensor:
    if GRID == "nonlinear":
        value = tl.full(x.shape, LOWEST, tl.float32)
        for level in tl.static_range(1, NONLINEAR_LEVELS):
            above = tl.load(table + level)
            value = tl.where(x >= (tl.load(table + level - 1) + above) / 2, above, value)
    else:
        value = _nearest_integer(x, LOWEST, HIGHEST)
    return value


@triton.jit
def _nearest_codeword(
    magnitudes: Tensor, importance: Tensor, start: Tensor, table: Tensor, WORDS: tl.constexpr, SIZE: tl.constexpr
) -> Tensor:
    """Return the number of each row's nearest codeword, for the inputs from `start`."""
    least_cost = tl.full([magnitudes.shape[1]], HUGE, tl.float32)
    nearest = tl.full([magnitudes.shape[1]], 0, tl.int32)
    for first_word in range(0, WORDS, WORDS_AT_ONCE):
        words = first_word + tl.arange(0, WORDS_AT_ONCE)
        costs = tl.full([magnitudes.shape[1], WORDS_AT_ONCE], 0, tl.float32)
        for place in tl.static_range(SIZE):
            errors = _input(magnitudes, start + place)[:, None] - tl.load(table + words * SIZE + place)[None, :]
            costs += tl.load(importance + start + place) * errors * errors
        cost, word = tl.min(costs, 1, return_indices=True)
        nearest = tl.where(cost < least_cost, first_word + word, nearest)
        least_cost = tl.minimum(cost, least_cost)
    return nearest


@triton.jit
def _nearest_codewords(
    x: Tensor,
    importance: Tensor,
    start: Tensor,
    table: Tensor,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    SIZE: tl.constexpr,
    PARITY: tl.constexpr,
) -> Tensor:
    """Return a tile with the values of the WIDTH inputs from `start`. Odd parity flips the sign that costs least."""
    inputs = tl.arange(0, x.shape[0])[:, None]
    is_negative = x < 0
    if PARITY:
        in_group = (inputs >= start) & (inputs < start + WIDTH)
        is_odd = tl.sum((in_group & is_negative).to(tl.int32), 0) % 2 == 1
        cheapest = tl.argmin(tl.where(in_group, tl.abs(x) * tl.load(importance + inputs), HUGE), 0)
        is_negative ^= is_odd[None, :] & (inputs == cheapest[None, :])
    signs = tl.where(is_negative, -1.0, 1.0)

    magnitudes = tl.full(x.shape, 0, tl.float32)
    for offset in tl.static_range(0, WIDTH, SIZE):
        word = _nearest_codeword(x * signs, importance, start + offset, table, WORDS, SIZE)
        place = inputs - start - offset
        magnitudes += tl.load(table + word[None, :] * SIZE + place, mask=(place >= 0) & (place < SIZE), other=0.0)
    return magnitudes * signs


@triton.jit
def _fit_lattice(x: Tensor, importance: Tensor, RMS: tl.constexpr, HIGHEST: tl.constexpr) -> Tensor:
    costs = importance + tl.sum(importance) / x.shape[0]
    scale = tl.sqrt(tl.sum(costs * x * x, 0) / tl.sum(costs)) / RMS
    reaching = tl.max(tl.abs(x), 0) / HIGHEST
    return (scale + tl.maximum(reaching, scale)) / 2


@triton.jit
def _fit_symmetric(
    x: Tensor,
    importance: Tensor,
    ends: Tensor,
    table: Tensor,
    ENDS: tl.constexpr,
    GRID: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
) -> Tensor:
    low = tl.min(x, 0)
    high = tl.max(x, 0)
    peak = tl.where(-low > high, low, high)
    unit = x * _safe_inverse(peak)[None, :]
    best_scale = tl.full(peak.shape, 0, tl.float32)
    best_gain = tl.full(peak.shape, -1, tl.float32)
    for attempt in range(ENDS):
        values = _nearest_value(unit * tl.load(ends + attempt), table, GRID, LOWEST, HIGHEST)
        overlap = tl.sum(importance * values * unit, 0)
        scale = overlap * _safe_inverse(tl.sum(importance * values * values, 0))
        best_scale = tl.where(scale * overlap > best_gain, scale, best_scale)
        best_gain = tl.maximum(scale * overlap, best_gain)
    return best_scale * peak


@triton.jit
def _fit_affine(
    x: Tensor, importance: Tensor, ends: Tensor, ENDS: tl.constexpr, HIGHEST: tl.constexpr
) -> tuple[Tensor, Tensor]:
    costs = importance / tl.sum(importance)
    low = tl.minimum(tl.min(x, 0), 0.0)
    mean = tl.sum(costs * x, 0)
    unit = (x - low[None, :]) * _safe_inverse(tl.max(x, 0) - low)[None, :]
    best_scale = tl.full(low.shape, 0, tl.float32)
    best_offset = tl.full(low.shape, 0, tl.float32)
    best_gain = tl.full(low.shape, -1, tl.float32)
    for attempt in range(ENDS):
        below = tl.load(ends + 2 * attempt)
        above = tl.load(ends + 2 * attempt + 1)
        values = _nearest_integer(unit * (HIGHEST + below + above) - below, 0, HIGHEST)
        covariance = tl.sum(costs * values * (x - mean[None, :]), 0)
        centre = tl.sum(costs * values, 0)
        scale = covariance / tl.maximum(tl.sum(costs * values * values, 0) - centre * centre, 1e-4)
        wins = scale * covariance > best_gain
        best_scale = tl.where(wins, scale, best_scale)
        best_offset = tl.where(wins, mean - scale * centre, best_offset)
        best_gain = tl.maximum(scale * covariance, best_gain)
    return best_scale, best_offset


@triton.jit
def fit_kernel(
    weights: Tensor,
    importance: Tensor,
    scales: Tensor,
    offsets: Tensor,
    table: Tensor,
    ends: Tensor,
    row_count: Tensor,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    GRID: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    RMS: tl.constexpr,
    ENDS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = rows < row_count
    inputs = matrix * INPUTS + tl.arange(0, INPUTS)[:, None]
    x = tl.load(weights + inputs * row_count + rows[None, :], mask=is_row[None, :], other=0.0)
    costs = tl.load(importance + inputs)

    offset = tl.full([ROWS], 0, tl.float32)
    if GRID == "lattice":
        scale = _fit_lattice(x, costs, RMS, HIGHEST)
    elif GRID == "affine":
        scale, offset = _fit_affine(x, costs, ends, ENDS, HIGHEST)
    else:
        scale = _fit_symmetric(x, costs, ends, table, ENDS, GRID, LOWEST, HIGHEST)
    tl.store(scales + matrix * row_count + rows, scale, mask=is_row)
    tl.store(offsets + matrix * row_count + rows, offset, mask=is_row)


@triton.jit
def _candidate(
    fitted_scale: Tensor,
    offset: Tensor,
    block_scale: Tensor,
    block_min: Tensor,
    nudge: Tensor,
    REACH: tl.constexpr,
    GRID: tl.constexpr,
    HIGHEST: tl.constexpr,
    LEVELS: tl.constexpr,
    FIRST_LEVEL: tl.constexpr,
    LEVEL_STEP: tl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Return the storable scale and offset that are `nudge` levels from the fitted ones."""
    if LEVELS:
        level = (fitted_scale * _safe_inverse(block_scale) - FIRST_LEVEL) / LEVEL_STEP
        level = _nearest_integer(level, REACH, LEVELS - 1 - REACH)
        scale = block_scale * (FIRST_LEVEL + LEVEL_STEP * (level + nudge))
        if GRID == "affine":
            offset += (fitted_scale - scale) * HIGHEST / 2  # which keeps the middle of the range
            offset = block_min * _nearest_integer(offset * _safe_inverse(block_min), 0, LEVELS - 1)
    else:
        scale = _as_half(fitted_scale * (1 + nudge * FLOAT_LEVEL))
        offset = _as_half(offset * (1 + nudge * FLOAT_LEVEL))
    return scale, offset


@triton.jit
def quantize_kernel(
    weights: Tensor,
    importance: Tensor,
    factor: Tensor,
    feedback: Tensor,
    block_scales: Tensor,
    block_mins: Tensor,
    scales: Tensor,
    offsets: Tensor,
    values: Tensor,
    table: Tensor,
    row_count: Tensor,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    GRID: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    SIZE: tl.constexpr,
    PARITY: tl.constexpr,
    LEVELS: tl.constexpr,
    FIRST_LEVEL: tl.constexpr,
    LEVEL_STEP: tl.constexpr,
) -> None:
    """`scales` and `offsets` come with the fitted ones, and leave with the chosen."""
    matrix = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = rows < row_count
    inputs = tl.arange(0, INPUTS)[:, None]
    in_tile = (matrix * INPUTS + inputs) * row_count + rows[None, :]
    by_row = matrix * row_count + rows
    importance += matrix * INPUTS
    factor += matrix * INPUTS * INPUTS
    feedback += matrix * INPUTS * INPUTS
    x = tl.load(weights + in_tile, mask=is_row[None, :], other=0.0)
    fitted_scale = tl.load(scales + by_row, mask=is_row, other=0.0)
    fitted_offset = tl.load(offsets + by_row, mask=is_row, other=0.0)
    block_scale = tl.load(block_scales + by_row, mask=is_row, other=0.0)
    block_min = tl.load(block_mins + by_row, mask=is_row, other=0.0)

    least_loss = tl.full([ROWS], 0, tl.float32)
    best_scale = fitted_scale
    best_offset = fitted_offset
    best_values = x
    for attempt in range(2 * REACH + 1):
        nudge = tl.where(attempt % 2 == 1, 1, -1) * ((attempt + 1) // 2)
        scale, offset = _candidate(
            fitted_scale,
            fitted_offset,
            block_scale,
            block_min,
            nudge,
            REACH,
            GRID,
            HIGHEST,
            LEVELS,
            FIRST_LEVEL,
            LEVEL_STEP,
        )
        inverse = _safe_inverse(scale)[None, :]
        centred = x - offset[None, :]
        targets = centred  # and then also aimed to cancel the errors so far
        chosen = tl.full(x.shape, 0, tl.float32)
        weighted_errors = tl.full(x.shape, 0, tl.float32)
        for start in range(0, INPUTS, WIDTH):
            if GRID == "lattice":
                nearest = _nearest_codewords(targets * inverse, importance, start, table, WIDTH, WORDS, SIZE, PARITY)
            else:
                nearest = _nearest_value(_input(targets * inverse, start), table, GRID, LOWEST, HIGHEST)[None, :]
            chosen = tl.where((inputs >= start) & (inputs < start + WIDTH), nearest, chosen)
            for place in tl.static_range(WIDTH):
                error = _input(centred - chosen * scale[None, :], start + place)[None, :]
                targets += tl.load(feedback + inputs * INPUTS + start + place) * error
                weighted_errors += tl.load(factor + (start + place) * INPUTS + inputs) * error

        loss = tl.sum(weighted_errors * weighted_errors, 0)
        wins = (loss < least_loss) | (attempt == 0)
        least_loss = tl.where(wins, loss, least_loss)
        best_scale = tl.where(wins, scale, best_scale)
        best_offset = tl.where(wins, offset, best_offset)
        best_values = tl.where(wins[None, :], chosen, best_values)

    tl.store(values + in_tile, best_values, mask=is_row[None, :])
    tl.store(scales + by_row, best_scale, mask=is_row)
    tl.store(offsets + by_row, best_offset, mask=is_row)
