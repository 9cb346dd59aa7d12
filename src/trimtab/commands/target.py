"""Reads a shrink's flags against the model: which shapes are allowed, and how many parameters."""

import math
from dataclasses import dataclass

from trimtab.checkpoint.reader import Checkpoint
from trimtab.commands.options import ShrinkOptions, bytes_of, count_of
from trimtab.errors import InputError
from trimtab.surgery import search
from trimtab.surgery.scores import scores_by_axis
from trimtab.surgery.shapes import Anatomy, Shape
from trimtab.surgery.surgeon import Surgeon
from trimtab.terminal import note


@dataclass(frozen=True)
class Target:
    anatomy: Anatomy
    choices: search.Choices
    scores: dict[str, str]
    budget: int | None  # the most parameters, where --keep or --size set that
    max_kl: float | None  # where --max-kl alone is the target

    @property
    def most_parameters(self) -> int:
        return min(self.budget or self.anatomy.parameters, self.anatomy.count(search.largest(self.choices)))

    def choose(self, surgeon: Surgeon) -> Shape:
        if self.budget is not None:
            return surgeon.best_mix(self.choices, self.budget)
        if self.max_kl is not None:
            if (shape := surgeon.smallest_within(self.choices, self.max_kl)) == self.anatomy.full:
                note(f"No cut stays within --max-kl {self.max_kl:g}, so the model is kept whole.")
            return shape
        return search.largest(self.choices)


def read_target(options: ShrinkOptions, checkpoint: Checkpoint) -> Target:
    depth = len(checkpoint.layers)
    # A layer that is partly inside the protected share is protected.
    protected = count_of(options.protect, depth, math.ceil)
    anatomy = Anatomy(checkpoint, protected)
    amounts = {axis: amount for axis in Shape._fields if (amount := getattr(options, axis))}
    named = {axis: count_of(amount, getattr(anatomy.full, axis)) for axis, amount in amounts.items()}
    if amounts.get("neurons", "").endswith("%") and named["neurons"] < anatomy.full.neurons:
        named["neurons"] -= named["neurons"] % anatomy.width_step
    choices = anatomy.choices(named)

    budget = _budget(options, checkpoint)
    if budget is not None and budget < (least := anatomy.count(search.smallest(choices))):
        asked = f"--keep {options.keep}" if options.keep else f"--size {options.size}"
        raise InputError(
            f"{asked} is out of reach: the smallest cut keeps {least:,} parameters, or "
            f"{least / anatomy.parameters:.1%} and {least * checkpoint.dtype.itemsize / 1e6:,.1f} MB; ask for more."
        )
    searching = budget is not None or not named
    axes = [axis for axis in Shape._fields if axis in named or (searching and len(choices[axis]) > 1)]
    scores = scores_by_axis(options.score, axes, repair=not options.no_repair)
    return Target(anatomy, choices, scores, budget, options.max_kl if budget is None and not named else None)


def _budget(options: ShrinkOptions, checkpoint: Checkpoint) -> int | None:
    if options.keep:
        return count_of(options.keep, checkpoint.parameters)
    if options.size:
        stored = sum(file.stat().st_size for file in checkpoint.source.weight_files)
        return checkpoint.parameters + (bytes_of(options.size) - stored) // checkpoint.dtype.itemsize
    return None
