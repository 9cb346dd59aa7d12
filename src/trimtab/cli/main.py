"""Sets the process up, and runs the command that it was started with."""

import atexit
import gc
import os
import signal
import sys


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: torch otherwise spends seconds on page faults
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # or NumPy's idle threads spin while a model loads
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would look for them in every installed package
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # torch keeps a kernel for every shape
        os.environ.setdefault(cache, "256")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that spilled states are removed
    # torch and transformers make a million objects that live to the end. Scanning them for garbage takes seconds.
    gc.set_threshold(250_000)
    atexit.register(gc.freeze)
    atexit.register(_hush_litert)
    from trimtab.cli.commands import make_app

    make_app(sys.argv[1] if sys.argv[1:] else None)(prog_name="trimtab")


def _hush_litert() -> None:
    """Close stderr at exit: LiteRT logs each accelerator that it unloads, and has no log level."""
    if "ai_edge_litert" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
