"""The arithmetic of a row-prefill graph, in forms that the GPU delegate takes whole and that survive float16.

For the delegate, no tensor has over four axes, the first is always 1, and only a second operand is ever broadcast.
"""

import math

import numpy as np

from trimtab.decider.litert.tflite import Array, Node

MASKED = 1e4
CHUNK = 64  # of the delta rule


def l2_norm(x: Node, epsilon: float) -> Node:
    """Return x / sqrt(sum(x^2) + epsilon). x is divided by its largest magnitude first, so that no sum overflows."""
    floor = math.sqrt(epsilon)
    largest = x.apply("ABS").reduce("REDUCE_MAX").pair("MAXIMUM", floor)
    scaled = x / largest
    small = (largest * 0 + floor) / largest
    return scaled * ((scaled * scaled).reduce("SUM") + small * small).apply("RSQRT")


def rms_norm(x: Node, weight: Array, epsilon: float) -> Node:
    return l2_norm(x, epsilon * x.shape[-1]) * (weight * math.sqrt(x.shape[-1]))


def silu(x: Node) -> Node:
    return x * x.apply("LOGISTIC")


def softplus(x: Node) -> Node:
    """Return log(1 + exp(x)), in a form whose exponential is never above 1."""
    return x.apply("RELU") + ((x.apply("ABS") * -1).apply("EXP") + 1).apply("LOG")


def attention_mask(valid: Node, window: int | None) -> Node:
    """Return the additive causal mask, [1, 1, L, L]. It is computed, as a stored one takes 16 MB at 2,048 tokens.

    A position is two small digits, which float16 holds exactly.
    """
    length = valid.shape[1]
    zeros = valid.reshape(1, 1, length, 1) * 0
    ones = np.ones((length, 1))
    digits = np.divmod(np.arange(length), 64)
    high, low = ((zeros + digit.reshape(1, 1, -1, 1)).linear(ones, -digit) for digit in digits)
    barred = (high * 64 + low).pair("MINIMUM", 0)
    if window and window < length:
        far, near = divmod(window - 1, 64)
        barred = barred + (((high - far) * 64 + (low - near)) * -1).pair("MINIMUM", 0)
    return (barred.pair("MAXIMUM", -1) + (valid.reshape(1, 1, 1, length) - 1)) * MASKED


def rope(x: Node, cos: Array, sin: Array) -> Node:
    """Apply rotary embeddings to x, [1, heads, L, width]. The tables are [L, the part of that width that turns]."""
    half = cos.shape[1] // 2
    rest = x.shape[3] - cos.shape[1]
    swapped = x.part(3, half, half).join(3, x.part(3, 0, half), *([x.part(3, 2 * half, rest)] if rest else []))
    padding = ((0, 0), (0, rest))
    cos = np.pad(cos, padding, constant_values=1)
    sin = np.pad(sin * np.repeat([-1, 1], half), padding)
    return x * cos[None, None] + swapped * sin[None, None]


def attend(query: Node, key: Node, value: Node, mask: Node) -> Node:
    """Attend over inputs of [1, heads, L, width]. Heads that share a key stand end to end, so no key is repeated."""
    _, heads, length, width = query.shape
    groups = key.shape[1]
    scores = (query.reshape(1, groups, -1, width) @ key.swap(2, 3)).reshape(1, heads, length, length)
    weights = (scores + mask).apply("SOFTMAX", beta=1.0)
    return (weights.reshape(1, groups, -1, length) @ value).reshape(1, heads, length, width)


def causal_convolution(x: Node, taps: Array) -> Node:
    """Convolve each channel of x, [1, 1, L, channels], with its taps, [channels, size]."""
    length = x.shape[2]
    size = taps.shape[1]
    padded = (x.part(2, 0, size - 1) * 0).join(2, x)
    first, *rest = (padded.part(2, shift, length) * taps[:, shift] for shift in range(size))
    return sum(rest, first)


def delta_rule(query: Node, key: Node, value: Node, decay: Node, beta: Node) -> Node:
    """Apply the gated delta rule by chunks (Yang et al., 2024, arXiv:2412.06464) to inputs of [1, heads, L, width].

    At each token S becomes exp(decay) S, and then S + beta key^T (value - key S). The output is query S.
    """
    _, heads, length, _ = query.shape
    size = math.gcd(length, CHUNK)
    query = query.reshape(1, -1, size, query.shape[3])
    key = key.reshape(1, -1, size, key.shape[3])
    value = value.reshape(1, -1, size, value.shape[3])
    decay = decay.reshape(1, -1, size, decay.shape[3])
    beta = beta.reshape(1, -1, size, beta.shape[3])
    lower = np.tri(size)[None, None]
    # Decays between two tokens are summed afresh: differences of running sums would cancel in float16.
    so_far = (decay.linear(np.ones((size, 1))) * lower.swapaxes(2, 3)).swap(2, 3)
    between = so_far.linear(np.tri(size, k=-1).T).apply("EXP") * lower
    from_start = so_far.reduce("SUM").apply("EXP")
    to_end = between.part(2, size - 1, 1).swap(2, 3)
    weighted = key * beta
    keys = key.swap(2, 3)
    inverse = _inverse_of_one_plus((weighted @ keys) * between)
    parts = inverse @ (value * beta), inverse @ (weighted * from_start), (query @ keys) * between
    by_head = [x.reshape(1, heads, length, -1) for x in (*parts, query * from_start, key * to_end, from_start)]
    outputs = list[Node]()
    state = None
    for first in range(0, length, size):
        written, erasing, within, reading, writing, faded = (x.part(2, first, size) for x in by_head)
        written = written - erasing @ state if state else written
        outputs.append(within @ written + reading @ state if state else within @ written)
        if first + size < length:
            added = writing.swap(2, 3) @ written
            state = state * faded.part(2, size - 1, 1) + added if state else added
    return outputs[0].join(2, *outputs[1:])


def _inverse_of_one_plus(matrix: Node) -> Node:
    """Invert the identity plus the strictly lower triangle, by merging blocks in pairs, which is exact and stable."""
    size = matrix.shape[3]
    row, column = np.indices((size, size))[:, None, None]
    inverse = matrix * -1.0 * ((row == column + 1) & (row % 2 == 1)) + (row == column)
    for block in (2**power for power in range(1, size.bit_length() - 1)):
        corner = (row // block == column // block + 1) & (row // block % 2 == 1)
        inverse = inverse - inverse @ (matrix * corner) @ inverse
    return inverse
