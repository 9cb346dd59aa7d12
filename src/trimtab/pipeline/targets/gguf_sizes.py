"""The shapes that a GGUF can hold, and its size at each."""

import math
from collections.abc import Mapping
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.limits import misread
from trimtab.formats.gguf.header import padded_bytes
from trimtab.formats.gguf.presets import uncalibrated_type
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.gguf.write.writer import header_bytes
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.pipeline.constraints import Constraints
from trimtab.pipeline.sizes import SizeModel
from trimtab.pipeline.targets.quantized import few_choices, sized_tensors
from trimtab.prune.plan import Choices
from trimtab.prune.space import SearchSpace
from trimtab.quantize.allocation import Options, TypeOption, TypeTable, gguf_types

Keys = Mapping[str, Any]  # a GGUF's metadata, besides the model's own


def gguf_choices(checkpoint: Checkpoint, constraints: Constraints) -> Choices:
    """Return the choices to weigh, with none that llama.cpp would run as another model."""
    full = constraints.space.full
    allowed = dict(constraints.choices)
    possible = {
        "layers": [count for count in constraints.space.depths if not misread(checkpoint, count, full.experts)],
        "experts": [count for count in range(1, full.experts + 1) if not misread(checkpoint, full.layers, count)],
    }
    for axis, counts in possible.items():
        asked = allowed[axis][0]
        allowed[axis] = [count for count in allowed[axis] if count in counts]
        if not allowed[axis]:
            nearest = min(counts, key=lambda count: abs(count - asked))
            why = f"llama.cpp goes by the count and the order of this model's {axis}, and would misread that shape"
            raise InputError(f"--{axis} {asked}: {why}; keep {nearest}.")
    return few_choices(allowed)


def type_table(conversion: Conversion, q2_0: bool) -> TypeTable:
    """Return the types that each tensor may take. A draft head's take one, since no sensitivity could choose."""

    def options(name: str, shape: tuple[int, ...]) -> Options:
        if conversion.draft and name in conversion.draft.shapes:
            type = uncalibrated_type(name, shape)
            return (TypeOption(type, padded_bytes(type, shape), 0),)
        return gguf_types(name, shape, conversion.mxfp4, q2_0)

    return options


def gguf_sizes(
    conversion: Conversion, space: SearchSpace, types: TypeTable, vocabulary_keys: Keys, other_keys: Keys
) -> SizeModel:
    no_tokens = {key: value[:1] if isinstance(value, list) else value for key, value in vocabulary_keys.items()}
    fixed = header_bytes(conversion.preset_header("f16", {**no_tokens, **other_keys}))
    whole = header_bytes(conversion.preset_header("f16", {**vocabulary_keys, **other_keys}))
    rows = conversion.shapes[EMBEDDING][0]

    def overhead(vocabulary: int) -> int:
        """Likely tokens are short ones, so this is seldom too few bytes."""
        return fixed + math.ceil((whole - fixed) * vocabulary / rows)

    tensors = sized_tensors(conversion, space)
    if conversion.draft:  # which is no layer that could go
        tensors = [
            tensor._replace(layer=None) if tensor.name in conversion.draft.shapes else tensor for tensor in tensors
        ]
    return SizeModel(tensors, space, types, overhead)
