"""Progress and notes, on stderr so that stdout holds only results."""

import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")

LOG_EVERY_SECONDS = 15
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot steer the terminal."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def is_first_rank() -> bool:
    """Say whether this is the process that speaks for all under `torchrun`."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def note(message: str, *, from_any_rank: bool = False) -> None:
    if sys.stderr and (from_any_rank or is_first_rank()):
        print(printable(message), file=sys.stderr, flush=True)


def progress(steps: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield the steps, with a bar on a terminal and an occasional line in a log. Steps with no length need a total."""
    from rich.console import Console  # slow to import
    from rich.markup import escape
    from rich.progress import track

    console = Console(stderr=True)
    total = length_hint(steps) if total is None else total
    if console.is_terminal and is_first_rank():
        yield from track(steps, escape(printable(label)), total, console=console)
        return
    note(label)
    yield from counted(steps, label, f"/{total:,}", total)


def countdown(label: str, most: int) -> Callable[[str], None]:
    """Return a function that announces each of up to `most` long steps, with its number and the time that is left."""
    starts: list[float] = []

    def announce(what: str) -> None:
        starts.append(time.monotonic())
        done = len(starts) - 1
        minutes = math.ceil((starts[-1] - starts[0]) * max(most - done, 1) / max(done, 1) / 60)
        left = f", with up to about {minutes:,} min left" if done else ""
        note(f"{label} {done + 1} of at most {max(most, done + 1)}{left}: {what}")

    return announce


def counted(steps: Iterable[T], label: str, ending: str = "", total: int = 0) -> Iterator[T]:
    """Yield the steps, with an occasional line if they take long. Given their `total`, it estimates the time left."""
    started = logged = time.monotonic()
    for done, step in enumerate(steps):
        if time.monotonic() - logged > LOG_EVERY_SECONDS:
            logged = time.monotonic()
            minutes = math.ceil((logged - started) * (total - done) / max(done, 1) / 60)
            note(f"{label}: {done:,}{ending}" + (f", about {minutes:,} min left" if 0 < done < total else ""))
        yield step
