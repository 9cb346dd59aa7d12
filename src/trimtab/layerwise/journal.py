"""Saves each loop over the layers as it goes, so that a killed run resumes from its last finished layer."""

import pickle
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from trimtab.errors import InputError
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.system.progress import progress
from trimtab.system.terminal import note

T = TypeVar("T")


@dataclass(frozen=True)
class Journal:
    folder: Path
    together: bool = True  # whether all ranks run the same loops

    def loop(self, name: str, steps: Sequence[int], label: str) -> "LayerLoop":
        return LayerLoop(self.folder / name, steps, label, self.all_gather)

    def save(self, name: str, result: Any) -> None:
        """Store tensors and plain data, in place of any under that name."""
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        _save(result, folder / "staged")
        (folder / "staged").replace(folder / "0.result")

    def load(self, name: str, *, mapped: bool = False) -> Any:
        """Return what was saved under the name, or None. `mapped` tensors stay on disk until they are used."""
        path = self.folder / name / "0.result"
        return _load(path, mapped) if path.exists() else None

    def all_gather(self, value: T) -> list[T]:
        """Return the value of each rank that runs these loops."""
        return ranks.all_gather(value) if self.together else [value]

    def forget(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)


class LayerLoop:
    """A loop over layers that can resume. Iterate over it for the steps that remain, and `finish` each."""

    def __init__(self, folder: Path, steps: Sequence[int], label: str, all_gather: Callable[[Any], list[Any]]) -> None:
        self._folder = folder
        self._steps = steps
        self._label = label
        self._all_gather = all_gather
        folder.mkdir(exist_ok=True)
        finished = [number for number in range(len(steps)) if self._result_file(number).exists()]
        self._done = min(self._all_gather(len(finished)))
        for number in reversed(finished[self._done :]):  # this rank was ahead of another
            self._result_file(number).unlink()

    def __iter__(self) -> Iterator[int]:
        if self._done:
            note(f"{self._label}: resuming after {self._done} of {len(self._steps)} layers")
        return progress(self.remaining, self._label) if self.remaining else iter(())

    @property
    def remaining(self) -> Sequence[int]:
        return self._steps[self._done :]

    @property
    def is_new(self) -> bool:
        return not self._done

    def finish(self, result: Any = None, **carried: ChunkedTensor) -> None:
        """Store a step's result, made of tensors and plain data, and the states that the next step starts from."""
        folder = self._folder / str(self._done)
        folder.mkdir(exist_ok=True)
        for name, tensor in carried.items():
            for number, chunk in enumerate(tensor):
                _save(chunk, folder / f"{name}.{number}")
        _save(result, folder / "result")
        (folder / "result").replace(self._result_file(self._done))
        self._all_gather(None)  # no rank lets the step before go until all have this one
        shutil.rmtree(self._folder / str(self._done - 1), ignore_errors=True)
        self._done += 1

    def carried(self, name: str, like: ChunkedTensor) -> ChunkedTensor | None:
        """Return the tensor that the last finished step stored under this name, if any."""
        files = [self._folder / str(self._done - 1) / f"{name}.{number}" for number in range(len(like.chunks))]
        return like.like(_load(file).to(like.chunks[0].device) for file in files) if files[0].exists() else None

    def keep(self, tensor: ChunkedTensor) -> None:
        """Store states of the step that is under way, to outlive the steps after it."""
        for number, chunk in enumerate(tensor):
            _save(chunk, self._folder / f"{self._done}.kept.{number}")

    def kept(self, step: int, like: ChunkedTensor) -> ChunkedTensor:
        files = (self._folder / f"{self._steps.index(step)}.kept.{number}" for number in range(len(like.chunks)))
        return like.like(_load(file).to(like.chunks[0].device) for file in files)

    def result(self, step: int) -> Any:
        return _load(self._result_file(self._steps.index(step)))

    def _result_file(self, number: int) -> Path:
        return self._folder / f"{number}.result"


def _save(value: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # torch covers a full disk's error with one of its own
        raise error.__context__ or error from None


def _load(path: Path, mapped: bool = False) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (RuntimeError, EOFError, FileNotFoundError, pickle.UnpicklingError):
        raise InputError(f"{path} is damaged, as by a power cut, so the run cannot resume.") from None
