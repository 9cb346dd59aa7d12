"""Measures how fast this machine reads memory, plainly and through each type's kernel."""

import timeit
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.codebooks import codebook
from trimtab.engine.core import ffi, lib
from trimtab.engine.model import kernel_sets, start_core
from trimtab.engine.packing import panel_type, zeroed
from trimtab.engine.parts import Kernel
from trimtab.system.machine import free_memory

PROBE_BYTES = 768_000_000  # more than any cache holds
PROBES = 7
FILLER = 0x3C  # as any type's weights or scales, it gives ordinary numbers
# The shape of the matrix that is timed.
INPUTS = 2048
WIDTH = 512
PANELS = 32


def measure_bandwidth(threads: int) -> float:
    """Return the memory's bytes per second, in the best of several plain reads."""
    memory = _probe_memory()
    kernels = lib.find_kernels(kernel_sets()[0].encode())
    shares = [ffi.from_buffer("uint64_t[]", share) for share in np.array_split(memory.view(np.uint64), threads)]
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best(lambda: list(pool.map(lambda share: lib.read_memory(kernels, share, len(share)), shares)))
    return len(memory) / seconds


def measure_kernels(
    kernels: Iterable[Kernel], threads: int, rows: int = 1, kernel_set: str | None = None
) -> dict[Kernel, float]:
    """Return the weights per second at which each kernel multiplies rows with a matrix that no cache holds."""
    memory = ffi.from_buffer("uint8_t[]", _probe_memory())
    outputs = WIDTH * PANELS
    used = 0
    panels = ffi.new("Panel[]", [{"inputs": INPUTS, "first": at, "width": WIDTH} for at in range(0, outputs, WIDTH)])
    head = {"panels": panels, "count": PANELS, "outputs": outputs}
    model = ffi.new("Model *", {"hidden": INPUTS, "logit_scale": 1, "head": head})
    core = start_core(model, kernel_set or kernel_sets()[0], threads, context=0)
    states = ffi.new("float[]", [1.0] * rows * INPUTS)
    logits = ffi.new("float[]", rows * outputs)

    def multiply(kernel: Kernel) -> None:
        nonlocal used
        for panel in panels:
            panel.type = panel_type(kernel)
            panel.codebook = codebook(kernel.type)
            size = lib.panel_bytes(ffi.addressof(panel))
            used = used + size if used + size <= len(memory) else size
            panel.data = memory + used - size
        lib.project(core, states, [0.0] * rows, rows, logits)

    return {kernel: INPUTS * outputs / _best(partial(multiply, kernel)) for kernel in kernels}


def _probe_memory() -> NDArray[np.uint8]:
    size = max(min(PROBE_BYTES, free_memory() // 16 * 8), 4 * INPUTS * WIDTH)  # at least a panel of floats
    memory = np.frombuffer(zeroed(size, huge=True), np.uint8)
    memory.fill(FILLER)
    return memory


def _best(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=PROBES))
