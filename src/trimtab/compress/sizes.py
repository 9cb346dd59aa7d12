"""The cuts that a GGUF may have, and its tensors' shapes at each. All of it follows from the config."""

import itertools
import math
from collections.abc import Sequence

from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.limits import misread
from trimtab.formats.gguf.names import TABLES, split_name
from trimtab.formats.gguf.presets import Shapes
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.gguf.write.writer import file_bytes, header_bytes
from trimtab.prune.constraints import Constraints
from trimtab.prune.plan import Shape
from trimtab.prune.search import ROUND_WIDTH, Choices, smallest
from trimtab.quantize.allocation import smallest_bytes
from trimtab.quantize.planning import RECORD_BYTES, Keys
from trimtab.values import bytes_of

MOST_CHOICES = {"layers": 6, "experts": 25, "neurons": 8}  # and as many widths again that are multiples of 256
DESCRIPTION_BYTES = 400


class FileSizes:
    def __init__(self, export: Conversion, constraints: Constraints, vocabulary: Keys, keys: Keys) -> None:
        """`vocabulary` has the tokenizer's keys, and `keys` the others that the file has besides the model's own."""
        self._shapes = export.shapes
        self._constraints = constraints
        self.full = constraints.space.full
        self.mxfp4 = export.mxfp4
        self._narrows_shared = bool(export.checkpoint.meta_layer(constraints.space.narrowable[0]).shared)
        allowed = _expressible(export, constraints)
        self.choices: Choices = {axis: _thinned(one, MOST_CHOICES[axis]) for axis, one in allowed.items()}
        blocks = [width for width in allowed["neurons"] if not width % ROUND_WIDTH]
        self.choices["neurons"] = sorted({*self.choices["neurons"], *_thinned(blocks, 2 * MOST_CHOICES["neurons"])})
        self.cuts = list(itertools.starmap(Shape, itertools.product(*map(self.choices.get, Shape._fields))))  # type: ignore[arg-type]
        whole = export.preset_header("f16", {**vocabulary, **keys})
        no_tokens = {key: value[:1] if isinstance(value, list) else value for key, value in vocabulary.items()}
        self._fixed = header_bytes(export.preset_header("f16", {**no_tokens, **keys})) + DESCRIPTION_BYTES
        self._by_token = (header_bytes(whole) + DESCRIPTION_BYTES - self._fixed) / export.shapes[EMBEDDING][0]
        self.most = file_bytes(whole) + DESCRIPTION_BYTES

    @property
    def least(self) -> int:
        shape = smallest(self.choices)
        tokens = self._constraints.token_counts[0]
        return self.overhead(tokens) + smallest_bytes({**self.body(shape), **self.tables(tokens)}, self.mxfp4)

    def check(self, size: str | None) -> None:
        if size and bytes_of(size) < self.least:
            least = math.ceil((self.least + RECORD_BYTES) / 1e4) / 100
            raise InputError(
                f"--size {size} is out of reach: the smallest cut takes about {least:.2f}MB; ask for more."
            )

    def overhead(self, tokens: int) -> int:
        """Estimate the bytes before the first tensor. Likely tokens are short ones, so this is seldom too few."""
        return self._fixed + math.ceil(self._by_token * self.rows(tokens))

    def rows(self, tokens: int) -> int:
        return self._shapes[EMBEDDING][0] - self._constraints.dropped_rows(tokens)

    def tables(self, tokens: int) -> Shapes:
        """Return the shapes of the embeddings and the head."""
        return {name: (self.rows(tokens), self._shapes[name][1]) for name in TABLES if name in self._shapes}

    def body(self, shape: Shape) -> Shapes:
        """Return the shapes of all other tensors, under the original's names. Middle layers stand for those that go."""
        space = self._constraints.space
        shapes = {}
        removed = space.removal(shape.layers, {index: abs(index - self.full.layers / 2) for index in space.removable})
        endings = ("_exps", "_shexp")[: 1 + self._narrows_shared] if space.has_experts else ("",)
        narrowed = {part + ending: part for part in ("ffn_gate", "ffn_up", "ffn_down") for ending in endings}
        for name, whole in self._shapes.items():
            layer, role, kind = split_name(name)
            sides = list(whole)
            if role.endswith("_exps") or role == "exp_probs_b" or (role == "ffn_gate_inp" and kind != "scale"):
                sides[0] = shape.experts
            if role in narrowed and (kind == "weight" or narrowed[role] != "ffn_down"):
                axis = -2 if kind == "weight" and narrowed[role] != "ffn_down" else -1
                sides[axis] = sides[axis] * shape.neurons // self.full.neurons
            if name not in TABLES and layer not in removed:
                shapes[name] = tuple(sides)
        return shapes


def _expressible(export: Conversion, constraints: Constraints) -> Choices:
    """Return the choices less those after which llama.cpp would run the file as another model."""
    space = constraints.space
    choices = dict(constraints.choices)
    full = space.full
    checkpoint = export.checkpoint
    possible = {
        "layers": [count for count in space.depths if not misread(checkpoint, count, full.experts)],
        "experts": [count for count in range(1, full.experts + 1) if not misread(checkpoint, full.layers, count)],
    }
    for axis, counts in possible.items():
        allowed = [count for count in choices[axis] if count in counts]
        if not allowed:
            nearest = min(counts, key=lambda count: abs(count - choices[axis][0]))
            why = f"llama.cpp goes by the count and the order of this model's {axis}, and would misread that cut"
            raise InputError(f"--{axis} {choices[axis][0]}: {why}; keep {nearest}.")
        choices[axis] = allowed
    return choices


def _thinned(counts: Sequence[int], most: int) -> list[int]:
    """Return up to `most` of some ascending counts: both ends, and more of the mild cuts than of the deep ones."""
    if len(counts) <= most:
        return list(counts)
    return sorted({counts[-1 - math.ceil((len(counts) - 1) * (step / (most - 1)) ** 2)] for step in range(most)})
