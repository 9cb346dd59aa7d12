"""Moves tensors to a GPU without waiting for it."""

import torch


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Do as `tensor.to(device)`. From pinned memory, the copy only joins the GPU's queue."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
