"""Locks between processes. The kernel drops a `flock` when its process dies, so a free lock means that nobody is left.

Whoever uses a file holds its lock, and whoever removes it takes the lock first. A folder's lock is a file inside it,
since a network disk locks only files.
"""

import errno
import fcntl
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

FOLDER_LOCK = "lock"
UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Lock:
    """Holds a file's lock until the end of a `with`, or until the last reference to it goes.

    A shared lock waits for an exclusive one to end. An exclusive one calls `on_wait` and waits, or without that raises
    BlockingIOError. On a disk that has no locks it goes on without one, and `is_held` is false.
    """

    def __init__(
        self, path: Path, *, shared: bool = False, create: bool = False, on_wait: Callable[[], object] | None = None
    ) -> None:
        flags = (os.O_RDONLY if shared else os.O_RDWR) | (os.O_CREAT | os.O_NOFOLLOW if create else 0)
        while True:
            descriptor = os.open(path, flags, 0o666)
            self._close = weakref.finalize(self, os.close, descriptor)
            try:
                self.is_held = _flock(descriptor, shared, on_wait)
                with suppress(FileNotFoundError):  # the last holder may have removed or replaced the file
                    if os.path.samestat(os.fstat(descriptor), path.stat()):
                        return
            except BaseException:
                self.release()
                raise
            self.release()

    def release(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lock_folder(folder: Path, *, shared: bool = False, mode: int = 0o777) -> Lock:
    """Make a folder if it is not there, and lock it."""
    while True:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir(mode)
        try:
            return Lock(folder / FOLDER_LOCK, shared=shared, create=True)
        except FileNotFoundError:  # it was removed between the two steps, unless it is a link to nothing
            if folder.is_symlink():
                raise


def _flock(descriptor: int, shared: bool, on_wait: Callable[[], object] | None) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not on_wait:
            raise
        on_wait()
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True
