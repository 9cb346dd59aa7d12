"""Where the stream computes, and in which precision."""

import os

import torch

from trimtab.errors import InputError
from trimtab.machine import free_memory


def find_device(name: str) -> torch.device:
    """Under `torchrun`, "cuda" is this process's own GPU."""
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch finds no such GPU; use --device cpu, or install torch with CUDA.")
    return device


def compute_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """bfloat16 where the weights are stored so and the device multiplies it natively, and float32 elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native and stored == torch.bfloat16 else torch.float32


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """torch's, with no gradient. Its float32 product is MKL's, which leaves AVX-512 unused on AMD's CPUs."""
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() and not inputs.requires_grad
    has_choice = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if is_plain and has_choice and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return torch.nn.functional.linear(inputs.contiguous().to_mkldnn(), weight, bias).to_dense()
    return torch.nn.functional.linear(inputs, weight, bias)


def free_bytes(device: torch.device) -> int:
    """Memory that could still be taken, within a container's limit."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
