"""The errors that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class InputError(Exception):
    """The input is bad. The message is one line that names the cause and the cure."""


class CheckFailed(InputError):
    """The input was sound, and a check that the user asked for found a difference."""


class TooLong(InputError):
    """The text does not fit the context."""


class MissingExtra(InputError):
    """A package is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of an optional package into an error that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f"This needs the package {error.name}; install trimtab with its [{extra}] extra.") from None


def reason(error: BaseException) -> str:
    """Cut another library's complaint to a phrase that fits inside one of our messages."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
