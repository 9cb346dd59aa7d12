"""Turns a shape into a plan, and measures what that loses without writing a model."""

from pathlib import Path
from typing import NamedTuple

from trimtab.data.calibration import Calibration
from trimtab.data.rows import count_tokens, first_rows
from trimtab.evaluate.compare import compare
from trimtab.evaluate.figures import Figures, summarize
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.predictor import predictions, scored_blocks
from trimtab.pipeline.compressor import compressor_for
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.measure import Measurements
from trimtab.pipeline.sizes import parameter_counts
from trimtab.prune.ablation import removal_losses
from trimtab.prune.plan import Axis, Plan, Shape, Trial
from trimtab.prune.scores import SCORES
from trimtab.system.progress import numbered
from trimtab.system.terminal import note

TRIAL_TOKENS = 2560  # that a trial repairs on
TRIAL_VALIDATION_TOKENS = 256  # that steer its solvers
TOKEN_POWER = 0.15  # a repaired model's KL falls about as this power of the tokens
SAMPLED_LAYERS = 6  # about so many are pruned in a trial that samples them


class Sample(NamedTuple):
    layers: set[int]
    share: float  # of the loss in all layers, by the second-order estimates


class Trials:
    def __init__(self, inputs: Inputs, measurements: Measurements, work: Path, *, samples_layers: bool) -> None:
        """With `samples_layers`, an estimate prunes and repairs only a few layers."""
        self._samples_layers = samples_layers
        self._inputs = inputs
        self._measurements = measurements
        self._journal = Journal(work)
        self._parameters = parameter_counts(inputs.checkpoint, inputs.constraints.space)
        self._announce = numbered("Trial", inputs.job.effort.trials)
        self._layer_losses: dict[int, float] = {}
        self.done: list[Trial] = []

    def plan_for(self, shape: Shape, vocabulary: int | None = None) -> Plan:
        """The first plan that removes layers may run the model to rank them."""
        checkpoint = self._inputs.checkpoint
        constraints = self._inputs.constraints
        space = constraints.space
        removed = []
        if shape.layers < space.full.layers:
            self._layer_losses = self._layer_losses or self._rank_layers()
            removed = space.removal(shape.layers, self._layer_losses)

        axes = {}
        for axis, original, kept in zip(Shape._fields, space.full, shape, strict=True):
            axes[axis] = Axis(original=original, kept=kept, score=constraints.scores[axis] if kept < original else None)
        rows = checkpoint.config.vocab_size
        vocabulary = vocabulary or rows
        stored_experts = constraints.pruning.pad_to or shape.experts
        return Plan(
            layers=axes["layers"],
            experts=axes["experts"] if space.has_experts else None,
            neurons=axes["neurons"],
            vocabulary=Axis(original=rows, kept=vocabulary, score="likelihood") if vocabulary < rows else None,
            removed_layers=removed,
            padding_experts=stored_experts - shape.experts,
            repair=constraints.pruning.repair,
            parameters_original=checkpoint.parameters,
            parameters=self._parameters.least(shape._replace(experts=stored_experts), vocabulary, removed),
            trials=self.done,
        )

    def estimate_kl(self, shape: Shape) -> float:
        """Estimate the shape's KL after a repair on the whole calibration, from one on a part of it."""
        whole = self._inputs.calibration
        train = first_rows(whole.train, TRIAL_TOKENS)
        validation = first_rows(whole.validation, TRIAL_VALIDATION_TOKENS, scored_only=True)
        plan = self.plan_for(shape)
        self._announce(plan.describe())
        kl = self.run(plan, Calibration(train, validation), self._sample(plan)).kl
        if not plan.repair:
            return kl
        return float(kl * (count_tokens(train) / count_tokens(whole.train)) ** TOKEN_POWER)

    def run(self, plan: Plan, calibration: Calibration, sample: Sample | None = None) -> Figures:
        """Prune and repair on the `calibration`, and score the result on all the validation rows.

        With a `sample`, the other layers stay as they are, and the KL is scaled up to stand for all.
        """
        layerwise = self._inputs.model.layerwise
        rows = self._inputs.calibration.validation
        forward = layerwise.over(rows)
        expected = forward.final_states(self._journal, "expected", "Scoring the original on the validation records")

        name = "-".join(map(str, ("trial", *plan.shape, calibration.tokens)))
        loop = self._journal.loop(name, plan.kept_layers, "Pruning and repairing" if plan.repair else "Pruning")
        compressor = compressor_for(self._inputs, self._measurements, plan, calibration, loop)
        states = loop.carried("scored", expected) or forward.embed()
        for index in loop:
            if sample and index not in sample.layers:
                layer = compressor.leave_whole(index)
            else:
                layer = layerwise.load(index, compressor.compress_layer(index)[0], compressor.skeletons[index])
            states = forward.run(layer, states)
            loop.finish(scored=states, **compressor.streams(index))
            del layer
        del compressor

        head = layerwise.load_head()
        original = predictions(head, scored_blocks(forward, expected))
        pruned = predictions(head, scored_blocks(forward, states))
        figures = ranks.broadcast(summarize(list(zip(rows, compare(original, pruned, rows), strict=True))))
        if sample:
            figures = figures.model_copy(update={"kl": figures.kl / sample.share})
        self.done.append(Trial(**plan.shape._asdict(), calibration_tokens=calibration.tokens, kl=figures.kl))
        basis = f", as estimated from {len(sample.layers)} layers" if sample else ""
        note(f"KL {figures.kl:.4f} on the validation records{basis}")
        return figures

    def _sample(self, plan: Plan) -> Sample | None:
        """Return evenly spaced layers, and those that stand for removed ones. None stands for all."""
        fisher = self._measurements.fisher
        stride = len(plan.kept_layers) // SAMPLED_LAYERS
        if not (self._samples_layers and fisher) or stride < 2:
            return None
        layers = set(plan.kept_layers[stride // 2 :: stride])
        layers |= {index for index in plan.kept_layers if len(plan.stands_for(index)) > 1}
        narrowed = [axis for axis in plan.cuts if axis in ("experts", "neurons")]
        if not narrowed:
            return Sample(layers, share=1)
        [axis] = narrowed  # a trial prunes one axis
        losses = fisher.losses_by_layer(axis, getattr(plan.shape, axis))
        share = sum(loss for index, loss in losses.items() if index in layers) / sum(losses.values())
        return Sample(layers, share) if share > 1 / (4 * stride) else None

    def _rank_layers(self) -> dict[int, float]:
        """Return a loss for each layer that may be removed."""
        inputs = self._inputs
        removable = inputs.constraints.space.removable
        statistic = SCORES["layers"][inputs.constraints.scores["layers"]]
        observations = self._measurements.observations
        if statistic and observations:
            losses = {index: float(observations.layers[index][statistic]) for index in removable}
        else:
            repair = inputs.constraints.pruning.repair
            losses = removal_losses(inputs.model.layerwise, inputs.calibration, removable, repair, self._journal)
        return ranks.broadcast(losses)
