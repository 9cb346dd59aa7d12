"""Spends one budget of bytes on the cut, the vocabulary and every tensor's type, for the least estimated KL.

Three losses are taken to add up: the cut's, which trials measure; that of the dropped tokens; and that of rounding what
is left to the bytes that are left.
"""

import bisect
import itertools
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.compress.sizes import FileSizes
from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
from trimtab.formats.gguf.header import Gguf
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.gguf.write.writer import file_bytes, header_bytes
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.prune.assembly import changed_files
from trimtab.prune.plan import FrontierPoint, Plan, Shape
from trimtab.prune.pruner import Pruner
from trimtab.prune.search import largest
from trimtab.quantize.allocation import (
    ERRORS,
    allocate,
    choices_for,
    estimated_kl,
    loss_curve,
    padded_bytes,
    smallest_bytes,
)
from trimtab.quantize.planning import Keys
from trimtab.quantize.sensitivity import Sensitivity

CUT_MARGIN = 0.9  # of the KL with no cut, that a cut must get under. Estimates err, and a whole model is more general
FRONTIER_SIZES = (0.7, 0.8, 0.9, 1.1, 1.25, 1.5, 1.8)  # times the file's


class Choice(NamedTuple):
    kl: float
    shape: Shape
    tokens: int


@dataclass(frozen=True)
class Recipe:
    """Holds all that decides a file."""

    plan: Plan
    export: Conversion
    header: Gguf
    point: FrontierPoint  # its size, and its estimated KL

    def describe(self) -> str:
        return f"{self.plan.describe()} {self.point.bytes / 1e6:,.1f} MB, at an estimated KL of {self.point.kl:.3g}."

    @property
    def types(self) -> dict[str, str]:
        return {name: tensor.type for name, tensor in self.header.tensors.items()}


class Planner:
    def __init__(self, pruner: Pruner, sizes: FileSizes, sensitivity: Sensitivity, keys: Keys) -> None:
        self._pruner = pruner
        self._sizes = sizes
        self._costs = sensitivity.by_name
        self._keys = keys
        self._curve, self._tables = cache(self._body_curve), self._table_options()

    def recipe(self, size: int, is_ceiling: bool = False) -> Recipe:
        """Plan the best file of `size` bytes, after the trials that this needs."""
        free = [axis for axis, counts in self._sizes.choices.items() if len(counts) > 1]
        self._pruner.losses.settle(lambda: self._best(size).shape, free)
        choice = self._best(size)
        plan = self._pruner.plan_for(choice.shape, choice.tokens)
        original = self._pruner.checkpoint
        source = replace(original.source, changed=changed_files(self._pruner, plan, []))
        export = Conversion(Checkpoint(source), original, self._pruner.kept_tokens(plan))
        keys = {**vocabulary_keys(source, export.shapes[EMBEDDING][0]), **self._keys}
        keys["general.description"] = f"Fitted to one kind of work with trimtab. {plan.describe()}"
        budget = size - header_bytes(export.preset_header("f16", keys))
        lacking = smallest_bytes(export.shapes, export.mxfp4) - budget
        if (lacking) > 0:  # the kept tokens are longer than was estimated
            if size - lacking >= self._sizes.least:
                return self.recipe(size - lacking, is_ceiling)
            if is_ceiling:
                raise InputError(
                    f"--size is out of reach by {lacking:,} bytes of these tokens; ask for that much more."
                )
            budget += lacking
        costs = {name: self._costs.get(_original_name(name, plan), 0) for name in export.shapes}
        types = allocate(export.shapes, costs, budget, export.weights_read, export.mxfp4)
        header = export.header(types, keys)
        kl = estimated_kl(types, costs) + self._pruner.losses(choice.shape) + self._dropping(choice.tokens)
        return Recipe(plan, export, header, self._point(file_bytes(header), choice._replace(kl=kl)))

    def size_for(self, kl: float) -> int:
        """Return the fewest bytes whose estimated KL is at most `kl`, or else the most that the model can use."""
        sizes = np.geomspace(self._sizes.least, self._sizes.most, 2000).round().astype(int).tolist()

        def first() -> int:
            return sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda size: self._best(size).kl <= kl)]

        self._pruner.losses.settle(lambda: self._best(first()).shape, Shape._fields)
        return first()

    def frontier(self, size: int) -> list[FrontierPoint]:
        """Return estimates for the sizes around this one."""
        sizes = (round(size * factor) for factor in FRONTIER_SIZES)
        return [self._point(one, self._best(one)) for one in sizes if self._sizes.least <= one <= self._sizes.most]

    def _best(self, size: int) -> Choice:
        whole = self._choice(largest(self._sizes.choices), size)
        best = min(self._choice(shape, size) for shape in self._sizes.cuts)
        named = self._pruner.losses(whole.shape)  # which both have
        return best if best.kl - named < CUT_MARGIN * (whole.kl - named) else whole

    def _choice(self, shape: Shape, size: int) -> Choice:
        tokens, sizes, losses = self._tables
        body_sizes, body_losses = self._curve(shape)
        totals = losses + np.interp(size - sizes, body_sizes, body_losses, left=np.inf)
        return Choice(float(totals.min()) + self._pruner.losses(shape), shape, int(tokens[totals.argmin()]))

    def _body_curve(self, shape: Shape) -> tuple[NDArray[np.float64], ...]:
        """Return the loss against bytes of all but the tables."""
        shapes = self._sizes.body(shape)
        return loss_curve(((name, one, self._costs.get(name, 0)) for name, one in shapes.items()), self._sizes.mxfp4)

    def _table_options(self) -> NDArray[np.float64]:
        """Return [3, options]: each count of tokens with each type of their tables, its bytes and its loss."""
        options = []
        for tokens in reversed(self._pruner.constraints.token_counts):
            tables = self._sizes.tables(tokens)
            overhead = self._sizes.overhead(tokens)
            for types in itertools.product(*itertools.starmap(choices_for, tables.items())):
                size = sum(map(padded_bytes, types, tables.values()))
                loss = sum(self._costs[name] * ERRORS[type] for name, type in zip(tables, types, strict=True))
                options.append((tokens, size + overhead, loss + self._dropping(tokens)))
        return np.array(options).T

    def _dropping(self, tokens: int) -> float:
        return float(self._pruner.token_ranking.losses[tokens]) if self._pruner.token_ranking else 0

    def _point(self, size: int, choice: Choice) -> FrontierPoint:
        vocabulary = self._sizes.rows(choice.tokens)
        return FrontierPoint(bytes=size, kl=choice.kl, estimated=True, vocabulary=vocabulary, **choice.shape._asdict())


def _original_name(name: str, plan: Plan) -> str:
    start, _, rest = name.partition(".")
    place, _, role = rest.partition(".")
    return f"blk.{plan.kept_layers[int(place)]}.{role}" if start == "blk" else name
