"""Chooses the device that layers run on, and their precision."""

import os

import torch

from trimtab.errors import InputError
from trimtab.layerwise import ranks
from trimtab.system.machine import free_memory
from trimtab.system.terminal import note_once


def find_device(name: str, needed_bytes: int = 0) -> torch.device:
    """Return the device of this name. Under `torchrun`, "cuda" is this process's own GPU.

    "auto" is that GPU if every process has one, with `needed_bytes` of memory.
    """
    own_gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if name == "auto":
        return own_gpu if _has_gpus(needed_bytes) else torch.device("cpu")
    device = own_gpu if name == "cuda" else torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch finds no such GPU; use --device cpu, or install torch with CUDA.")
    return device


def _has_gpus(needed_bytes: int) -> bool:
    """Every rank must answer alike, so they go by the GPUs' whole memory. A lone process goes by what is free."""
    if not torch.cuda.is_available():
        return False
    count = ranks.launched()
    if count > ranks.on_this_machine():
        note_once("Using the CPUs, since the other machines' GPUs are not known; --device cuda takes them.")
        return False
    if count > torch.cuda.device_count():
        note_once(f"Using the CPU: there are {count} processes, and only {torch.cuda.device_count()} GPUs.")
        return False
    gpus = [torch.device("cuda", index) for index in range(count)]
    memory = min(map(total_bytes, gpus)) if ranks.launched() > 1 else free_bytes(gpus[0])
    if memory < needed_bytes:
        note_once(f"Using the CPU: the GPU has {memory / 1e9:.1f} GB, and this needs about {needed_bytes / 1e9:.1f}.")
    return memory >= needed_bytes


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


def total_bytes(gpu: torch.device) -> int:
    """Return all of a GPU's memory. Unlike what is free, it is the same when a run resumes."""
    return torch.cuda.get_device_properties(gpu).total_memory


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
