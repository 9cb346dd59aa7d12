"""Reads a shrink's flags against the model: which shapes are allowed, and how large they may be."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from trimtab.checkpoint.config import BROKEN_PERIOD, breaks_period
from trimtab.checkpoint.reader import DRAFT, Checkpoint
from trimtab.commands.shrink import ShrinkOptions
from trimtab.errors import InputError
from trimtab.prune import search
from trimtab.prune.assembly import check_drafts
from trimtab.prune.observations import Observations
from trimtab.prune.plan import Plan
from trimtab.prune.pruner import Pruner
from trimtab.prune.scores import Means, scores_by_axis
from trimtab.prune.search_space import SearchSpace
from trimtab.prune.selection import check_balance
from trimtab.prune.sizes import Shape, Sizes
from trimtab.terminal import note
from trimtab.values import bytes_of, count_of


@dataclass(frozen=True)
class Target:
    options: ShrinkOptions
    space: SearchSpace
    choices: search.Choices
    scores: dict[str, str]
    budget: tuple[Sizes, int] | None  # how shapes are weighed and the most that one may, under --keep or --size

    @cached_property
    def most_bytes(self) -> int:
        """What the weights will take at most; under `--keep`, an estimate."""
        largest, weigh = search.largest(self.choices), self.space.bytes(self.options.keep_mtp)
        shapes = search.frontier(self.choices, *self.budget) if self.budget else [largest]
        return max(weigh(shape._replace(experts=self.options.pad_to or shape.experts)) for shape in shapes)

    def plan(self, pruner: Pruner) -> Plan:
        checkpoint, options, shape = pruner.checkpoint, self.options, self._choose(pruner)
        plan = pruner.plan(shape, padding=options.pad_to - shape.experts if options.pad_to else 0)
        if checkpoint.drafts or any(map(DRAFT.search, checkpoint.outer)):
            plan.keeps_mtp = options.keep_mtp or plan.changes_nothing
            if not plan.keeps_mtp:
                note("The multi-token prediction head is dropped; --keep-mtp would cut it to match.")
        if plan.repair and plan.cuts and not checkpoint.family.adds_mlp:
            note("In this family repair can mend each MLP's own output, but not drift or the loss of whole layers.")
        if breaks_period(checkpoint, plan.kept_layers):
            note(BROKEN_PERIOD)
        saved, groups = pruner.saved_observations, self.space.groups
        if saved and saved.imported and groups > 1 and not options.balance_groups:
            for index in plan.kept_layers:
                check_balance(pruner.select(plan, index, groups=1), self.space.full.experts, groups)
        return plan

    def _choose(self, pruner: Pruner) -> Shape:
        if self.budget:
            return pruner.best_mix(self.choices, *self.budget)
        if self.options.searches and (limit := self.options.max_kl) is not None:
            if (shape := pruner.smallest_within(self.choices, limit)) == self.space.full:
                note(f"No cut stays within --max-kl {limit:g}, so the model is kept whole.")
            return shape
        return search.largest(self.choices)


def read_target(options: ShrinkOptions, checkpoint: Checkpoint, saved: Observations | None) -> Target:
    # A layer that is partly inside the protected share is protected.
    space = SearchSpace(checkpoint, count_of(options.protect, len(checkpoint.layers), math.ceil))
    imported = bool(saved and saved.imported)
    named = _counts(options, space, imported)
    choices = space.choices(named)
    if options.pad_to:
        space.check_padding(options.pad_to, choices["experts"][-1])
    if options.balance_groups and not (imported and space.groups > 1):
        raise InputError("--balance-groups is for REAP's observations of a model with routing groups; leave it out.")
    if options.keep_mtp:
        if not checkpoint.drafts:
            raise InputError(f"--keep-mtp: {checkpoint.source.name} has no multi-token prediction head; leave it out.")
        check_drafts(checkpoint, space, choices["layers"][0] if options.searches else choices["layers"][-1])

    budget = _budget(options, space)
    if budget and budget[0](smallest := search.smallest(choices)) > budget[1]:
        least, asked = (
            space.parameters(smallest),
            f"--keep {options.keep}" if options.keep else f"--size {options.size}",
        )
        weight = f"{least / checkpoint.parameters:.1%}" if options.keep else f"{budget[0](smallest) / 1e6:,.1f} MB"
        raise InputError(
            f"{asked} is out of reach: the smallest cut keeps {least:,} parameters, or {weight}; ask for more."
        )
    axes = [axis for axis in Shape._fields if axis in named or (options.searches and len(choices[axis]) > 1)]
    statistics = set.intersection(*(set(saved.layers[index]) for index in space.narrowable)) if saved else None
    scores = scores_by_axis(options.score, axes, Means(statistics, bool(options.data), not options.no_repair))
    return Target(options, space, choices, scores, budget)


def _counts(options: ShrinkOptions, space: SearchSpace, imported: bool) -> dict[str, int]:
    """The axes that the user named. A share rounds down to a count that is possible, unless REAP's rule decides."""
    counts = {}
    for axis, full in space.full._asdict().items():
        if amount := getattr(options, axis):
            counts[axis] = count_of(amount, full)
            if axis == "experts" and amount.endswith("%") and (imported or "reap" in options.score):
                counts[axis] = full - int(full * float(1 - Fraction(amount[:-1]) / 100))
            elif amount.endswith("%") and counts[axis] < full:
                counts[axis] -= counts[axis] % {"layers": 1, "experts": space.groups, "neurons": space.width_step}[axis]
    return counts


def _budget(options: ShrinkOptions, space: SearchSpace) -> tuple[Sizes, int] | None:
    if options.keep:
        return space.parameters, count_of(options.keep, space.parameters.total)
    return (space.bytes(options.keep_mtp), bytes_of(options.size)) if options.size else None
