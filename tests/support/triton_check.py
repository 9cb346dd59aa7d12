"""Run as `interpret TYPE...` or `compile TYPE...`, with Triton on the path. Prints a JSON line for each type."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from trimtab.formats.packed.types import Affine
from trimtab.quantize import backends, gptq, gpu, gpu_kernel
from trimtab.quantize.block_types import BLOCK_TYPES

GROUPED = {"W3G128": Affine(torch.float16, 3, 128).block_type}  # with the widest sub-block of any format


def interpret(block_type):
    """Return whether the first-use check passes, and the loss of plain quantization over that of the C kernels."""
    backends.CHECKED_ROWS = gpu.ROWS - 5
    passes = backends.checked_triton(torch.device("cpu"), block_type) is gpu

    weights = torch.randn(1, 5, block_type.block, generator=torch.Generator().manual_seed(0))
    weights[0, 0] = 0
    losses = []
    for module in (gpu, backends.native):
        gptq.backend = lambda *_, module=module: module
        losses.append(float((gptq.quantize(weights, block_type, reach=0).decode() - weights).square().sum()))
    return {"passes": passes, "loss": losses[0] / losses[1]}


def compile_for_gpus(block_type):
    """Return the bytes of machine code of each kernel for each GPU."""
    sizes = {}
    for kernel in (gpu_kernel.fit_kernel, gpu_kernel.quantize_kernel):
        constants = gpu.constants(kernel, block_type)
        if "REACH" in kernel.arg_names:
            constants["REACH"] = 1
        signature = dict.fromkeys(kernel.arg_names, "*fp32") | {"row_count": "i32"}
        signature |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        for capability in (80, 90):
            compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            sizes[f"{kernel.__name__} sm_{capability}"] = len(compiled.asm["cubin"])
    return sizes


if __name__ == "__main__":
    work = {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]
    for name in sys.argv[2:]:
        print(json.dumps(work((BLOCK_TYPES | GROUPED)[name])))
