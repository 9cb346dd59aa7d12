"""Notes to the user, on stderr so that stdout holds only results."""

import functools
import os
import re
import sys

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


note_once = functools.cache(note)  # for what a command may come upon several times
