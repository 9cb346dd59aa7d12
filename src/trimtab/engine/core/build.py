"""Tells cffi how to build `trimtab.engine._core`. Paths are from the project's root."""

from pathlib import Path

from cffi import FFI

CORE = Path("src/trimtab/engine/core")
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno", "-fno-wrapv"]

ffi = FFI()
ffi.cdef((CORE / "api.h").read_text())
ffi.set_source(
    "trimtab.engine._core",
    '#include "core.h"',
    sources=sorted(map(str, CORE.glob("*.c"))),
    depends=sorted(map(str, CORE.glob("*.h"))),
    include_dirs=[str(CORE)],
    libraries=["m"],
    extra_compile_args=[*FLAGS, "-pthread"],
    extra_link_args=["-pthread"],
)
