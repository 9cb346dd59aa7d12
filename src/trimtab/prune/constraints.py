"""Resolves the user's target against a model, and refuses one that cannot be met, before any long work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from trimtab.data.rows import Row
from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.vocabulary import Vocabulary
from trimtab.prune import search
from trimtab.prune.observations import Observations
from trimtab.prune.plan import Shape, Target
from trimtab.prune.scores import scores_by_axis
from trimtab.prune.search_space import WIDTH_STEP, SearchSpace, Sizes
from trimtab.system.terminal import note
from trimtab.values import bytes_of, count_of

ROUNDED_SHARE = 0.05  # of a width, that rounding to blocks of 256 may take
TOKEN_STEPS = 40
DSPARK = "dspark_"  # the config keys of a draft head that reads the states of certain layers


@dataclass(frozen=True)
class Constraints:
    target: Target
    space: SearchSpace
    choices: search.Choices
    scores: dict[str, str]  # by axis
    vocabulary: Vocabulary | None  # under --vocabulary
    token_counts: Sequence[int]  # that it may keep, in ascending order

    def dropped_rows(self, tokens: int | None) -> int:
        """Return how many of the embedding's rows go when so many tokens stay. Spare rows go with the first token."""
        return self.vocabulary.rows - tokens if self.vocabulary and tokens and tokens < self.vocabulary.most else 0

    def budget(self, tokens: int | None) -> tuple[Sizes, int] | None:
        """Return, under --keep or --size, how shapes are sized and the largest size allowed beside so many tokens."""
        target = self.target
        space = self.space
        smallest = search.smallest(self.choices)
        if target.keep:
            size = space.parameters
            limit = count_of(target.keep, space.parameters.total)
            asked = f"--keep {target.keep}"
        elif target.size:
            size = space.bytes(target.keep_mtp)
            limit = bytes_of(target.size)
            asked = f"--size {target.size}"
        else:
            return None
        dropped = self.dropped_rows(tokens)
        saved = dropped * size.token
        least = size(smallest) - saved
        if least > limit:
            kept = space.parameters(smallest) - dropped * space.parameters.token
            share = f"{least / size.total:.1%}" if target.keep else f"{least / 1e6:,.1f} MB"
            raise InputError(
                f"{asked} is out of reach: the smallest cut keeps {kept:,} parameters, or {share}; ask for more."
            )
        return size, limit + saved

    @cached_property
    def most_bytes(self) -> int:
        """Return the most bytes that the weights will take; under `--keep`, an estimate."""
        size = self.space.bytes(self.target.keep_mtp)
        budget = self.budget(self.token_counts[0])
        shapes = search.frontier(self.choices, *budget) if budget else [search.largest(self.choices)]
        return max(size(shape._replace(experts=self.target.pad_to or shape.experts)) for shape in shapes)

    def check_validation(self, rows: Sequence[Row]) -> None:
        """Refuse validation rows that give no confidence interval, where a search for `--max-kl` needs one."""
        groups = {row.group for row in rows if any(row.scored)}
        if self.target.searches and not (self.target.keep or self.target.size) and len(groups) < 2:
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
    axes = [axis for axis in Shape._fields if axis in named or (target.searches and len(choices[axis]) > 1)]
    statistics = set.intersection(*(set(saved.layers[index]) for index in space.narrowable)) if saved else None
    scores = scores_by_axis(target.score, axes, statistics, has_data, repair=not target.no_repair)
    vocabulary = Vocabulary(checkpoint) if target.vocabulary else None
    counts = _token_counts(target.vocabulary or "", vocabulary) if vocabulary else [checkpoint.config.vocab_size]
    constraints = Constraints(target, space, choices, scores, vocabulary, counts)
    constraints.budget(counts[0])
    width = named.get("neurons", 0)
    if width % WIDTH_STEP and width < space.full.neurons:
        note(
            f"A width of {width:,} is no multiple of {WIDTH_STEP}, so a GGUF would store every down projection in F16."
        )
    return constraints


def _counts(target: Target, space: SearchSpace, imported: bool) -> dict[str, int]:
    """Return the count of each named axis. A share rounds down to a possible count, unless REAP's rule decides."""
    counts = {}
    for axis, full in space.full._asdict().items():
        amount = getattr(target, axis)
        if amount:
            counts[axis] = count_of(amount, full)
            if axis == "experts" and amount.endswith("%") and (imported or "reap" in target.score):
                counts[axis] = full - int(full * float(1 - Fraction(amount[:-1]) / 100))
            elif amount.endswith("%") and counts[axis] < full:
                steps = {"layers": 1, "experts": space.groups, "neurons": _block_for(counts[axis], space)}
                counts[axis] -= counts[axis] % steps[axis]
    return counts


def _block_for(width: int, space: SearchSpace) -> int:
    """Return the block size that a width is rounded down to: the largest that the model has and that costs little."""
    usual, wide = (math.lcm(block, space.width_step) for block in (WIDTH_STEP, search.ROUND_WIDTH))
    if not space.full.neurons % wide and width % wide <= ROUNDED_SHARE * width:
        return wide
    return usual if width >= usual else space.width_step


def _token_counts(amount: str, vocabulary: Vocabulary) -> list[int]:
    fewest = vocabulary.fewest
    most = vocabulary.most
    if amount == "auto":
        return sorted({fewest, *(max(fewest, round(most * 0.9**step)) for step in range(TOKEN_STEPS))})
    count = count_of(amount, most)
    if count > most:
        raise InputError(f"--vocabulary {amount}: the model has only {most:,} tokens; keep that many or fewer.")
    if count < fewest:
        raise InputError(f"--vocabulary {amount}: bytes and control tokens alone are {fewest:,}; keep at least those.")
    return [count]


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
