"""Tells cffi how to build `trimtab.quantize._core`. Paths are from the project's root."""

from pathlib import Path

from cffi import FFI

CORE = Path("src/trimtab/quantize/core")

ffi = FFI()
ffi.cdef((CORE / "api.h").read_text())
ffi.set_source(
    "trimtab.quantize._core",
    '#include "quantizer.h"',
    sources=sorted(map(str, CORE.glob("*.c"))),
    depends=sorted(map(str, CORE.glob("*.h"))),
    include_dirs=[str(CORE)],
    # With no fused multiply-add, every kernel gives the same bits.
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"],
)
