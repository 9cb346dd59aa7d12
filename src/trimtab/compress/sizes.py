"""The cuts that a GGUF may have, and its tensors' shapes at each. All of it follows from the config."""

import itertools
import math
from collections.abc import Sequence

from trimtab.errors import InputError
from trimtab.gguf.presets import Shapes
from trimtab.gguf.types import EMBEDDING, HEAD
from trimtab.prune.constraints import Constraints
from trimtab.prune.plan import Shape
from trimtab.prune.search import ROUND_WIDTH, Choices, smallest
from trimtab.quantize.allocation import smallest_bytes
from trimtab.quantize.export import Export
from trimtab.quantize.planning import RECORD_BYTES, Keys
from trimtab.quantize.writer import file_bytes, header_bytes
from trimtab.values import bytes_of

MOST_CHOICES = {"layers": 6, "experts": 25, "neurons": 8}  # and as many widths again that are multiples of 256
DESCRIPTION_BYTES = 400


class FileSizes:
    def __init__(self, export: Export, constraints: Constraints, vocabulary: Keys, keys: Keys) -> None:
        """`vocabulary` has the tokenizer's keys, and `keys` the others that the file has besides the model's own."""
        self._shapes, self._constraints, self.full = export.shapes, constraints, constraints.space.full
        self.choices: Choices = {axis: _thinned(one, MOST_CHOICES[axis]) for axis, one in constraints.choices.items()}
        blocks = [width for width in constraints.choices["neurons"] if not width % ROUND_WIDTH]
        self.choices["neurons"] = sorted({*self.choices["neurons"], *_thinned(blocks, 2 * MOST_CHOICES["neurons"])})
        if f"{export.architecture.name}.attention.sliding_window_pattern" in export.preset_header("f16", {}).metadata:
            self._keep_period()
        self.cuts = list(itertools.starmap(Shape, itertools.product(*map(self.choices.get, Shape._fields))))  # type: ignore[arg-type]
        whole = export.preset_header("f16", {**vocabulary, **keys})
        no_tokens = {key: value[:1] if isinstance(value, list) else value for key, value in vocabulary.items()}
        self._fixed = header_bytes(export.preset_header("f16", {**no_tokens, **keys})) + DESCRIPTION_BYTES
        self._by_token = (header_bytes(whole) + DESCRIPTION_BYTES - self._fixed) / export.shapes[EMBEDDING][0]
        self.most = file_bytes(whole) + DESCRIPTION_BYTES

    @property
    def least(self) -> int:
        shape, tokens = smallest(self.choices), self._constraints.token_counts[0]
        body = self.body(shape, range(shape.layers))
        return self.overhead(tokens) + smallest_bytes({**body, **self.tables(tokens)})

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
        """Return the shapes of the embedding and the head."""
        return {name: (self.rows(tokens), self._shapes[name][1]) for name in (EMBEDDING, HEAD) if name in self._shapes}

    def body(self, shape: Shape, layers: Sequence[int]) -> Shapes:
        """Return the shapes of all other tensors, under the original's names."""
        shapes, kept = {}, set(map(str, layers))
        for name, whole in self._shapes.items():
            *place, role, kind = name.split(".")
            if name in (EMBEDDING, HEAD) or (place and place[1] not in kept):
                continue
            sides = list(whole)
            if role.endswith(("_exps", "_inp")):
                sides[0] = shape.experts
            if role.removesuffix("_exps") in ("ffn_gate", "ffn_up"):
                sides[-2 if kind == "weight" else -1] = shape.neurons
            elif role.startswith("ffn_down") and kind == "weight":
                sides[-1] = shape.neurons
            shapes[name] = tuple(sides)
        return shapes

    def _keep_period(self) -> None:
        if self.choices["layers"][-1] < self.full.layers:
            raise InputError("--layers: llama.cpp needs this model's local and global layers in period; leave it out.")
        self.choices["layers"] = [self.full.layers]


def _thinned(counts: Sequence[int], most: int) -> list[int]:
    """Return up to `most` of some ascending counts: both ends, and more of the mild cuts than of the deep ones."""
    if len(counts) <= most:
        return list(counts)
    return sorted({counts[-1 - math.ceil((len(counts) - 1) * (step / (most - 1)) ** 2)] for step in range(most)})
