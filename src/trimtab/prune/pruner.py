"""Turns a target into a plan, and a plan into layers. Each measurement is made once, when it is first needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from trimtab.data.calibration import Calibration
from trimtab.data.rows import Row, count_tokens, first_rows
from trimtab.evaluate.compare import compare
from trimtab.evaluate.figures import Figures, summarize
from trimtab.formats.safetensors.config import BROKEN_PERIOD, breaks_period, changed_config, width_settings
from trimtab.formats.safetensors.reader import DRAFT, Checkpoint
from trimtab.formats.safetensors.skeleton import build_skeleton, layers_of
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal, LayerLoop
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.predictor import predictions, scored_blocks
from trimtab.prune import search
from trimtab.prune.ablation import removal_losses
from trimtab.prune.constraints import Constraints
from trimtab.prune.cut import CutLayer, KeptLayer, cut
from trimtab.prune.fisher import Fisher
from trimtab.prune.observations import Observations, observe_layers
from trimtab.prune.plan import EFFORTS, Axis, Plan, Shape, Trial
from trimtab.prune.reap import check_reference
from trimtab.prune.repair import Repairer
from trimtab.prune.scores import REFIT, SCORES, check_balance, select
from trimtab.prune.vocabulary import TokenRanking, rank_tokens
from trimtab.system.terminal import countdown, note

PROXY_TRAIN_TOKENS = 2560
TOKEN_POWER = 0.15  # a repaired cut's KL falls about as this power of the tokens
PROXY_VALIDATION_TOKENS = 256


@dataclass
class Pruner:
    layerwise: LayerwiseModel
    constraints: Constraints
    calibration: Calibration  # it has no rows in a plain cut from saved observations, which runs nothing
    journal: Journal
    saved: Observations | None
    more_rows: Sequence[Row] = ()  # of the data, which only tell what tokens occur

    def __post_init__(self) -> None:
        self.checkpoint = self.layerwise.checkpoint
        self.target, self.space = self.constraints.target, self.constraints.space
        self.repair = not self.target.no_repair
        self.trials = list[Trial]()
        most = EFFORTS[self.target.effort].trials
        self.losses = search.CutLosses(self.space.full, lambda: self._fisher.priors(self.space), self._proxy_loss, most)
        self._announce = countdown("Trial", most)

    @cached_property
    def token_ranking(self) -> TokenRanking | None:
        vocabulary = self.constraints.vocabulary
        if not vocabulary:
            return None
        return rank_tokens(vocabulary, self.layerwise, self.calibration, self.more_rows, self.journal)

    def kept_tokens(self, plan: Plan) -> list[int] | None:
        return self.token_ranking.kept(plan.vocabulary.kept) if plan.vocabulary and self.token_ranking else None

    @cached_property
    def observations(self) -> Observations:
        return self.saved or observe_layers(self.layerwise, self.calibration, self.journal)

    def plan(self, reference: Checkpoint | None) -> Plan:
        """Choose the shape and the layers to remove. A `reference` that REAP pruned must keep the same experts."""
        checkpoint = self.checkpoint
        target = self.target
        tokens = self.constraints.token_counts[0]
        if target.vocabulary == "auto" and self.token_ranking:
            tokens = self.token_ranking.auto
        shape = self._choose_shape(tokens)
        plan = self.plan_for(shape, tokens, padding=target.pad_to - shape.experts if target.pad_to else 0)
        if checkpoint.drafts or any(map(DRAFT.search, checkpoint.outer)):
            plan.keeps_mtp = target.keep_mtp or plan.changes_nothing
            if not plan.keeps_mtp:
                note("The multi-token prediction head is dropped; --keep-mtp would cut it to match.")
        if plan.repair and plan.cuts and not checkpoint.family.adds_mlp:
            note("In this family repair can mend each MLP's own output, but not drift or the loss of whole layers.")
        if breaks_period(checkpoint, plan.kept_layers):
            note(BROKEN_PERIOD)
        if self.saved and self.saved.imported and self.space.groups > 1 and not target.balance_groups:
            for index in plan.kept_layers:
                check_balance(self.select(plan, index, groups=1), self.space.full.experts, self.space.groups)
        if reference:
            check_reference(checkpoint, reference, [self.select(plan, index) for index in plan.kept_layers])
            note(f"Every layer keeps the same experts as {reference.source.name}.")
        return plan

    def select(self, plan: Plan, index: int, groups: int | None = None) -> KeptLayer:
        statistics = self.observations.layers[index] if plan.cuts else {}
        return select(index, self.checkpoint.layer(index), statistics, plan, groups or self.space.groups)

    def loop(self, plan: Plan, name: str) -> LayerLoop:
        label = "Cutting and repairing" if plan.repair and plan.cuts else "Cutting"
        return self.journal.loop(name, plan.kept_layers, label)

    def layers(
        self, plan: Plan, loop: LayerLoop, calibration: Calibration
    ) -> Iterator[tuple[CutLayer, dict[str, ChunkedTensor]]]:
        """Yield the loop's remaining layers, each cut and repaired on demand, with the states that a resume needs."""
        kept = plan.kept_layers
        repairer = self._repairer(plan, loop, calibration)
        skeletons = self.skeletons(plan) if repairer else nn.ModuleList()
        for index in loop:
            layer = cut(self.checkpoint.layer(index), self.select(plan, index))
            if repairer:
                layer = repairer.repair(layer, skeletons[index], plan.stands_for(index))
            yield layer, repairer.carried() if repairer and index != kept[-1] else {}
            del layer

    def fisher_for(self, plan: Plan) -> Fisher | None:
        """Return what a full repair weighs directions by. Where only experts go, that measures no better than none."""
        return None if set(plan.cuts) <= {"experts"} or not self.checkpoint.family.adds_mlp else self._fisher

    def _choose_shape(self, tokens: int) -> Shape:
        choices = self.constraints.choices
        limit = self.target.max_kl
        budget = self.constraints.budget(tokens)
        if budget:
            return search.best_mix(choices, *budget, self.losses)
        if not self.target.searches or limit is None:
            return search.largest(choices)
        self._announce = countdown("Trial", EFFORTS[self.target.effort].trials + search.PATH_TRIALS)

        def within(shape: Shape) -> bool:
            # The gate will read other rows, so the whole interval has to be under the limit.
            figures = self._try(shape, self.calibration)
            return (figures.kl_interval[1] if figures.kl_interval else figures.kl) <= limit

        shape = search.smallest_within(choices, self.space.parameters, self.losses, within)
        if shape == self.space.full:
            note(f"No cut stays within --max-kl {limit:g}, so the model is kept whole.")
        return shape

    def plan_for(self, shape: Shape, tokens: int | None = None, padding: int = 0) -> Plan:
        full = self.space.full
        scores = self.constraints.scores
        dropped = self.constraints.dropped_rows(tokens)
        removed = self.space.removal(shape.layers, self._removal_losses) if shape.layers < full.layers else []
        axes = {
            name: Axis(original=original, kept=kept, score=scores[name] if kept < original else None)
            for name, original, kept in zip(Shape._fields, full, shape, strict=True)
        }
        rows = self.checkpoint.config.vocab_size
        parameters = self.space.parameters
        return Plan(
            layers=axes["layers"],
            experts=axes["experts"] if self.space.has_experts else None,
            neurons=axes["neurons"],
            vocabulary=Axis(original=rows, kept=rows - dropped, score="likelihood") if dropped else None,
            removed_layers=removed,
            padding_experts=padding,
            repair=self.repair,
            parameters_original=self.checkpoint.parameters,
            parameters=parameters(shape._replace(experts=shape.experts + padding), removed)
            - dropped * parameters.token,
            trials=self.trials,
        )

    def _repairer(self, plan: Plan, loop: LayerLoop, calibration: Calibration) -> Repairer | None:
        if not (plan.repair and plan.cuts):
            return None
        _ = self.observations  # first, so that its states are gone before repair's are made
        return Repairer(self.layerwise, calibration, self.fisher_for(plan), plan.neurons.score == REFIT, loop)

    @cached_property
    def _fisher(self) -> Fisher:
        return Fisher(self.layerwise, self.calibration.train, self.journal)

    @cached_property
    def _removal_losses(self) -> dict[int, float]:
        removable = self.space.removable
        statistic = SCORES["layers"][self.constraints.scores["layers"]]
        if statistic:
            losses = {index: float(self.observations.layers[index][statistic]) for index in removable}
        else:
            losses = removal_losses(self.layerwise, self.calibration, removable, self.repair, self.journal)
        return ranks.broadcast(losses)

    @cached_property
    def _expected_states(self) -> ChunkedTensor:
        forward = self.layerwise.over(self.calibration.validation)
        return forward.final_states(self.journal, "expected", "Scoring the original on the validation rows")

    def skeletons(self, plan: Plan) -> nn.ModuleList:
        """Return empty layers of the plan's widths, under the original's numbers."""
        experts, neurons = (plan.cuts[name].kept if name in plan.cuts else None for name in ("experts", "neurons"))
        config = changed_config(self.checkpoint, width_settings(self.checkpoint, experts, neurons))
        return layers_of(build_skeleton(config))

    def _proxy_loss(self, shape: Shape) -> float:
        """Estimate the shape's KL after a repair on all the rows, from one on a few."""
        train = first_rows(self.calibration.train, PROXY_TRAIN_TOKENS)
        validation = first_rows(self.calibration.validation, PROXY_VALIDATION_TOKENS, scored_only=True)
        share = count_tokens(train) / count_tokens(self.calibration.train)
        return float(self._try(shape, Calibration(train, validation)).kl * share ** (TOKEN_POWER if self.repair else 0))

    def _try(self, shape: Shape, calibration: Calibration) -> Figures:
        """Cut to the shape without writing a model, and score the result on all the validation rows."""
        plan = self.plan_for(shape)
        rows = self.calibration.validation
        layerwise = self.layerwise
        expected = self._expected_states
        skeletons = self.skeletons(plan)
        forward = layerwise.over(rows)
        self._announce(plan.describe())
        loop = self.loop(plan, "-".join(map(str, ("trial", *shape, calibration.tokens))))
        states = loop.carried("scored", expected) or forward.embed()
        for layer, carried in self.layers(plan, loop, calibration):
            index = layer.kept.layer
            states = forward.run(layerwise.load(index, layer.layer, skeletons[index]), states)
            loop.finish(scored=states, **carried)
            del layer, carried
        head = layerwise.load_head()
        scores = compare(
            predictions(head, scored_blocks(forward, expected)), predictions(head, scored_blocks(forward, states)), rows
        )
        figures = ranks.broadcast(summarize(list(zip(rows, scores, strict=True))))
        self.trials.append(Trial(**shape._asdict(), calibration_tokens=calibration.tokens, kl=figures.kl))
        note(f"KL {figures.kl:.4f} on the validation rows")
        return figures
