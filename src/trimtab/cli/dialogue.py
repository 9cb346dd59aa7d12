"""Answers as they are written, and the user's turns as they are typed."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from trimtab.system.terminal import note, printable


class Dialogue:
    def __init__(self, silent: bool) -> None:
        self._silent = silent
        self._line_is_open = False
        self._thought_is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_line()

    def think(self, text: str) -> None:
        """Show a piece of the reasoning on stderr, so that stdout holds only the answer."""
        if sys.stderr and not self._silent:
            self._thought_is_open = True
            print(printable(text), end="", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        self._close_thought()
        if not self._silent:
            encoding = sys.stdout.encoding or "utf-8"
            self._line_is_open = not text.endswith("\n")
            print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)

    def turns(self) -> Iterator[str]:
        """Yield lines until the input ends. Ctrl-C drops the line being typed."""
        if not sys.stdin:
            return
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        prompt = "> " if sys.stdin.isatty() and not self._silent else ""
        if prompt:
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` editing and history)
        while True:
            try:
                self._close_line()
                line = input(prompt)
                if line.strip():
                    yield line
            except KeyboardInterrupt:
                note("\nCtrl-D leaves.")
            except EOFError:
                self._line_is_open = bool(prompt)
                return

    def _close_thought(self) -> None:
        if self._thought_is_open:
            self._thought_is_open = False
            note("\n")

    def _close_line(self) -> None:
        self._close_thought()
        if self._line_is_open:
            self.say("\n")
