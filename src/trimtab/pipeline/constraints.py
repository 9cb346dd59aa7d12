"""Resolves a job's pruning flags against a model, and refuses those that cannot be met."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.vocabulary import Vocabulary
from trimtab.pipeline.job import Job, Pruning
from trimtab.prune.observations import Observations
from trimtab.prune.plan import Choices, Shape
from trimtab.prune.scores import scores_by_axis
from trimtab.prune.space import ROUND_WIDTH, WIDTH_STEP, SearchSpace
from trimtab.system.terminal import note
from trimtab.values import count_of

ROUNDED_SHARE = 0.05  # of a width, that rounding to blocks of 256 may take
FORMAT_STEPS = {"compressed-tensors": 128, "mlx": 32}  # of widths: Marlin's tile, and MLX's smallest group
VOCABULARY_STEPS = 40
DSPARK = "dspark_"  # the config keys of a draft head that reads the states of certain layers


@dataclass(frozen=True)
class Constraints:
    pruning: Pruning
    space: SearchSpace
    choices: Choices
    scores: dict[str, str]  # by axis
    vocabulary: Vocabulary | None  # under --vocabulary
    vocabulary_sizes: Sequence[int]  # the rows that the embedding may keep, in ascending order


def resolve_constraints(job: Job, checkpoint: Checkpoint, saved: Observations | None) -> Constraints:
    pruning = job.pruning or Pruning()
    is_from_reap = bool(saved and saved.imported)
    # A layer that is partly inside the protected share is protected.
    protected = count_of(pruning.protect, len(checkpoint.layers), math.ceil)
    periodic = job.format == "mlx" and bool(checkpoint.family.mlx and checkpoint.family.mlx.periodic)
    space = SearchSpace(checkpoint, protected, FORMAT_STEPS.get(job.format, 1), periodic)
    named = _named_counts(pruning, space, is_from_reap)
    searches = bool(job.pruning) and pruning.searches and job.goal.needs_search
    choices = space.choices(named, others_are_free=searches)

    if pruning.pad_to:
        space.check_padding(pruning.pad_to, choices["experts"][-1])
    if pruning.balance_groups and not (is_from_reap and space.groups > 1):
        raise InputError("--balance-groups is for REAP's observations of a model with routing groups; leave it out.")
    if pruning.keep_mtp:
        _check_drafts(checkpoint, space, choices["layers"][0])

    axes = [axis for axis in Shape._fields if axis in named or len(choices[axis]) > 1]
    statistics = set.intersection(*(set(saved.layers[index]) for index in space.narrowable)) if saved else None
    scores = scores_by_axis(pruning.scores, axes, statistics, bool(job.data.files), pruning.repair)

    vocabulary = None
    vocabulary_sizes = [checkpoint.config.vocab_size]
    if pruning.vocabulary:
        vocabulary = Vocabulary(checkpoint)
        vocabulary_sizes = [rows_for(count, vocabulary) for count in _token_counts(pruning.vocabulary, vocabulary)]

    width = choices["neurons"][-1]
    if width % WIDTH_STEP and width < space.full.neurons:
        note(f"A width of {width:,} is no multiple of {WIDTH_STEP}, so a GGUF would store each down projection in F16.")
    return Constraints(pruning, space, choices, scores, vocabulary, vocabulary_sizes)


def rows_for(tokens: int, vocabulary: Vocabulary) -> int:
    """Return the embedding's rows when so many tokens stay. Its spare rows go with the first token that goes."""
    return tokens if tokens < vocabulary.most else vocabulary.rows


def _named_counts(pruning: Pruning, space: SearchSpace, is_from_reap: bool) -> dict[str, int]:
    """Return the count of each named axis. A share rounds down to a possible count, unless REAP's rule decides."""
    counts = {}
    for axis, full in space.full._asdict().items():
        amount = getattr(pruning, axis)
        if not amount:
            continue
        count = count_of(amount, full)
        is_share = amount.endswith("%")
        if is_share and axis == "experts" and (is_from_reap or "reap" in pruning.scores):
            pruned_share = 1 - Fraction(amount[:-1]) / 100
            count = full - int(full * float(pruned_share))
        elif is_share and count < full:
            steps = {"layers": 1, "experts": space.groups, "neurons": _block_for(count, space)}
            count -= count % steps[axis]
        counts[axis] = count
    return counts


def _block_for(width: int, space: SearchSpace) -> int:
    """Return the block size that a width is rounded down to: the largest that the model has and that costs little."""
    usual = math.lcm(WIDTH_STEP, space.width_step)
    wide = math.lcm(ROUND_WIDTH, space.width_step)
    if not space.full.neurons % wide and width % wide <= ROUNDED_SHARE * width:
        return wide
    return usual if width >= usual else space.width_step


def _token_counts(amount: str, vocabulary: Vocabulary) -> list[int]:
    fewest = vocabulary.fewest
    most = vocabulary.most
    if amount == "auto":
        counts = (round(most * 0.9**step) for step in range(VOCABULARY_STEPS))
        return sorted({fewest, *(count for count in counts if count > fewest)})
    count = count_of(amount, most)
    if count > most:
        raise InputError(f"--vocabulary {amount}: the model has only {most:,} tokens; keep that many or fewer.")
    if count < fewest:
        raise InputError(f"--vocabulary {amount}: bytes and control tokens alone are {fewest:,}; keep at least those.")
    return [count]


def _check_drafts(checkpoint: Checkpoint, space: SearchSpace, fewest_layers: int) -> None:
    """Refuse a draft head that cannot be pruned to match. It takes its counts from the model's config."""
    if not checkpoint.drafts:
        raise InputError(f"--keep-mtp: {checkpoint.source.name} has no multi-token prediction head; leave it out.")
    if fewest_layers < space.full.layers and any(key.startswith(DSPARK) for key in checkpoint.source.config):
        raise InputError("--keep-mtp: this draft head reads certain layers, so none can go; give --layers 100%.")
    for prefix in checkpoint.drafts:
        layer = checkpoint.block(prefix)
        is_pruned = layer.mlps and bool(layer.experts) == space.has_experts
        if is_pruned and (len(layer.mlps), layer.width) != (space.full.experts, space.full.neurons):
            raise InputError(
                f"--keep-mtp: {prefix} does not have the counts in the model's config; leave the flag out to drop it."
            )
