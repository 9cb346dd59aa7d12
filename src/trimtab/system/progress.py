"""Shows the progress of long work: one bar on a terminal, and an occasional line in a log."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import TYPE_CHECKING, TypeVar

from trimtab.system.terminal import is_first_rank, note, printable

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

LOG_EVERY_SECONDS = 15


class Steps:
    """The steps of one long command. Every loop inside them reports to the same bar."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._current = 0
        self._expected: Mapping[str, float] = {}
        self._started = time.monotonic()
        self._step_started = self._started
        self._bar: Progress | None = None
        self._share = 0.0  # of the bar, which never goes back

    def begin(self, name: str) -> None:
        self._current = self._names.index(name)
        self._step_started = time.monotonic()
        self.end_loop()

    def end_loop(self) -> None:
        if self._bar:
            self.draw("", 0, None)

    def expect(self, seconds: Mapping[str, float]) -> None:
        """Give each step's estimated time. Until then, only the running loop's time is known."""
        self._expected = seconds

    def describe(self, loop: str, loop_seconds_left: float | None) -> str:
        step = f"Step {self._current + 1}/{len(self._names)}, {self._names[self._current]}"
        if not self._expected:
            return f"{step}. {loop}{_time_left(loop_seconds_left)}"
        return f"{step}{_time_left(self._seconds_left(loop_seconds_left))} in all. {loop}"

    def draw(self, loop: str, loop_share: float, loop_seconds_left: float | None) -> None:
        if not self._bar:
            self._bar = _start_bar()
        if self._expected:
            elapsed = time.monotonic() - self._started
            share = elapsed / (elapsed + self._seconds_left(loop_seconds_left))
        else:
            share = (self._current + loop_share) / len(self._names)
        self._share = max(self._share, share)
        _update(self._bar, self.describe(loop, loop_seconds_left), self._share)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _seconds_left(self, in_loop: float | None) -> float:
        current, *later = (self._expected.get(name, 0) for name in self._names[self._current :])
        in_step = current - (time.monotonic() - self._step_started)
        return max(in_step, in_loop or 0, 1) + sum(later)


_steps: ContextVar[Steps | None] = ContextVar("steps", default=None)


@contextmanager
def overall(*names: str) -> Iterator[Steps]:
    """Yield the steps of a command, with the first one begun."""
    steps = Steps(names)
    token = _steps.set(steps)
    try:
        yield steps
    finally:
        _steps.reset(token)
        steps.close()


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, with a bar on a terminal and an occasional line in a log. Items with no length need a total."""
    if total is None:
        total = length_hint(items)
    if not _is_terminal():
        note(label)
        yield from counted(items, label, f"/{total:,}", total)
        return
    steps = _steps.get()
    bar = None if steps else _start_bar()
    started = time.monotonic()
    try:
        for done, item in enumerate(items):
            loop = f"{label}: {done:,}/{total:,}"
            share = done / max(total, 1)
            seconds_left = _extrapolate(started, done, total)
            if steps:
                steps.draw(loop, share, seconds_left)
            elif bar:
                _update(bar, loop + _time_left(seconds_left), share)
            yield item
    finally:
        if bar:
            bar.stop()
        elif steps:
            steps.end_loop()


def counted(items: Iterable[T], label: str, ending: str = "", total: int = 0) -> Iterator[T]:
    """Yield the items, with an occasional line if they take long. Given their `total`, it estimates the time left."""
    started = time.monotonic()
    logged = started
    for done, item in enumerate(items):
        if time.monotonic() - logged > LOG_EVERY_SECONDS:
            logged = time.monotonic()
            loop = f"{label}: {done:,}{ending}"
            seconds_left = _extrapolate(started, done, total)
            steps = _steps.get()
            note(steps.describe(loop, seconds_left) if steps else loop + _time_left(seconds_left))
        yield item


def numbered(label: str, most: int) -> Callable[[str], None]:
    """Return a function that announces each of up to `most` long jobs with its number."""
    count = 0

    def announce(what: str) -> None:
        nonlocal count
        count += 1
        note(f"{label} {count} of at most {max(most, count)}: {what}")

    return announce


def _extrapolate(started: float, done: int, total: int) -> float | None:
    if not 0 < done < total:
        return None
    return (time.monotonic() - started) * (total - done) / done


def _time_left(seconds: float | None) -> str:
    return "" if seconds is None else f", ~{math.ceil(seconds / 60):,} min left"


def _is_terminal() -> bool:
    from rich.console import Console  # slow to import

    return Console(stderr=True).is_terminal and is_first_rank()


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    text = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
    console = Console(stderr=True, soft_wrap=True)  # so that notes are not broken into lines
    bar = Progress(BarColumn(10), text, console=console, expand=True, transient=True, redirect_stdout=False)
    bar.add_task("", total=1)
    bar.start()
    return bar


def _update(bar: "Progress", description: str, share: float) -> None:
    bar.update(bar.task_ids[0], description=printable(description), completed=share)
