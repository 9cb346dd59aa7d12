"""Has chat templates run by `renderer.py`, in a process whose time, memory and output are limited."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

MOST_SECONDS = 5  # of CPU time, which a busy machine does not use up
FREE_CHARACTERS = 1_000_000  # that any template may write
CHARACTERS_PER_BYTE = 20  # that it may write besides, for each byte of its source and variables


class TemplateFailed(Exception):
    """The template is not Jinja, or raised an error."""


class Overrun(Exception):
    """The template went past a limit."""


class Sandbox:
    """Its process starts when it is first needed, and again after a template has ended it."""

    _process: "subprocess.Popen[bytes] | None"

    def __init__(self) -> None:
        self._forget()
        self._is_refusing = False
        self._last_overrun = (0, "")  # a job's hash, and what it did. Each chat starts with the same probe
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def warm_up(self) -> None:
        """Start the process now, so that it gets ready while a model loads."""
        with self._lock:
            self._started()

    def run(self, source: str, variables: dict[str, Any] | None) -> str:
        """Return the template's text. With no variables, it is only compiled."""
        try:
            job = pickle.dumps((source, variables))
        except RecursionError:
            raise TemplateFailed("it nests too deeply") from None
        with self._lock:
            if self._is_refusing:
                raise Overrun("takes too much time")
            if hash(job) == self._last_overrun[0]:
                raise Overrun(self._last_overrun[1])
            outcome, text = self._ask((MOST_SECONDS, FREE_CHARACTERS + CHARACTERS_PER_BYTE * len(job), job))
            if outcome == "overrun":
                self._last_overrun = (hash(job), text)
                raise Overrun(text)
        if outcome == "error":
            raise TemplateFailed(text)
        return text

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Fail every job whose turn comes while the block runs."""
        self._is_refusing = True
        try:
            yield
        finally:
            self._is_refusing = False

    def _ask(self, question: object) -> tuple[str, str]:
        process = self._started()
        assert process.stdin and process.stdout
        try:
            pickle.dump(question, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self._stop()
            return "overrun", "takes too much time or memory"
        except BaseException:  # after Ctrl-C, its answer would be taken for the next question's
            self._stop()
            raise

    def _started(self) -> "subprocess.Popen[bytes]":
        if not self._process or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("renderer.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # which keeps Ctrl-C from it
            )
        return self._process

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
        self._process = None

    def _forget(self) -> None:
        self._process = None
        self._lock = threading.Lock()


SANDBOX = Sandbox()
