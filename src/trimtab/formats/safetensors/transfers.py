"""Moves tensors to and from a GPU, and waits for it as seldom as can be."""

import torch


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Do as `tensor.to(device)`. From pinned memory, the copy only joins the GPU's queue."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Do as `.cpu()` for each, with one wait for all."""
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return copies
