"""The shapes that a GGUF can hold, and its size at each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.limits import misread
from trimtab.formats.gguf.header import padded_bytes
from trimtab.formats.gguf.names import TABLES, split_name
from trimtab.formats.gguf.presets import uncalibrated_type
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.gguf.write.writer import header_bytes
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.pipeline.constraints import Constraints
from trimtab.pipeline.sizes import SizedTensor, SizeModel
from trimtab.prune.plan import Choices
from trimtab.prune.space import ROUND_WIDTH, SearchSpace, fuses_router
from trimtab.quantize.allocation import Options, TypeOption, TypeTable, gguf_types

MOST_CHOICES = {"layers": 6, "experts": 25, "neurons": 8}
MOST_ROUND_WIDTHS = 16  # multiples of 256, besides those

Keys = Mapping[str, Any]  # a GGUF's metadata, besides the model's own


def gguf_choices(checkpoint: Checkpoint, constraints: Constraints) -> Choices:
    """Return few enough choices to weigh them all, and none that llama.cpp would run as another model."""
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

    choices: Choices = {axis: _thinned(counts, MOST_CHOICES[axis]) for axis, counts in allowed.items()}
    round_widths = [width for width in allowed["neurons"] if not width % ROUND_WIDTH]
    choices["neurons"] = sorted({*choices["neurons"], *_thinned(round_widths, MOST_ROUND_WIDTHS)})
    choices["experts"] = sorted({*choices["experts"], *filter(fuses_router, allowed["experts"])})
    return choices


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

    narrowed_endings = ["_exps"] if space.has_experts else [""]
    if space.has_experts and conversion.checkpoint.meta_layer(space.narrowable[0]).shared:
        narrowed_endings.append("_shexp")
    tensors = [_sized(name, shape, narrowed_endings) for name, shape in conversion.shapes.items()]
    if conversion.draft:  # which is no layer that could go
        tensors = [
            tensor._replace(layer=None) if tensor.name in conversion.draft.shapes else tensor for tensor in tensors
        ]
    return SizeModel(tensors, space, types, overhead)


def _sized(name: str, shape: tuple[int, ...], narrowed_endings: Sequence[str]) -> SizedTensor:
    layer, role, kind = split_name(name)
    is_by_expert = role.endswith("_exps") or role == "exp_probs_b" or (role == "ffn_gate_inp" and kind != "scale")
    neuron_axis = None
    for ending in narrowed_endings:
        if role in (f"ffn_gate{ending}", f"ffn_up{ending}"):
            neuron_axis = -2 if kind == "weight" else -1
        elif role == f"ffn_down{ending}" and kind == "weight":
            neuron_axis = -1
    return SizedTensor(name, shape, layer, 0 if is_by_expert else None, neuron_axis, is_table=name in TABLES)


def _thinned(counts: Sequence[int], most: int) -> list[int]:
    """Return up to `most` of some ascending counts: both ends, and more of the mild ones than of the deep ones."""
    if len(counts) <= most:
        return list(counts)
    from_the_top = (math.ceil((len(counts) - 1) * (step / (most - 1)) ** 2) for step in range(most))
    return sorted({counts[-1 - steps] for steps in from_the_top})
