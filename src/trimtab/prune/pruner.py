"""Turns a target into a plan, and a plan into layers. Each measurement is made once, when it is first needed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

from torch import nn

from trimtab.checkpoint.config import changed_config, width_settings
from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.skeleton import build_skeleton, layers_of
from trimtab.data.rows import first_rows
from trimtab.data.splits import Calibration
from trimtab.evaluate.compare import compare
from trimtab.evaluate.figures import Figures, summarize
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal, LayerLoop
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.predictor import predictions
from trimtab.prune import search
from trimtab.prune.cut import CutLayer, KeptLayer, cut
from trimtab.prune.layers import removal_losses
from trimtab.prune.observations import Observations
from trimtab.prune.observe import observe
from trimtab.prune.plan import Axis, Plan, Trial
from trimtab.prune.repair import Repairer
from trimtab.prune.scores import REFIT, SCORES
from trimtab.prune.search_space import SearchSpace
from trimtab.prune.selection import select
from trimtab.prune.sensitivity import Sensitivity
from trimtab.prune.sizes import Shape, Sizes
from trimtab.terminal import note

ROUGH_TRAIN_TOKENS = 2560  # enough to rank mixes, though they lose more than they will with all the rows
ROUGH_VALIDATION_TOKENS = 256


@dataclass
class Pruner:
    layerwise: LayerwiseModel
    space: SearchSpace
    calibration: Calibration  # it has no rows in a plain cut from saved observations, which runs nothing
    scores: dict[str, str]
    repair: bool
    journal: Journal
    saved_observations: Observations | None = None
    trials: list[Trial] = field(default_factory=list)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.layerwise.checkpoint

    @cached_property
    def observations(self) -> Observations:
        return self.saved_observations or observe(self.layerwise, self.calibration, self.journal)

    def plan(self, shape: Shape, padding: int = 0) -> Plan:
        full = self.space.full
        removed = sorted(self._removal_order[: full.layers - shape.layers]) if shape.layers < full.layers else []
        axes = {
            name: Axis(original=original, kept=kept, score=self.scores[name] if kept < original else None)
            for name, original, kept in zip(Shape._fields, full, shape, strict=True)
        }
        return Plan(
            layers=axes["layers"],
            experts=axes["experts"] if self.space.has_experts else None,
            neurons=axes["neurons"],
            removed_layers=removed,
            padding_experts=padding,
            repair=self.repair,
            parameters_original=self.checkpoint.parameters,
            parameters=self.space.parameters(shape._replace(experts=shape.experts + padding), removed),
            trials=self.trials,
        )

    def best_mix(self, choices: search.Choices, size: Sizes, budget: int) -> Shape:
        return search.best_mix(choices, size, budget, cache(self._rough_loss))

    def smallest_within(self, choices: search.Choices, max_kl: float) -> Shape:
        def within(shape: Shape) -> bool:
            # The gate will read other rows, so the whole interval has to be under the limit.
            figures = self._try(shape, self.calibration)
            return (figures.kl_interval[1] if figures.kl_interval else figures.kl) <= max_kl

        return search.smallest_within(choices, self.space.parameters, cache(self._rough_loss), within)

    def select(self, plan: Plan, index: int, groups: int | None = None) -> KeptLayer:
        statistics = self.observations.layers[index]
        return select(index, self.checkpoint.layer(index), statistics, plan, groups or self.space.groups)

    def walk(self, plan: Plan, name: str) -> LayerLoop:
        return self.journal.walk(
            name, plan.kept_layers, "Cutting and repairing" if plan.repair and plan.cuts else "Cutting"
        )

    def layers(
        self, plan: Plan, walk: LayerLoop, calibration: Calibration
    ) -> Iterator[tuple[CutLayer, dict[str, ChunkedTensor]]]:
        """The layers that remain of the walk, each cut and repaired only when it is asked for.

        With each come the columns that the walk must carry, for repair to resume after it.
        """
        kept, repairer = plan.kept_layers, self._repairer(plan, walk, calibration)
        skeletons = self._skeletons(plan) if repairer else nn.ModuleList()
        # A kept layer stands for itself and the removed ones after it; the first, for those before it too.
        spans = dict(zip(kept, map(range, [0, *kept[1:]], [*kept[1:], plan.layers.original]), strict=True))
        for index in walk:
            layer = cut(self.checkpoint.layer(index), self.select(plan, index))
            if repairer:
                layer = repairer.mend(layer, skeletons[index], spans[index])
            yield layer, repairer.streams() if repairer and index != kept[-1] else {}
            del layer

    def _repairer(self, plan: Plan, walk: LayerLoop, calibration: Calibration) -> Repairer | None:
        _ = self.observations  # first, so that its states are gone before repair's are made
        if not (plan.repair and plan.cuts):
            return None
        # Where only experts go, the full repair takes a third longer and measures no better.
        light = set(plan.cuts) == {"experts"} or not self.checkpoint.family.adds_mlp
        return Repairer(
            self.layerwise, calibration, None if light else self._sensitivity, plan.neurons.score == REFIT, walk
        )

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        return Sensitivity(self.layerwise, self.calibration.train, self.journal)

    @cached_property
    def _removal_order(self) -> list[int]:
        removable = self.space.removable
        if statistic := SCORES["layers"][self.scores["layers"]]:
            losses = {index: float(self.observations.layers[index][statistic]) for index in removable}
        else:
            losses = removal_losses(self.layerwise, self.calibration, removable, self.repair, self.journal)
        return ranks.agreed(sorted(removable, key=losses.__getitem__))

    @cached_property
    def _expected_states(self) -> ChunkedTensor:
        forward = self.layerwise.over(self.calibration.validation)
        return forward.final_states(self.journal, "expected", "Scoring the original on the choosing rows")

    def _skeletons(self, plan: Plan) -> nn.ModuleList:
        """Empty layers of the plan's widths, under the original's numbers."""
        experts, neurons = (plan.cuts[name].kept if name in plan.cuts else None for name in ("experts", "neurons"))
        return layers_of(
            build_skeleton(changed_config(self.checkpoint, width_settings(self.checkpoint, experts, neurons)))
        )

    def _rough_loss(self, shape: Shape) -> float:
        train = first_rows(self.calibration.train, ROUGH_TRAIN_TOKENS)
        validation = first_rows(self.calibration.validation, ROUGH_VALIDATION_TOKENS, scored_only=True)
        return self._try(shape, Calibration(train, validation)).kl

    def _try(self, shape: Shape, calibration: Calibration) -> Figures:
        """Cut to the shape without writing a model, and score the result on all the choosing rows."""
        plan, rows, layerwise = self.plan(shape), self.calibration.validation, self.layerwise
        expected, skeletons, forward = self._expected_states, self._skeletons(plan), layerwise.over(rows)
        note(f"Trying {plan.describe()}")
        walk = self.walk(plan, f"trial-{len(self.trials)}")
        states = walk.carried("scored", expected) or forward.embed()
        for layer, carried in self.layers(plan, walk, calibration):
            index = layer.kept.layer
            states = forward.run(layerwise.load(index, layer.layer, skeletons[index]), states)
            walk.finish(scored=states, **carried)
            del layer, carried
        head = layerwise.load_head()
        scores = compare(predictions(head, forward, expected), predictions(head, forward, states), rows)
        figures = ranks.agreed(summarize(list(zip(rows, scores, strict=True))))
        self.trials.append(Trial(**shape._asdict(), calibration_tokens=calibration.tokens, kl=figures.kl))
        note(f"KL {figures.kl:.4f} on the choosing rows")
        return figures
