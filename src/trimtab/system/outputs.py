"""Outputs appear whole or not at all, and never replace anything."""

import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from trimtab.errors import InputError
from trimtab.system.partials import clear_resumable, clear_scratch, scratch_folder


def check_free(out: Path, *sources: Path) -> None:
    """Refuse, before any long work, an output that could not be published."""
    if os.path.lexists(out):
        raise InputError(f"{out} already exists; name another --out, or remove it first.")
    for source in sources:
        if out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{out} is inside the model {source}, which is never written to; name another --out.")
    parent = next(folder for folder in out.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{parent} is not a folder that you can write to; name another --out.")


def check_room(out: Path, needed: int, cure: str = "or name another --out") -> None:
    """Refuse an output that its disk has no room for, once the scratch of killed runs is cleared from beside it."""
    clear_scratch(out.parent)
    free = shutil.disk_usage(next(parent for parent in out.absolute().parents if parent.exists())).free
    if free < needed:
        raise InputError(
            f"{out} needs an estimated {needed / 1e9:.2f} GB while it is made, and its disk has "
            f"{free / 1e9:.2f} GB free; make room, {cure}."
        )


def unused(path: Path) -> Path:
    """Return the path if it is free, or else the first free one of `name-2.ext`, `name-3.ext`, ..."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(choice for choice in itertools.chain([path], numbered) if not os.path.lexists(choice))


def beside(out: Path, ending: str, is_folder: bool = False) -> Path:
    """Return the name of a file that goes with an output, as `small-card.md` does with `small.gguf`."""
    return out.with_name(f"{out.name if is_folder else out.stem}-{ending}")


def publish(staged: Path, out: Path) -> Path:
    """Move finished work into place and return where it is: beside `out`, if that name was taken meanwhile."""
    published = staged.rename(unused(out))
    clear_resumable(out)
    return published


def publish_file(write: Callable[[Path], object], out: Path) -> Path:
    with scratch_folder(out) as folder:
        staged = folder / "unfinished"
        write(staged)
        return publish(staged, out)


def publish_text(text: str, out: Path, *, private: bool = False) -> Path:
    def write(staged: Path) -> None:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")
        if private:
            staged.chmod(0o600)

    return publish_file(write, out)
