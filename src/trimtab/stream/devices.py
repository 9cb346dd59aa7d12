"""Where the stream computes, and in which precision."""

import os
from pathlib import Path

import psutil
import torch

from trimtab.errors import InputError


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


def free_bytes(device: torch.device) -> int:
    """Memory that could still be taken, within a container's limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
