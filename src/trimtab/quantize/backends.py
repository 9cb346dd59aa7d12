"""Chooses what quantizes a sub-block: C on a CPU, Triton on a GPU, and the reference in torch where Triton fails."""

from functools import cache
from types import ModuleType

import torch

from trimtab.quantize import native
from trimtab.quantize import sub_blocks as reference
from trimtab.quantize.block_types import BlockType
from trimtab.quantize.sub_blocks import Affine, Metric, as_half
from trimtab.system.terminal import note

CHECKED_ROWS = 100
LEAST_AGREEMENT = 0.85  # of the rows. Rounding breaks a few ties otherwise


@cache
def backend(device: torch.device, block_type: BlockType) -> ModuleType:
    """Return a module with `fit` and `quantize`. A GPU's is first checked against the reference, on that GPU."""
    if block_type.holds_floats:  # which have no kernels
        return reference
    if device.type == "cpu":
        return native
    if device.type != "cuda":
        return reference
    return checked_triton(device, block_type)


def checked_triton(device: torch.device, block_type: BlockType) -> ModuleType:
    try:
        from trimtab.quantize import gpu

        agreement = _agreement(gpu, device, block_type)
    except Exception as error:  # Triton is missing, or cannot compile here, and has no one type of error for that
        note(f"Quantizing in plain torch, which is slower, because Triton failed: {type(error).__name__}.")
        return reference
    if agreement < LEAST_AGREEMENT:
        note("Quantizing in plain torch, which is slower, because Triton's kernel gave other results.")
        return reference
    return gpu


def _agreement(tested: ModuleType, device: torch.device, block_type: BlockType) -> float:
    """Return the share of a small random case's rows that it quantizes as the reference does."""
    inputs = block_type.sub_block
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(2, inputs, CHECKED_ROWS, generator=generator).to(device)
    factor = (0.2 * torch.randn(2, inputs, inputs, generator=generator).triu(1) + torch.eye(inputs)).to(device)
    metric = Metric.of(factor, block_type)
    fitted = reference.fit(weights, metric.importance, block_type)
    level = 0.7 * block_type.levels[-1] if block_type.levels else 1
    block = Affine(as_half(fitted.scale.abs() / level), as_half(fitted.offset / level))

    def decoded(module: ModuleType) -> torch.Tensor:
        values, chosen = module.quantize(weights, metric, block, block_type, 1)
        return values * chosen.scale + chosen.offset

    return float(torch.isclose(decoded(tested), decoded(reference), atol=5e-3).all(1).float().mean())
