"""Chooses the device that layers run on, and their precision."""

import os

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


def free_bytes(device: torch.device) -> int:
    """Return the bytes of memory that could still be taken, within a container's limit."""
    if device.type != "cuda":
        return free_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
