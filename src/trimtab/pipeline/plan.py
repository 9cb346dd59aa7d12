"""Step 3: spends the bytes where they buy most. A size and a limit are two small planners over one search."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from trimtab.errors import InputError
from trimtab.evaluate.gate import Gate
from trimtab.formats.safetensors.config import BROKEN_PERIOD, breaks_period
from trimtab.layerwise import ranks
from trimtab.pipeline.advice import suggest_vocabulary
from trimtab.pipeline.compress import compress
from trimtab.pipeline.compressor import select_kept
from trimtab.pipeline.constraints import rows_for
from trimtab.pipeline.gate import judge_attempt
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Outcome, Recipe
from trimtab.pipeline.limit import Judgement, smallest_size
from trimtab.pipeline.measure import Measurements
from trimtab.pipeline.reap import check_reference
from trimtab.pipeline.runoff import RunoffScore, open_runoff, runoff_score
from trimtab.pipeline.search import Candidate, Search
from trimtab.pipeline.target import Planned, Target
from trimtab.pipeline.trials import Trials
from trimtab.prune.losses import PruningLosses
from trimtab.prune.plan import FrontierPoint, Plan, largest, smallest
from trimtab.prune.scores import check_balance
from trimtab.system.progress import numbered
from trimtab.system.terminal import note

FIRST_AIM = 0.04  # the KL at which a search for --max-drop alone starts
GENEROUS_KL = 0.05  # of quantizing alone, under which pruning could gain too little to pay for its trials
FRONTIER_SIZES = (0.7, 0.8, 0.9, 1.1, 1.25, 1.5, 1.8)  # times the chosen one


def plan(inputs: Inputs, target: Target, measurements: Measurements, work: Path) -> Planned:
    """Find the recipe, and for a quantized model the best shape at each size nearby."""
    planner = _Planner(inputs, target, measurements, work)
    if inputs.job.goal.within_limits:
        recipe = planner.for_limit()
    elif target.size_limit:
        recipe = planner.for_size(target.size_limit)
    else:
        recipe = planner.as_named()
    _check_selection(inputs, measurements, recipe.plan)
    if recipe.plan.repair and recipe.plan.cuts and not inputs.checkpoint.family.adds_mlp:
        note("In this family repair can refit each MLP's own output, but not undo drift or the loss of whole layers.")
    if inputs.job.pruning and inputs.job.out:
        note(f"Plan: {recipe.describe()}")
    frontier = []
    if target.quantizes:
        frontier = planner.frontier(recipe)
        suggest_vocabulary(inputs, target.sizes, recipe)
    else:
        recipe = replace(recipe, plan=_with_draft_head(inputs, recipe.plan))
        if breaks_period(inputs.checkpoint, recipe.plan.kept_layers):
            note(BROKEN_PERIOD)
    return Planned(inputs, target, Outcome(recipe, frontier, inputs.calibration_tokens, inputs.written_tokens))


class _Planner:
    def __init__(self, inputs: Inputs, target: Target, measurements: Measurements, work: Path) -> None:
        self._inputs = inputs
        self._target = target
        self._measurements = measurements
        self._work = work
        self._trials = Trials(inputs, measurements, work, samples_layers=target.quantizes)
        self._attempts: dict[int, tuple[Recipe, float]] = {}  # of a search for a limit, by size, with their KL

        full = inputs.constraints.space.full
        priors = measurements.fisher.priors(full) if measurements.fisher else {}
        self._pruning = PruningLosses(full, priors, self._trials.estimate_kl, inputs.job.effort.trials)
        self._vocabularies = self._vocabulary_losses()
        self._sensitivity = measurements.sensitivity
        self._search = self._new_search()

    def as_named(self) -> Recipe:
        [vocabulary] = self._vocabularies
        return self._recipe(Candidate(0, largest(self._target.choices), vocabulary), None)

    def for_size(self, size: int) -> Recipe:
        if size < self._search.least:  # `--vocabulary auto` kept more tokens than the fewest
            raise InputError("The size is out of reach beside the tokens that the data needs; ask for more.")
        may_prune = smallest(self._target.choices) != largest(self._target.choices)
        if self._target.quantizes and may_prune and math.isfinite(self._search.unpruned(size).kl):
            recipe = self._pruned_only_if_better(size)
        else:
            recipe = self._best_recipe(size)
        if recipe.bytes > size:
            excess = recipe.bytes - size
            raise InputError(f"--size is out of reach by {excess:,} bytes of these tokens; ask for that much more.")
        return recipe

    def for_limit(self) -> Recipe:
        job = self._inputs.job
        max_kl = job.criteria.limits.max_kl
        aim = FIRST_AIM if max_kl is None else max_kl
        if self._target.quantizes and not self._inputs.search_gate:  # a dry run makes no files
            return self._best_recipe(self._search.size_for(aim))

        announce = numbered("Attempt", job.effort.attempts)

        def attempt(size: int) -> Judgement:
            recipe = self._best_recipe(size)
            announce(recipe.describe())
            kl, judgement = self._judge(recipe)
            self._attempts[size] = recipe, kl
            return judgement

        recipe, _ = self._attempts.pop(smallest_size(self._search.size_for, attempt, aim, job.effort.attempts))
        if not (self._target.quantizes or recipe.plan.cuts):
            note(f"No pruning stays within --max-kl {aim:g}, so the model is kept whole.")
        return self._with_trials(recipe)

    def frontier(self, chosen: Recipe) -> list[FrontierPoint]:
        if chosen.estimated_kl is None or not self._inputs.job.goal.needs_search:
            return []
        points = [self._point_of(chosen, chosen.estimated_kl, estimated=True, chosen=True)]
        points += [self._point_of(recipe, kl, estimated=False, chosen=False) for recipe, kl in self._attempts.values()]
        pruning_paid = chosen.plan.shape != largest(self._target.choices)
        for factor in FRONTIER_SIZES:
            size = round(chosen.bytes * factor)
            if self._search.least <= size <= self._search.most:
                kl, shape, vocabulary = self._search.unpruned(size)
                if pruning_paid or math.isinf(kl):
                    kl, shape, vocabulary = self._search.estimate(size)
                points.append(
                    FrontierPoint(bytes=size, kl=kl, estimated=True, vocabulary=vocabulary, **shape._asdict())
                )
        return sorted(points, key=lambda point: point.bytes)

    def _point_of(self, recipe: Recipe, kl: float, *, estimated: bool, chosen: bool) -> FrontierPoint:
        plan = recipe.plan
        vocabulary = plan.vocabulary.kept if plan.vocabulary else self._inputs.checkpoint.config.vocab_size
        return FrontierPoint(
            bytes=recipe.bytes, kl=kl, estimated=estimated, chosen=chosen, vocabulary=vocabulary, **plan.shape._asdict()
        )

    def _pruned_only_if_better(self, size: int) -> Recipe:
        """Plan for a size that quantizing alone can reach. That file is made first, and any pruned one must beat it."""
        whole = self._fitting(self._search.unpruned, size)
        if whole.bytes > size:
            return self._best_recipe(size)
        named = self._pruning.estimate(whole.plan.shape)  # the loss of what the user asked to prune
        estimate = self._search.unpruned(size).kl - named
        runoff = open_runoff(self._inputs) if estimate > GENEROUS_KL else None
        if not runoff:
            return whole
        if self._inputs.job.out is None:
            return self._best_recipe(size)

        note("Pruning might beat quantizing alone here, so that file is made and measured first.")
        whole_score = self._runoff_score(runoff, whole)
        if not named and math.isfinite(whole_score.kl):
            self._rescale_quantizing(whole_score.kl / estimate)
            whole = replace(whole, estimated_kl=whole_score.kl)
        if whole_score.kl < GENEROUS_KL:
            return whole
        pruned = self._best_recipe(size)
        if pruned.plan.shape != whole.plan.shape and self._runoff_score(runoff, pruned).loss < whole_score.loss:
            return pruned
        return self._with_trials(whole)

    def _runoff_score(self, runoff: Gate, recipe: Recipe) -> RunoffScore:
        note(f"Candidate: {recipe.describe()}")
        model = compress(self._inputs, self._target, self._measurements, recipe, self._work)
        return runoff_score(runoff, self._target, model, "The candidate")

    def _rescale_quantizing(self, factor: float) -> None:
        """Correct the estimates of what quantizing loses, so that pruning is weighed against what it really does."""
        if self._sensitivity:
            by_name = {name: factor * cost for name, cost in self._sensitivity.by_name.items()}
            self._sensitivity = replace(self._sensitivity, by_name=by_name)
            self._search = self._new_search()

    def _new_search(self) -> Search:
        sensitivities = self._sensitivity.by_name if self._sensitivity else None
        target = self._target
        margin = self._inputs.job.effort.pruning_margin
        return Search(target.choices, target.sizes, self._pruning, self._vocabularies, sensitivities, margin)

    def _with_trials(self, recipe: Recipe) -> Recipe:
        return replace(recipe, plan=recipe.plan.model_copy(update={"trials": self._trials.done}))

    def _best_recipe(self, size: int) -> Recipe:
        return self._fitting(self._search.best, size)

    def _fitting(self, choose: Callable[[int], Candidate], size: int) -> Recipe:
        """The kept tokens may be longer than was estimated. Then the choice gets that much less."""
        budget = size
        while True:
            recipe = self._recipe(choose(budget), size)
            budget -= recipe.bytes - size
            if recipe.bytes <= size or budget < self._search.least:
                return recipe

    def _recipe(self, candidate: Candidate, size: int | None) -> Recipe:
        plan = self._trials.plan_for(candidate.shape, candidate.vocabulary)
        ranking = self._measurements.token_ranking
        tokens = ranking.kept(plan.vocabulary.kept) if ranking and plan.vocabulary else None
        recipe = self._target.choose_types(Recipe(plan, tokens), self._sensitivity, size)
        if recipe.estimated_kl is None:
            return recipe
        besides_types = self._pruning.estimate(candidate.shape) + self._vocabularies[candidate.vocabulary]
        return replace(recipe, estimated_kl=recipe.estimated_kl + besides_types)

    def _judge(self, recipe: Recipe) -> tuple[float, Judgement]:
        """A quantized model has to be written to be run. A checkpoint is judged without taking its disk."""
        inputs = self._inputs
        if inputs.search_gate:
            model = compress(inputs, self._target, self._measurements, recipe, self._work)
            judged = judge_attempt(inputs.search_gate, self._target, model) if ranks.is_main() else None
            return cast(tuple[float, Judgement], ranks.broadcast(judged))
        if not recipe.plan.cuts:
            return 0, Judgement(True, None)
        figures = self._trials.run(recipe.plan, inputs.calibration)
        return figures.kl, Judgement.of(figures.kl_interval, inputs.job.criteria.limits.max_kl, passes_the_rest=True)

    def _vocabulary_losses(self) -> dict[int, float]:
        """Return the estimated KL of each vocabulary that may be kept. Only bits can be weighed against tokens."""
        constraints = self._inputs.constraints
        ranking = self._measurements.token_ranking
        sizes = constraints.vocabulary_sizes
        if not (ranking and constraints.vocabulary):
            return dict.fromkeys(sizes, 0)
        weighs_bits = self._target.quantizes and self._inputs.job.goal.needs_search
        if constraints.pruning.vocabulary == "auto" and not weighs_bits:
            sizes = [rows_for(ranking.auto, constraints.vocabulary)]
        return {rows: ranking.loss(rows) for rows in sizes}


def _check_selection(inputs: Inputs, measurements: Measurements, plan: Plan) -> None:
    """Hold the kept experts to REAP's own rules and results, where the job has them."""
    space = inputs.constraints.space
    saved = inputs.saved_observations
    if saved and saved.imported and space.groups > 1 and not inputs.constraints.pruning.balance_groups:
        for index in plan.kept_layers:
            kept = select_kept(inputs.checkpoint, measurements, plan, index, groups=1)
            check_balance(kept, space.full.experts, space.groups)
    if inputs.reference:
        selection = [
            select_kept(inputs.checkpoint, measurements, plan, index, space.groups) for index in plan.kept_layers
        ]
        check_reference(inputs.checkpoint, inputs.reference, selection)
        note(f"Every layer keeps the same experts as {inputs.reference.source.name}.")


def _with_draft_head(inputs: Inputs, plan: Plan) -> Plan:
    """Decide whether a checkpoint keeps its multi-token prediction head."""
    if not inputs.checkpoint.has_draft_head:
        return plan
    keeps = inputs.constraints.pruning.keep_mtp or plan.changes_nothing
    if not keeps:
        note("The multi-token prediction head is dropped; --keep-mtp would prune it to match.")
    return plan.model_copy(update={"keeps_mtp": keeps})
