"""Turns a target into a plan, and a plan into layers. Each measurement is made once, when it is first needed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trimtab.checkpoint.config import layer_settings, resized_config
from trimtab.checkpoint.reader import build_skeleton
from trimtab.corpus.rows import first_rows
from trimtab.corpus.splits import Calibration
from trimtab.parity.compare import compare
from trimtab.parity.figures import Figures, summarize
from trimtab.stream.model import Stream
from trimtab.stream.predictor import predictions
from trimtab.surgery import search
from trimtab.surgery.cut import CutLayer, cut, select
from trimtab.surgery.layers import removal_losses
from trimtab.surgery.observations import Observations
from trimtab.surgery.observe import observe
from trimtab.surgery.plan import Axis, Plan, Trial
from trimtab.surgery.repair import Repairer
from trimtab.surgery.scores import REFIT, SCORES
from trimtab.surgery.sensitivity import Sensitivity
from trimtab.surgery.shapes import Anatomy, Shape
from trimtab.terminal import note, progress

ROUGH_FIT_TOKENS = 2560  # enough to rank mixes, though they lose more than they will with all the rows
ROUGH_CHOOSE_TOKENS = 256


@dataclass
class Surgeon:
    stream: Stream
    anatomy: Anatomy
    calibration: Calibration
    scores: dict[str, str]
    repair: bool
    scratch: Path
    saved_observations: Observations | None = None
    trials: list[Trial] = field(default_factory=list)

    @cached_property
    def observations(self) -> Observations:
        return self.saved_observations or observe(self.stream, self.calibration)

    def plan(self, shape: Shape) -> Plan:
        full = self.anatomy.full
        removed = sorted(self._removal_order[: full.layers - shape.layers]) if shape.layers < full.layers else []
        axes = {
            name: Axis(original=original, kept=kept, score=self.scores[name] if kept < original else None)
            for name, original, kept in zip(Shape._fields, full, shape, strict=True)
        }
        return Plan(
            layers=axes["layers"],
            experts=axes["experts"] if self.anatomy.has_experts else None,
            neurons=axes["neurons"],
            removed_layers=removed,
            repair=self.repair,
            parameters_original=self.anatomy.parameters,
            parameters=self.anatomy.count(shape, removed),
            trials=self.trials,
        )

    def best_mix(self, choices: search.Choices, budget: int) -> Shape:
        return search.best_mix(choices, self.anatomy.count, budget, cache(self._rough_loss))

    def smallest_within(self, choices: search.Choices, max_kl: float) -> Shape:
        def within(shape: Shape) -> bool:
            # The gate will read other rows, so the whole interval has to be under the limit.
            figures = self._try(shape, self.calibration)
            return (figures.kl_interval[1] if figures.kl_interval else figures.kl) <= max_kl

        return search.smallest_within(choices, self.anatomy.count, cache(self._rough_loss), within)

    def config(self, plan: Plan) -> dict[str, Any]:
        return self._resized_config(plan) | layer_settings(self.stream.checkpoint, plan.kept_layers)

    def layers(self, plan: Plan, calibration: Calibration | None = None) -> Iterator[CutLayer]:
        """The shrunk model's layers in order, each cut and repaired only when it is asked for."""
        checkpoint, kept, statistics = self.stream.checkpoint, plan.kept_layers, self.observations.layers
        skeletons, repairer = self._skeletons(plan), None
        if plan.repair and plan.cuts:
            # Where only experts go, the full repair takes a third longer and measures no better.
            sensitivity = None if set(plan.cuts) == {"experts"} else self._sensitivity
            picks_neurons = plan.neurons.score == REFIT
            repairer = Repairer(self.stream, calibration or self.calibration, sensitivity, picks_neurons)
        # A kept layer stands for itself and the removed ones after it; the first, for those before it too.
        spans = [range(*ends) for ends in zip([0, *kept[1:]], [*kept[1:], plan.layers.original], strict=True)]
        for place in progress(range(len(kept)), "Cutting and repairing" if repairer else "Cutting"):
            index = kept[place]
            layer = cut(checkpoint, checkpoint.read_layer(index), select(index, statistics[index], plan))
            yield repairer.mend(layer, skeletons[index], spans[place]) if repairer else layer

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        return Sensitivity(self.stream, self.calibration.fit, self.scratch)

    @cached_property
    def _removal_order(self) -> list[int]:
        removable = self.anatomy.removable
        if statistic := SCORES["layers"][self.scores["layers"]]:
            losses = {index: float(self.observations.layers[index][statistic]) for index in removable}
        else:
            losses = removal_losses(self.stream, self.calibration, removable, self.repair)
        return sorted(removable, key=losses.__getitem__)

    @cached_property
    def _expected_states(self) -> torch.Tensor:
        return self.stream.final_states(self.calibration.choose, "Scoring the original on the choosing rows")

    def _resized_config(self, plan: Plan) -> dict[str, Any]:
        experts, neurons = (plan.cuts[name].kept if name in plan.cuts else None for name in ("experts", "neurons"))
        return resized_config(self.stream.checkpoint, experts, neurons)

    def _skeletons(self, plan: Plan) -> nn.ModuleList:
        """Empty layers of the plan's widths, under the original's numbers."""
        return build_skeleton(self._resized_config(plan)).get_submodule(self.stream.checkpoint.family.layers)

    def _rough_loss(self, shape: Shape) -> float:
        fit = first_rows(self.calibration.fit, ROUGH_FIT_TOKENS)
        choose = first_rows(self.calibration.choose, ROUGH_CHOOSE_TOKENS, scored_only=True)
        return self._try(shape, Calibration(fit, choose)).kl

    def _try(self, shape: Shape, calibration: Calibration) -> Figures:
        """Cut to the shape without writing anything, and score the result on all the choosing rows."""
        plan, rows, stream = self.plan(shape), self.calibration.choose, self.stream
        expected, skeletons = self._expected_states, self._skeletons(plan)
        note(f"Trying {plan.describe()}")
        states, forward = stream.embed(rows)
        for layer in self.layers(plan, calibration):
            index = layer.kept.layer
            states = forward.run(stream.fill(skeletons[index], layer.tensors), index, states)
        head = stream.load_head()
        scores = compare(predictions(head, expected, rows), predictions(head, states, rows), rows)
        figures = summarize(list(zip(rows, scores, strict=True)))
        self.trials.append(Trial(**shape._asdict(), calibration_tokens=calibration.tokens, kl=figures.kl))
        note(f"KL {figures.kl:.4f} on the choosing rows")
        return figures
