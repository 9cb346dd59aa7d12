"""`sample:python`: prose and code that every Python has, so that a first run needs no file."""

import importlib
import inspect
from collections.abc import Iterator
from pydoc_data.topics import topics

MODULES = ("argparse", "calendar", "configparser", "difflib", "fractions", "ipaddress", "shutil", "statistics")


def python_sample() -> Iterator[tuple[str, str]]:
    """Yield (domain, text) pairs: the language reference behind `help()`, and some standard modules' source."""
    # The topics quote each other, and a shared paragraph must not land on both sides of a split.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    yield "prose", "\n\n".join(paragraphs)
    for name in MODULES:
        yield "code", inspect.getsource(importlib.import_module(name))
