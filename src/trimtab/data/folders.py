"""Lists the files of a data folder."""

import os
from collections import deque
from pathlib import Path

HIDDEN = (".", "~$")  # Excel keeps one of the second kind beside an open workbook


def list_files(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the files that are not hidden, relative to the folder, and a line for each entry that cannot be read.

    Links to folders are followed last, so a folder that can be reached in two ways is read once, under its own name.
    """
    files = list[Path]()
    problems = list[str]()
    waiting = deque([folder])
    seen = set[Path]()
    while waiting:
        current = waiting.popleft()
        real = current.resolve()
        if real in seen:
            continue
        seen.add(real)
        if current != folder and folder.resolve().is_relative_to(real):
            problems.append(f"{current} links to a folder that holds {folder} itself.")
            continue
        try:
            paths = sorted(path for path in current.iterdir() if not path.name.startswith(HIDDEN))
        except OSError as error:
            problems.append(f"{current} cannot be listed ({error.strerror}).")
            continue
        for path in paths:
            if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises where it may not look)
                problems.append(f"{path} links to nothing that can be read.")
            elif path.is_file():
                files.append(path.relative_to(folder))
            elif path.is_dir():
                (waiting.append if path.is_symlink() else waiting.appendleft)(path)
    return sorted(files), problems
