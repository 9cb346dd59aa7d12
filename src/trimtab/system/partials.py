"""The hidden folders that hold unfinished work, and the clearing of those that a killed run left.

.OUT.trimtab-RANDOM.partial   scratch, locked while it is used
.OUT.KEY-RANK.partial         work that the same job resumes, likewise locked
.OUT.RANDOM.partial           the first release's scratch, which has no lock
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trimtab.system.locks import FOLDER_LOCK, Lock, lock_folder

SCRATCH = r"\..*\.trimtab-[0-9a-f]{12}\.partial"
UNLOCKED_CONTENT = r"unfinished|dense|spill-\w{8}"
KEEP = "keep"  # a file in resumable work that a failed gate left on purpose


@contextmanager
def scratch_folder(out: Path) -> Iterator[Path]:
    """Yield a new hidden folder beside `out`, and remove it afterwards. If this run is killed, the next one does."""
    clear_scratch(out.parent, re.escape(out.name))
    while True:
        with suppress(BlockingIOError):  # another run took the folder for a leftover before it was locked
            folder = _scratch_name(out)
            lock = lock_folder(folder, mode=0o700)
            break
    try:
        yield folder
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def resumable_folder(out: Path, key: str, rank: int) -> Path:
    return out.with_name(f".{out.name}.{key}-{rank}.partial")


def resumable_folders(out: Path) -> list[Path]:
    return _folders(out.parent, rf"\.{re.escape(out.name)}\.[0-9a-f]{{12}}-\d+\.partial")


def keep_work(folder: Path) -> None:
    """Let resumable work outlive a run whose gate did not pass."""
    (folder / KEEP).touch()


def scratch_folders(parent: Path, outs: str) -> list[Path]:
    """Return all the scratch in a folder. The first release's is known only by `outs`, a pattern of outputs' names."""
    found = _folders(parent, SCRATCH)
    for folder in _folders(parent, rf"\.(?:{outs})\.[a-z0-9_]{{8}}\.partial"):
        with suppress(OSError):
            if all(re.fullmatch(UNLOCKED_CONTENT, path.name) for path in folder.iterdir()):
                found.append(folder)
    return found


def clear_scratch(parent: Path, outs: str) -> None:
    for folder in scratch_folders(parent, outs):
        with suppress(OSError):  # such as another user's
            remove_scratch(folder)


def clear_resumable(out: Path) -> None:
    """Remove what killed runs left towards `out`."""
    for folder in resumable_folders(out):
        with suppress(OSError):
            if not (folder / KEEP).exists():
                remove_unless_locked(folder)


def remove_scratch(folder: Path) -> bool:
    """Remove scratch unless its run is alive, and say whether it did."""
    if re.fullmatch(SCRATCH, folder.name, re.DOTALL):
        return remove_unless_locked(folder)
    if _has_a_writer(folder):
        return False
    shutil.rmtree(folder)
    return True


def remove_unless_locked(path: Path) -> bool:
    """Remove a file or a folder unless a run holds it, and say whether it did."""
    is_folder = path.is_dir()
    try:
        lock = Lock(path / FOLDER_LOCK, create=True) if is_folder else Lock(path)
    except BlockingIOError:
        return False
    with lock:
        if lock.is_held and is_folder:
            discard(path, lock)
        elif lock.is_held:
            path.unlink()
    return lock.is_held


def discard(folder: Path, lock: Lock) -> None:
    """Remove a locked folder. It becomes scratch first, so that no run ever resumes from half of it."""
    doomed = folder.rename(_scratch_name(folder.with_name("removed")))
    lock.release()  # a network disk keeps a folder that has an open file
    shutil.rmtree(doomed, ignore_errors=True)


def _scratch_name(out: Path) -> Path:
    return out.with_name(f".{out.name[:50]}.trimtab-{os.urandom(6).hex()}.partial")  # within a name's 255 bytes


def _folders(parent: Path, pattern: str) -> list[Path]:
    matches = re.compile(pattern, re.DOTALL).fullmatch
    try:
        with os.scandir(parent) as entries:
            return [Path(one) for one in entries if matches(one.name) and one.is_dir(follow_symlinks=False)]
    except OSError:  # it is not there yet, or cannot be listed
        return []


def _has_a_writer(folder: Path) -> bool:
    """Look for the run of scratch that has no lock: a process with a file open in it, or a command for its output."""
    import psutil  # slow to import

    folder = folder.resolve()
    us = psutil.Process()
    out = folder.name[1:].rsplit(".", 2)[0]
    ours = [us, *us.parents()]
    for process in psutil.process_iter(["open_files", "cmdline", "cwd"]):
        if any(Path(file.path).is_relative_to(folder) for file in process.info["open_files"] or ()):
            return True
        words = {Path(part).name for word in process.info["cmdline"] or () for part in word.split("--out=")}
        names_itself = "export" in words and "--out" not in words and process.info["cwd"] == str(folder.parent)
        if "trimtab" in words and (out in words or names_itself) and process not in ours:
            return True
    return False
