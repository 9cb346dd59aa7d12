"""The one search: the shape and the vocabulary that lose least within a size.

Three losses are taken to add up: that of pruning, which trials measure; that of the dropped tokens; and that of
quantizing what is left to the bytes that are left.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from trimtab.pipeline.sizes import SizeModel
from trimtab.prune.losses import PruningLosses
from trimtab.prune.plan import Choices, Shape, largest, smallest
from trimtab.prune.space import ROUND_WIDTH, fuses_router
from trimtab.quantize.allocation import LossCurve, loss_curve

ROUND_WIDTH_WORTH = 1.05  # the rise in a checkpoint's loss that a width of whole blocks is worth
FUSED_ROUTER_WORTH = 1.02  # likewise, in a GGUF's, for a count of experts that llama.cpp routes faster
SIZE_STEPS = 2000


class Candidate(NamedTuple):
    kl: float  # an estimate
    shape: Shape
    vocabulary: int


class Search:
    def __init__(
        self,
        choices: Choices,
        sizes: SizeModel,
        pruning: PruningLosses,
        vocabulary_losses: Mapping[int, float],
        sensitivities: Mapping[str, float] | None,
        pruning_margin: float = 1,
    ) -> None:
        """`vocabulary_losses` has the sizes that it may keep. Without `sensitivities` nothing is quantized.

        Pruning needs a margin, since estimates err, a whole model is more general, and a pruned one takes long to make.
        """
        self._pruning_margin = pruning_margin
        self._choices = choices
        self._sizes = sizes
        self._pruning = pruning
        self._vocabulary_losses = vocabulary_losses
        self._sensitivities = sensitivities
        self._shapes = cache(self._shapes_worth_weighing)
        self._curve = cache(self._body_curve)
        self._table_vocabularies, self._table_sizes, self._table_losses = np.array(self._table_options()).T

        self.least = sizes.least(smallest(choices), min(vocabulary_losses))
        self.most = int(self._table_sizes.max()) + sum(
            kinds[-1].size for kinds in sizes.body(largest(choices)).values()
        )

    def best(self, size: int) -> Candidate:
        """Return the best candidate of at most `size`, after the trials that this needs.

        Ranking the layers doubles the cost of a trial, so where nothing has to be pruned their prior is not doubted.
        """
        if len(self._shapes(size)) > 1:
            free_axes = [axis for axis, counts in self._choices.items() if len(counts) > 1]
            must_prune = math.isinf(self.unpruned(size).kl)
            doubted = [axis for axis in free_axes if must_prune or axis != "layers"]
            self._pruning.run_trials(lambda: self.estimate(size).shape, free_axes, doubted)
        return self._with_round_width(self.estimate(size), size)

    def size_for(self, kl: float) -> int:
        """Return the least size whose estimated KL is at most `kl`, or else the most that the model can use."""
        sizes = np.geomspace(self.least, self.most, SIZE_STEPS).round().astype(int).tolist()

        def is_enough(size: int) -> bool:
            return self.estimate(size).kl <= kl

        def first() -> int:
            return sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)]

        self._pruning.run_trials(lambda: self.estimate(first()).shape, Shape._fields, Shape._fields)
        return first()

    def estimate(self, size: int) -> Candidate:
        """Return the best candidate by what is known so far. If the whole model fits, no mere guess beats it."""
        whole = self.unpruned(size)
        shapes = self._shapes(size)
        if math.isfinite(whole.kl):
            shapes = [shape for shape in shapes if self._pruning.can_vouch_for(shape, whole.shape)]
        best = min((self._candidate(shape, size) for shape in shapes), key=self._preference)
        named = self._pruning.estimate(whole.shape)  # what the user asked to prune, which both lose
        return best if best.kl - named < self._pruning_margin * (whole.kl - named) else whole

    def unpruned(self, size: int) -> Candidate:
        """Return the candidate that prunes only what the user named. Its KL is infinite if it does not fit."""
        return self._candidate(largest(self._choices), size)

    def _preference(self, candidate: Candidate) -> Candidate:
        is_slower = self._sensitivities is not None and not fuses_router(candidate.shape.experts)
        return candidate._replace(kl=candidate.kl * FUSED_ROUTER_WORTH) if is_slower else candidate

    def _shapes_worth_weighing(self, size: int) -> list[Shape]:
        """A smaller shape leaves more bits for each weight. Unless it is quantized, it only loses more."""
        if self._sensitivities is None:
            return largest_within(
                self._choices, partial(self._sizes.least, vocabulary=min(self._vocabulary_losses)), size
            )
        return list(itertools.starmap(Shape, itertools.product(*(self._choices[axis] for axis in Shape._fields))))

    def _candidate(self, shape: Shape, size: int) -> Candidate:
        pruning_loss = self._pruning.estimate(shape)
        if self._sensitivities is None:
            [(vocabulary, vocabulary_loss)] = self._vocabulary_losses.items()
            fits = self._sizes.least(shape, vocabulary) <= size
            return Candidate(pruning_loss + vocabulary_loss if fits else math.inf, shape, vocabulary)
        losses = self._table_losses + self._curve(shape).at(size - self._table_sizes)
        return Candidate(pruning_loss + float(losses.min()), shape, int(self._table_vocabularies[losses.argmin()]))

    def _body_curve(self, shape: Shape) -> LossCurve:
        return loss_curve(self._sizes.body(shape), self._sensitivities or {})

    def _table_options(self) -> list[tuple[int, int, float]]:
        """Return each vocabulary with each choice of its tables' types: its rows, its bytes and its loss."""
        sensitivities = self._sensitivities or {}
        options = []
        for vocabulary, vocabulary_loss in sorted(self._vocabulary_losses.items(), reverse=True):
            tables = self._sizes.tables(vocabulary)
            for types in itertools.product(*tables.values()):
                size = self._sizes.overhead(vocabulary) + sum(option.size for option in types)
                loss = sum(
                    sensitivities.get(name, 0) * option.error for name, option in zip(tables, types, strict=True)
                )
                options.append((vocabulary, size, vocabulary_loss + loss))
        return options

    def _with_round_width(self, best: Candidate, size: int) -> Candidate:
        """Narrow a checkpoint to a multiple of 256 if that costs little, so that it can take every GGUF type later."""
        widths = self._choices["neurons"]
        width = best.shape.neurons - best.shape.neurons % ROUND_WIDTH
        is_near = best.shape.neurons - width <= (widths[-1] - best.shape.neurons) / 4
        if self._sensitivities is not None or width not in widths or not is_near:
            return best
        rounded = self._candidate(best.shape._replace(neurons=width), size)
        return rounded if rounded.kl <= ROUND_WIDTH_WORTH * best.kl else best


def largest_within(choices: Choices, size_of: Callable[[Shape], int], limit: int) -> list[Shape]:
    """Return the shapes within the limit that cannot grow to the next choice on any axis."""
    depths, expert_counts, widths = (choices[axis] for axis in Shape._fields)
    widest = {}
    for (i, depth), (j, experts) in itertools.product(enumerate(depths), enumerate(expert_counts)):
        fitting = bisect.bisect_right([Shape(depth, experts, width) for width in widths], limit, key=size_of)
        if fitting:
            widest[i, j] = widths[fitting - 1]
    return [
        Shape(depths[i], expert_counts[j], width)
        for (i, j), width in widest.items()
        if width not in (widest.get((i + 1, j)), widest.get((i, j + 1)))
    ]
