"""Text that needs no file: `sample:python`, from what every Python has, and the gate's general sample."""

import importlib
import inspect
from collections.abc import Iterator
from importlib.resources import files
from pydoc_data.topics import topics

MODULES = ("argparse", "calendar", "configparser", "difflib", "fractions", "ipaddress", "shutil", "statistics")


def python_sample() -> Iterator[tuple[str, str]]:
    """Yield (domain, text) pairs: the language reference behind `help()`, and some standard modules' source."""
    # The topics quote each other, and a shared paragraph must not land on both sides of a split.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    yield "prose", "\n\n".join(paragraphs)
    for name in MODULES:
        yield "code", inspect.getsource(importlib.import_module(name))


def general_passages() -> list[str]:
    """Return a few short passages of many kinds and in four languages, which a model wrote for the gate."""
    return files("trimtab.data").joinpath("general.txt").read_text(encoding="utf-8").strip().split("\n\n")
