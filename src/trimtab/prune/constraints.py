"""Resolves the user's target against a model, and refuses one that cannot be met, before any long work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from trimtab.checkpoint.reader import Checkpoint
from trimtab.data.rows import Row
from trimtab.data.splits import FEWEST_GATE_RECORDS
from trimtab.errors import InputError
from trimtab.prune import search
from trimtab.prune.observations import Observations
from trimtab.prune.plan import Shape, Target
from trimtab.prune.scores import scores_by_axis
from trimtab.prune.search_space import SearchSpace, Sizes
from trimtab.values import bytes_of, count_of

DSPARK = "dspark_"  # the config keys of a draft head that reads the states of certain layers


@dataclass(frozen=True)
class Constraints:
    target: Target
    space: SearchSpace
    choices: search.Choices
    scores: dict[str, str]  # by axis
    budget: tuple[Sizes, int] | None  # how shapes are sized and the largest size allowed, under --keep or --size

    @cached_property
    def most_bytes(self) -> int:
        """Return the most bytes that the weights will take; under `--keep`, an estimate."""
        size = self.space.bytes(self.target.keep_mtp)
        shapes = search.frontier(self.choices, *self.budget) if self.budget else [search.largest(self.choices)]
        return max(size(shape._replace(experts=self.target.pad_to or shape.experts)) for shape in shapes)

    def check_validation(self, rows: Sequence[Row]) -> None:
        """Refuse validation rows that give no confidence interval, where a search for `--max-kl` needs one."""
        records = {row.record for row in rows if any(row.scored)}
        if self.target.searches and not self.budget and len(records) < FEWEST_GATE_RECORDS:
            raise InputError(
                "--max-kl alone needs several records to choose on, and an eighth of the tokens holds only one; "
                "raise --tokens, or give more records."
            )


def resolve_target(target: Target, checkpoint: Checkpoint, saved: Observations | None, has_data: bool) -> Constraints:
    # A layer that is partly inside the protected share is protected.
    space = SearchSpace(checkpoint, count_of(target.protect, len(checkpoint.layers), math.ceil))
    imported = bool(saved and saved.imported)
    named = _counts(target, space, imported)
    choices = space.choices(named)
    if target.pad_to:
        space.check_padding(target.pad_to, choices["experts"][-1])
    if target.balance_groups and not (imported and space.groups > 1):
        raise InputError("--balance-groups is for REAP's observations of a model with routing groups; leave it out.")
    if target.keep_mtp:
        _check_drafts(checkpoint, space, choices["layers"][0] if target.searches else choices["layers"][-1])
    budget = _budget(target, space, search.smallest(choices))
    axes = [axis for axis in Shape._fields if axis in named or (target.searches and len(choices[axis]) > 1)]
    statistics = set.intersection(*(set(saved.layers[index]) for index in space.narrowable)) if saved else None
    scores = scores_by_axis(target.score, axes, statistics, has_data, repair=not target.no_repair)
    return Constraints(target, space, choices, scores, budget)


def _counts(target: Target, space: SearchSpace, imported: bool) -> dict[str, int]:
    """Return the count of each named axis. A share rounds down to a possible count, unless REAP's rule decides."""
    counts = {}
    for axis, full in space.full._asdict().items():
        if amount := getattr(target, axis):
            counts[axis] = count_of(amount, full)
            if axis == "experts" and amount.endswith("%") and (imported or "reap" in target.score):
                counts[axis] = full - int(full * float(1 - Fraction(amount[:-1]) / 100))
            elif amount.endswith("%") and counts[axis] < full:
                counts[axis] -= counts[axis] % {"layers": 1, "experts": space.groups, "neurons": space.width_step}[axis]
    return counts


def _budget(target: Target, space: SearchSpace, smallest: Shape) -> tuple[Sizes, int] | None:
    if target.keep:
        size, limit = space.parameters, count_of(target.keep, space.parameters.total)
        asked, least = f"--keep {target.keep}", f"{size(smallest) / size.total:.1%}"
    elif target.size:
        size, limit = space.bytes(target.keep_mtp), bytes_of(target.size)
        asked, least = f"--size {target.size}", f"{size(smallest) / 1e6:,.1f} MB"
    else:
        return None
    if size(smallest) > limit:
        kept = f"{space.parameters(smallest):,} parameters, or {least}"
        raise InputError(f"{asked} is out of reach: the smallest cut keeps {kept}; ask for more.")
    return size, limit


def _check_drafts(checkpoint: Checkpoint, space: SearchSpace, fewest_layers: int) -> None:
    """Refuse a draft head that cannot be cut to match. It takes its counts from the model's config."""
    if not checkpoint.drafts:
        raise InputError(f"--keep-mtp: {checkpoint.source.name} has no multi-token prediction head; leave it out.")
    if fewest_layers < space.full.layers and any(key.startswith(DSPARK) for key in checkpoint.source.config):
        raise InputError("--keep-mtp: this draft head reads certain layers, so none can go; give --layers 100%.")
    for prefix in checkpoint.drafts:
        layer = checkpoint.block(prefix)
        is_cut = layer.mlps and bool(layer.experts) == space.has_experts
        if is_cut and (len(layer.mlps), layer.mlps[0].width) != (space.full.experts, space.full.neurons):
            raise InputError(
                f"--keep-mtp: {prefix} does not have the counts in the model's config; leave the flag out to drop it."
            )
