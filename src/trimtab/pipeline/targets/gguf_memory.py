"""Finds the largest GGUF that runs in a given memory, with its KV cache full."""

from trimtab.engine import costs
from trimtab.engine.gguf_model import GgufModel
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf
from trimtab.models.families import engine_lacks

LLAMA_CPP_BYTES = 600_000_000  # for its program, its buffers and any recurrent states. This was not measured
CACHE_BYTES = 2  # of a key's or a value's number


def size_within(header: Gguf, context: int, memory: int) -> int:
    """The estimate is `trimtab fit`'s, if the engine runs the model. It is negative if nothing fits."""
    architecture = header.get("general.architecture", str)
    most = header.get(f"{architecture}.context_length", int)
    if context > most:
        raise InputError(f"--context {context}: the model takes at most {most:,} tokens; ask for that many or fewer.")
    if engine_lacks(header.metadata):
        return memory - LLAMA_CPP_BYTES - context * _cached_numbers(header, architecture) * CACHE_BYTES
    return costs.largest_file(GgufModel(header), context, "f16", memory)


def _cached_numbers(header: Gguf, architecture: str) -> int:
    """Return them for one token. Latent attention's values are a part of its keys."""
    keys = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    heads = keys["attention.head_count_kv"]
    all_heads = sum(heads) if isinstance(heads, list) else heads * keys["block_count"]
    values = 0 if "attention.kv_lora_rank" in keys else keys["attention.value_length"]
    return all_heads * (keys["attention.key_length"] + values)
