"""Chooses the device that layers run on, their precision, and the quickest matrix product there."""

import os
from collections.abc import Callable

import torch

from trimtab.errors import InputError
from trimtab.system.machine import free_memory


def find_device(name: str) -> torch.device:
    """Return the device of this name. Under `torchrun`, "cuda" is this process's own GPU."""
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch finds no such GPU; use --device cpu, or install torch with CUDA.")
    return device


def compute_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """Return bfloat16 where the weights are stored so and the device multiplies it natively, and else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native and stored == torch.bfloat16 else torch.float32


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Do as torch's `linear`, but through oneDNN where that is quicker: MKL leaves AVX-512 unused on AMD's CPUs."""
    if _suits_onednn(inputs) and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return torch.nn.functional.linear(inputs.contiguous().to_mkldnn(), weight, bias).to_dense()
    return torch.nn.functional.linear(inputs, weight, bias)


def packed_linear(weight: torch.Tensor, bias: torch.Tensor, rows: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return `linear` for many blocks of about `rows` inputs, with the matrix rearranged once for all of them."""
    if not rows or not _suits_onednn(weight):
        return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def free_bytes(device: torch.device) -> int:
    """Return the bytes of memory that could still be taken, within a container's limit."""
    if device.type != "cuda":
        return free_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _suits_onednn(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0 and not tensor.requires_grad
    return is_plain and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
