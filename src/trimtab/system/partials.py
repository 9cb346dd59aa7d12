"""The hidden folders that hold unfinished work, and the clearing of those that a killed run left.

.OUT.trimtab-RANDOM.partial   scratch
.OUT.KEY-RANK.partial         work that the same job resumes
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trimtab.system.locks import folder_in_use, is_unused

SCRATCH = r"\..*\.trimtab-[0-9a-f]{12}\.partial"
KEEP = "keep"  # a file in resumable work that a failed gate left on purpose


@contextmanager
def scratch_folder(out: Path) -> Iterator[Path]:
    """Yield a new hidden folder beside `out`, and remove it afterwards. If this run is killed, the next one does."""
    clear_scratch(out.parent)
    folder = _scratch_name(out)
    try:
        with folder_in_use(folder, mode=0o700):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def scratch_folders(parent: Path) -> list[Path]:
    return _folders(parent, SCRATCH)


def clear_scratch(parent: Path) -> None:
    for folder in scratch_folders(parent):
        with suppress(OSError):  # such as another user's
            remove_unless_in_use(folder)


def resumable_folder(out: Path, key: str, rank: int) -> Path:
    return out.with_name(f".{out.name}.{key}-{rank}.partial")


def resumable_folders(out: Path) -> list[Path]:
    return _folders(out.parent, rf"\.{re.escape(out.name)}\.[0-9a-f]{{12}}-\d+\.partial")


def keep_work(folder: Path) -> None:
    """Let resumable work outlive a run whose gate did not pass."""
    (folder / KEEP).touch()


def clear_resumable(out: Path) -> None:
    """Remove what killed runs left towards `out`."""
    for folder in resumable_folders(out):
        with suppress(OSError):
            if not (folder / KEEP).exists():
                remove_unless_in_use(folder)


def turn_file(path: Path) -> Path:
    """Return the lock by which the runs that use a file take turns to add to it."""
    return path.with_name(f".{path.name}.lock")


def remove_unless_in_use(path: Path) -> bool:
    """Remove a file or a folder, and say whether it did."""
    with is_unused(path) as unused:
        if not unused:
            return False
        if not path.is_dir():
            turn_file(path).unlink(missing_ok=True)
            path.unlink()
            return True
        scratch = as_scratch(path)
    shutil.rmtree(scratch, ignore_errors=True)  # only now, since a network disk keeps a folder that has an open file
    return True


def as_scratch(folder: Path) -> Path:
    """Rename a folder before it is removed, so that no run ever resumes from half of it."""
    return folder.rename(_scratch_name(folder.with_name("removed")))


def _scratch_name(out: Path) -> Path:
    return out.with_name(f".{out.name[:50]}.trimtab-{os.urandom(6).hex()}.partial")  # within a name's 255 bytes


def _folders(parent: Path, pattern: str) -> list[Path]:
    matches = re.compile(pattern, re.DOTALL).fullmatch
    try:
        with os.scandir(parent) as entries:
            return [Path(entry) for entry in entries if matches(entry.name) and entry.is_dir(follow_symlinks=False)]
    except OSError:  # it is not there yet, or cannot be listed
        return []
