"""Saves each loop over the layers as it goes, so that a stopped run resumes."""

import math
import pickle
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from trimtab.errors import InputError
from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.system.progress import progress
from trimtab.system.terminal import note

T = TypeVar("T")

SAVING_SECONDS = 60  # between saves of a loop's states, which is about the most that a kill loses, besides a layer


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
    """A loop over layers that can resume. Iterate over it for the steps that remain, and `finish` each.

    Every step's result is saved. The states that it hands on are large, so they are saved in the background, at times,
    and when an error or Ctrl-C stops the loop.
    """

    def __init__(self, folder: Path, steps: Sequence[int], label: str, all_gather: Callable[[Any], list[Any]]) -> None:
        self._folder = folder
        self._steps = steps
        self._label = label
        self._all_gather = all_gather
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[int] | None = None
        self._saved_at = -math.inf
        self._unsaved: Mapping[str, ChunkedTensor] | None = None

        folder.mkdir(exist_ok=True)
        saved = {done for done in range(1, len(steps) + 1) if self._states_folder(done).exists()}
        self._done = max(saved.intersection(*self._all_gather(saved)), default=0)
        self._drop_states(but=self._done)

    def __iter__(self) -> Iterator[int]:
        if self._done:
            note(f"{self._label}: resuming after {self._done} of {len(self._steps)} layers")
        try:
            yield from progress(self.remaining, self._label) if self.remaining else ()
        finally:
            self._saver.shutdown()
            if self._unsaved is not None:
                with suppress(OSError, RuntimeError, MemoryError):  # the error that stopped the loop is the one to show
                    self._save_states(self._done, self._unsaved)

    @property
    def remaining(self) -> Sequence[int]:
        return self._steps[self._done :]

    @property
    def is_new(self) -> bool:
        return not self._done

    def finish(self, result: Any = None, **carried: ChunkedTensor) -> None:
        """Take a step's result, made of tensors and plain data, and the states that the next step starts from."""
        staged = self._folder / "staged"
        _save(result, staged)
        staged.replace(self._result_file(self._done))
        self._done += 1
        self._unsaved = carried

        is_due = not (carried and self.remaining) or time.monotonic() - self._saved_at > SAVING_SECONDS
        if not any(self._all_gather(is_due)):
            return
        self._wait_for_save()
        self._saving = self._saver.submit(self._save_states, self._done, carried)
        self._saved_at = time.monotonic()
        self._unsaved = None
        if not self.remaining:
            self._wait_for_save()

    def carried(self, name: str, like: ChunkedTensor) -> ChunkedTensor | None:
        """Return the tensor that the step before the first that remains stored under this name, if any."""
        files = [self._states_folder(self._done) / f"{name}.{number}" for number in range(len(like.chunks))]
        return like.like(upload(_load(file), like.chunks[0].device) for file in files) if files[0].exists() else None

    def keep(self, tensor: ChunkedTensor) -> None:
        """Store states of the step that is under way, to outlive the steps after it."""
        for number, chunk in enumerate(tensor.chunks):
            _save(chunk.in_place(), self._folder / f"{self._done}.kept.{number}")

    def kept(self, step: int, like: ChunkedTensor) -> ChunkedTensor:
        files = (self._folder / f"{self._steps.index(step)}.kept.{number}" for number in range(len(like.chunks)))
        return like.like(upload(_load(file), like.chunks[0].device) for file in files)

    def drop_kept(self) -> None:
        for file in self._folder.glob("*.kept.*"):
            file.unlink()

    def result(self, step: int) -> Any:
        return _load(self._result_file(self._steps.index(step)))

    def _save_states(self, done: int, carried: Mapping[str, ChunkedTensor]) -> int:
        staged = self._folder / "staged-states"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        for name, tensor in carried.items():
            for number, chunk in enumerate(tensor.chunks):
                _save(chunk.in_place(), staged / f"{name}.{number}")
        staged.replace(self._states_folder(done))
        return done

    def _wait_for_save(self) -> None:
        if self._saving:
            done = self._saving.result()
            self._all_gather(None)  # no rank lets the states before go until all have these
            self._drop_states(but=done)

    def _drop_states(self, but: int) -> None:
        for folder in set(self._folder.glob("*.states")) - {self._states_folder(but)}:
            shutil.rmtree(folder)

    def _states_folder(self, done: int) -> Path:
        return self._folder / f"{done}.states"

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
