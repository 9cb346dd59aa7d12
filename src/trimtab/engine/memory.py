"""The memory that a model needs, and how much more it may take to run faster."""

import math
from collections import Counter

from trimtab.engine.codebooks import COMPACT, LATTICES
from trimtab.engine.core import lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.kv_cache import sequence_bytes
from trimtab.engine.lossy_config import KVType
from trimtab.engine.packing import can_skip, on_early_zen, packed_bytes
from trimtab.engine.structs import CoreModel
from trimtab.errors import InputError
from trimtab.system.machine import free_memory

# These two were fitted to real runs; `benchmarks/engine.py --work fit` checks them.
PYTHON_BYTES = 68_000_000
BYTES_PER_TOKEN = 250  # of the vocabulary

# Limits on expanding lattices.
MOST_OVER_FILE = 1.48  # the process's peak in a short chat, over the bytes of the file's tensors
LEAST_ALLOWED = 50_000_000  # bytes. Beside a small file, Python alone takes all that the ratio leaves
SHORT_CHAT = 256  # tokens
SHARE_OF_SPARE = 0.5  # of the memory that a full context leaves, which other slots and programs want too

EARLY_ZEN_COMPACT = COMPACT - {"Q4_K"}  # Zen 1 to 3 decode a planar panel faster, unless it has a high plane


def tensor_bytes(model: GgufModel) -> int:
    return sum(tensor.size for tensor in model.file.tensors.values())


def weight_bytes(model: GgufModel, shortlists: bool = False) -> int:
    matrices = model.matrices() + model.tables()
    if shortlists and can_skip(model.head):
        matrices.append(model.head)
    return sum(map(packed_bytes, matrices))


def memory_needed(model: GgufModel, context: int, shortlists: bool, kv_cache: KVType) -> int:
    """Estimate the process's peak in bytes, with the context full. It counts every expert, and every checkpoint."""
    return weight_bytes(model, shortlists) + _working_bytes(model, context, kv_cache)


def _working_bytes(model: GgufModel, context: int, kv_cache: KVType) -> int:
    sizes = CoreModel(model, kv_cache)
    buffers = sequence_bytes(sizes, context) + lib.scratch_bytes(sizes.struct, min(context, lib.BATCH))
    states = 4 * context * model.hparams.hidden
    python = PYTHON_BYTES + BYTES_PER_TOKEN * model.hparams.vocabulary
    return buffers + states + python


def check_memory(model: GgufModel, shortlists: bool = False) -> None:
    needed = weight_bytes(model, shortlists) + sequence_bytes(CoreModel(model), 0)
    free = free_memory()
    if needed > free:
        raise InputError(
            f"{model.file.path} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free; "
            "`trimtab fit` says what would fit."
        )


def compacted(model: GgufModel, kernels: str) -> GgufModel:
    """Return the model in its fewest bytes, if these kernels decode that as fast as they read it. It cannot skip."""
    if not kernels.startswith("avx"):
        return model
    types = EARLY_ZEN_COMPACT if on_early_zen(kernels) else COMPACT
    parts = (part for fused in model.matrices() + model.tables() for part in fused)
    return model.in_layout("compact", {part.weight.name for part in parts if part.block.type in types})


def laid_out(model: GgufModel, kernels: str, context: int, kv_cache: KVType, memory: int) -> GgufModel:
    """Return the model as it runs best in so much memory. AVX-512 looks codewords up as fast as it would read them."""
    if kernels.startswith("avx512") or not any(tensor.type in LATTICES for tensor in model.file.tensors.values()):
        return model
    weights = weight_bytes(model)
    spare = SHARE_OF_SPARE * (memory - weights - _working_bytes(model, context, kv_cache))
    spare -= spare % (tensor_bytes(model) / 8)  # free memory is never twice the same, and a layout is cached
    allowed = MOST_OVER_FILE * tensor_bytes(model) - weights - _working_bytes(model, SHORT_CHAT, kv_cache)
    return model.in_layout("expanded", lattices_to_expand(model, min(spare, max(allowed, LEAST_ALLOWED))))


def lattices_to_expand(model: GgufModel, room: float) -> set[str]:
    """Return the tensors whose growth fits the room, and saves a token the most codewords for each byte."""
    weights = Counter[str]()  # that a token reads
    added = Counter[str]()  # to their bytes
    for part in (part for fused in model.matrices(active_only=True) for part in fused if part.block.type in LATTICES):
        weights[part.weight.name] += math.prod(part.weight.shape)
        added[part.weight.name] += packed_bytes((part._replace(layout="expanded"),)) - packed_bytes((part,))
    tensors = model.file.tensors
    growth = {name: added[name] * math.prod(tensors[name].shape) / weights[name] for name in weights}
    codewords = {name: weights[name] / LATTICES[tensors[name].type] for name in weights}
    chosen = set()
    for name in sorted(growth, key=lambda name: growth[name] / codewords[name]):
        if growth[name] <= room:
            chosen.add(name)
            room -= growth[name]
    return chosen
