"""Marks what a run is using, so that no other run clears it away, and lets runs take turns.

A mark is a shared `flock`, which `filelock` does not offer. The kernel drops it when its process dies, so what has no
mark has no user. A folder's mark is on a file inside it, since a network disk locks only files.
"""

import errno
import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from trimtab.errors import InputError
from trimtab.system.terminal import note

FOLDER_MARK = "lock"
UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class InUse:
    """Marks a file until the end of a `with`, or until the last reference to this goes."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        flags = os.O_RDONLY
        if create:
            flags |= os.O_CREAT | os.O_NOFOLLOW
        while True:
            self._descriptor = os.open(path, flags, 0o666)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            _flock(self._descriptor, fcntl.LOCK_SH)
            if _is_still_at(self._descriptor, path):
                return
            self.release()

    def release(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def folder_in_use(folder: Path, mode: int = 0o777) -> InUse:
    """Make a folder if it is not there, and mark it."""
    while True:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir(mode)
        try:
            return InUse(folder / FOLDER_MARK, create=True)
        except FileNotFoundError:  # it was removed between the two steps, unless it is a link to nothing
            if folder.is_symlink():
                raise


@contextmanager
def is_unused(path: Path) -> Iterator[bool]:
    """Yield whether a file or a folder surely has no mark. If so, it gets none until the end of the `with`."""
    flags = os.O_RDWR
    if path.is_dir():
        path = path / FOLDER_MARK
        flags |= os.O_CREAT | os.O_NOFOLLOW
    descriptor = os.open(path, flags, 0o666)
    try:
        yield _flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) and _is_still_at(descriptor, path)
    finally:
        os.close(descriptor)


@contextmanager
def exclusive(lock_file: Path, if_taken: str | InputError) -> Iterator[None]:
    """Hold a lock that one run has at a time. If another has it, say a message and wait, or raise an error."""
    from filelock import FileLock, Timeout  # slow to import

    lock = FileLock(lock_file, fallback_to_soft=False)  # a soft lock would outlive a killed run
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if isinstance(if_taken, InputError):
            raise if_taken from None
        note(if_taken)
        lock.acquire()
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    try:
        yield
    finally:
        lock.release()


def _flock(descriptor: int, operation: int) -> bool:
    """Return False if the lock is taken, or the disk has no locks."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if not isinstance(error, BlockingIOError) and error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def _is_still_at(descriptor: int, path: Path) -> bool:
    """Whoever had the lock last may have removed or replaced the file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
