"""Paths as users type them."""

import os
from pathlib import Path


def expanded(name: str | Path) -> Path:
    """With `~` as the home folder. `Path.expanduser` raises for a name like `~draft.txt`, which is no user's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
