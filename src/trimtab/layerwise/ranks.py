"""Coordinates the processes of one `torchrun`. Without it there is one rank, and nothing here does anything."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from trimtab.errors import InputError

T = TypeVar("T")

PATIENCE = timedelta(days=7)  # the others wait while the first rank runs the gate; torchrun notices one that dies
COPIED_BYTES = 1 << 26  # of a file, at a time


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if launched() == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise InputError("Another rank stopped; see its message, and run the same command to resume.") from None
    finally:
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_main() -> bool:
    """Return whether this is the rank that writes the output."""
    return rank() == 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def launched() -> int:
    """Return what `count` will be, once the ranks have joined."""
    return int(os.environ.get("WORLD_SIZE", 1))


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum over ranks, which may overwrite the tensor."""
    if dist.is_initialized():
        tensor = tensor.contiguous()
        dist.all_reduce(tensor)
    return tensor


def as_on_main(tensor: torch.Tensor) -> torch.Tensor:
    """Do as `broadcast`, for a tensor, which it may overwrite."""
    if dist.is_initialized():
        tensor = tensor.contiguous()
        dist.broadcast(tensor, 0)
    return tensor


def own_part(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.tensor_split(count(), axis)[rank()]


def joined_parts(part: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """Undo `own_part`, for a tensor of this `length` along the axis."""
    if count() == 1:
        return part
    shape = list(part.shape)
    shape[axis] = length
    whole = part.new_zeros(shape)
    own_part(whole, axis).copy_(part)
    return all_reduce(whole)


def all_gather(value: T) -> list[T]:
    """Return each rank's value, in order, once all have called this."""
    values = [value] * count()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Return the first rank's value. Machines may round differently, and must still make the same choice."""
    return all_gather(value)[0]


def readable_here(path: Path, copy: Path) -> Path:
    """Return the first rank's file or folder, or on any other a `copy` of it, since machines need not share a disk."""
    inside = [file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()] if is_main() else []
    for name in broadcast(inside) or [Path()]:
        _share(path / name, copy / name)
    return path if is_main() else copy


def _share(file: Path, copy: Path) -> None:
    if is_main():
        with file.open("rb") as source:
            while count() > 1 and broadcast(source.read(COPIED_BYTES)):
                pass
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("wb") as target:
        while piece := broadcast(b""):
            target.write(piece)
