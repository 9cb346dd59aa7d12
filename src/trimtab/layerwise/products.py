"""Large matrix products. Those in float32 go through oneDNN, since MKL leaves AVX-512 unused on AMD's CPUs.

Statistics and corrections need only three digits, so their products are in bfloat16 where the device has it.
"""

from collections.abc import Callable

import torch

from trimtab.layerwise.devices import compute_dtype

FEWEST_PRODUCTS = 1 << 25  # for which it pays that oneDNN compiles a kernel for each new shape
GRAM_BLOCK = 256
FEWEST_PADDED = 32  # the rows of a product are a multiple of so many
SHAPE_BITS = 5  # and their count has only so many significant bits, which wastes 2% on average


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Do as torch's `linear`."""
    is_large = inputs.numel() * len(weight) >= FEWEST_PRODUCTS
    if is_large and _suits_onednn(inputs) and not weight.requires_grad and _has_avx512():
        # oneDNN takes a transpose as it is, is a thousand times slower on other strides, and ignores a bias's.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(_padded(inputs), weight, bias, "none", [], "")[: len(inputs)]
    if inputs.is_cpu and inputs.dtype == torch.bfloat16:
        return torch.nn.functional.linear(_padded(inputs), weight, bias)[: len(inputs)]
    return torch.nn.functional.linear(inputs, weight, bias)


def linear_each(inputs: torch.Tensor, weights: torch.Tensor, biases: torch.Tensor | None) -> torch.Tensor:
    """Do as `linear` for stacks: [count, tokens, in], [count, out, in] and [count, out]."""
    if len(inputs) == 1:
        return linear(inputs[0], weights[0], None if biases is None else biases[0])[None]
    return inputs @ weights.mT if biases is None else torch.baddbmm(biases[:, None], inputs, weights.mT)


def rough_dtype(device: torch.device, products: int) -> torch.dtype:
    """Return the precision of a statistic's or a correction's matrix product, of so many multiplications."""
    return compute_dtype(device, torch.bfloat16) if products >= FEWEST_PRODUCTS else torch.float32


def matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right` roughly, in `left`'s type, of two matrices or two stacks of as many."""
    if left.shape[:-2] == (1,):
        return matmul(left[0], right[0])[None]
    products = left.numel() * right.shape[-1]
    is_rough = left.dtype == torch.bfloat16 or rough_dtype(left.device, products) == torch.bfloat16
    dtype = torch.bfloat16 if is_rough else left.dtype
    if left.ndim == 2:
        return linear(left.to(dtype), right.to(dtype).T).to(left.dtype)
    if left.is_cpu and not is_rough and products // len(left) >= FEWEST_PRODUCTS:
        return torch.stack(list(map(matmul, left, right)))
    return (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def gram(rows: torch.Tensor) -> torch.Tensor:
    """Return X^T X in the type of X = `rows`, [..., tokens, width]. It is symmetric: a CPU multiplies half of it."""
    if rows.shape[:-2] == (1,):
        return gram(rows[0])[None]
    if rows.ndim > 2 or not rows.is_cpu:  # a GPU would gain less than the launches cost
        return rows.mT @ rows
    width = rows.shape[1]
    columns = rows.T.contiguous()
    result = rows.new_empty(width, width)
    step = max(GRAM_BLOCK, width // 8)
    for start in range(0, width, step):
        stop = start + step
        strip = linear(columns[start:stop], columns[:stop])
        result[start:stop, :stop] = strip
        result[:start, start:stop] = strip[:, :start].T
    return result


def transposed(matrices: torch.Tensor) -> torch.Tensor:
    """Return `matrices.mT`, contiguous. On a CPU, torch transposes three times as fast if it is given one at a time."""
    if not matrices.is_cpu:
        return matrices.mT.contiguous()
    result = matrices.new_empty(matrices.mT.shape)
    for target, matrix in zip(result, matrices, strict=True):
        target.copy_(matrix.T)
    return result


def packed_linear(weight: torch.Tensor, bias: torch.Tensor, rows: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return `linear` for many blocks of about `rows` inputs, with the matrix rearranged once for all of them."""
    if not rows or not _suits_onednn(weight):
        return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def _padded(rows: torch.Tensor) -> torch.Tensor:
    """Add rows of zeros, so that few shapes occur. Compiling for each expert's count of tokens takes a third longer."""
    step = max(FEWEST_PADDED, 1 << len(rows).bit_length() >> SHAPE_BITS)
    missing = -len(rows) % step
    if rows.ndim != 2 or not missing or not rows.is_contiguous():
        return rows
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0 and not tensor.requires_grad
    return is_plain and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
