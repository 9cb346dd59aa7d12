"""The names of a GGUF's tensors: `blk.3.ffn_up_exps.weight` is of layer 3, in the role `ffn_up_exps`."""

import re
from typing import NamedTuple

from trimtab.formats.gguf.types import EMBEDDING, HEAD

PER_LAYER_EMBEDDING = "per_layer_token_embd.weight"
PER_LAYER_PROJECTION = "per_layer_model_proj.weight"
TABLES = (EMBEDDING, HEAD, PER_LAYER_EMBEDDING)  # with a row for each token
HASH_TABLE = "ffn_gate_tid2eid"  # the role of each token's experts, in a layer that routes by token id
# They only rank earlier tokens, so no gradient says what their noise would cost.
INDEXER_MATRICES = ("indexer.attn_q_b", "indexer_compressor_kv", "indexer_compressor_gate")
NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(?:\.(weight|bias|scale))?$", re.DOTALL)
NEVER_QUANTIZED = re.compile(r"ffn_gate_inp|norm|conv1d|shortconv\.conv|per_layer_model_proj|hc_|_ape|indexer|tid2eid")


class Name(NamedTuple):
    layer: int | None
    role: str
    kind: str  # weight, bias, scale or ""


def split_name(name: str) -> Name:
    layer, role, kind = NAME.findall(name)[0]
    return Name(int(layer) if layer else None, role, kind)


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Say whether a tensor is quantized. Norms, biases, routers and convolutions are not."""
    return len(shape) > 1 and name.endswith(".weight") and not NEVER_QUANTIZED.search(name)


def float_type(name: str) -> str:
    """Return the type of a tensor that is not quantized."""
    role = split_name(name).role
    if role == HASH_TABLE:
        return "I32"
    return "F16" if name == PER_LAYER_PROJECTION or role in INDEXER_MATRICES else "F32"


def is_routed(name: str) -> bool:
    """Say whether a tensor is a stack of the routed experts' matrices."""
    return name.endswith("_exps.weight")
