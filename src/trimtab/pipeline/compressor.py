"""Compresses one layer after another, for the final model and for trials alike."""

from collections.abc import Iterable

import torch
from torch import nn

from trimtab.data.calibration import Calibration
from trimtab.formats.safetensors.config import changed_config, width_settings
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import build_skeleton, layers_of
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise.cholesky import repairing
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.correction import LayerCorrector, TeacherStates, run_teacher
from trimtab.layerwise.experts import AttentionOutput, run_mlps
from trimtab.layerwise.journal import LayerLoop
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.token_weights import calibration_pass, relative_weights
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.measure import Measurements
from trimtab.prune.fisher import needs_metric
from trimtab.prune.objective import Objective
from trimtab.prune.plan import Plan
from trimtab.prune.removal import KeptLayer, prune_layer
from trimtab.prune.repair import refit_mlp, relative_error
from trimtab.prune.scores import REFIT, select
from trimtab.quantize.quantizer import Quantizer
from trimtab.quantize.sequential import TokenWeights


def compressor_for(
    inputs: Inputs,
    measurements: Measurements,
    plan: Plan,
    calibration: Calibration,
    loop: LayerLoop,
    quantizer: Quantizer | None = None,
) -> "PlainPruner":
    """Return a `Compressor`, unless nothing that is left to do needs the model to run."""
    if loop.remaining and (quantizer or (plan.repair and plan.cuts)):
        return Compressor(inputs, measurements, plan, calibration, loop, quantizer)
    return PlainPruner(inputs, measurements, plan)


def select_kept(checkpoint: Checkpoint, measurements: Measurements, plan: Plan, index: int, groups: int) -> KeptLayer:
    statistics = measurements.observations.layers[index] if measurements.observations else {}
    return select(index, checkpoint.layer(index), statistics, plan, groups)


class PlainPruner:
    """Removes what the plan prunes. Every weight that stays keeps its value."""

    def __init__(self, inputs: Inputs, measurements: Measurements, plan: Plan) -> None:
        self._model = inputs.model
        self._checkpoint = inputs.checkpoint
        self._groups = inputs.constraints.space.groups
        self._measurements = measurements
        self._plan = plan
        self.skeletons = _pruned_skeletons(inputs.checkpoint, plan)

    def compress_layer(self, index: int) -> tuple[Layer, KeptLayer]:
        """Return the layer as it is to be stored, and what it keeps."""
        kept = self._select(index)
        return prune_layer(self._checkpoint.layer(index), kept), kept

    def leave_whole(self, index: int) -> LoadedLayer:
        """Go past a layer that is neither pruned nor repaired, and return it."""
        return self._model.layerwise.load(index)

    def streams(self, index: int) -> dict[str, ChunkedTensor]:
        """Return what the loop must save for a new compressor to go on after this layer."""
        return {}

    def _select(self, index: int) -> KeptLayer:
        return select_kept(self._checkpoint, self._measurements, self._plan, index, self._groups)


class Compressor(PlainPruner):
    """Also repairs and quantizes. Two residual streams go down the layers: the original's, and the compressed one."""

    def __init__(
        self,
        inputs: Inputs,
        measurements: Measurements,
        plan: Plan,
        calibration: Calibration,
        loop: LayerLoop,
        quantizer: Quantizer | None,
    ) -> None:
        super().__init__(inputs, measurements, plan)
        self._quantizer = quantizer
        self._picks_neurons = plan.neurons.score == REFIT
        self._fisher = measurements.fisher if needs_metric(plan.cuts, inputs.checkpoint.family) else None
        # Undoing drift changes every matrix a little, which gains less than encoding them all again would lose.
        self._undoes_drift = bool(quantizer or (self._fisher and not inputs.checkpoint.quantization.method))
        self._forward, self._weights = calibration_pass(inputs.model.layerwise, calibration)
        self._original = loop.carried("original", self._weights) or self._forward.embed()
        carried = loop.carried("compressed", self._weights)
        if carried:
            self._compressed = carried
        elif quantizer:
            self._compressed = quantizer.quantize_tables(self._forward)
        else:
            self._compressed = self._original  # until the first layer that is pruned

    def leave_whole(self, index: int) -> LoadedLayer:
        layer = super().leave_whole(index)
        has_drifted = self._compressed is not self._original
        self._original = self._forward.run(layer, self._original)
        self._compressed = self._forward.run(layer, self._compressed) if has_drifted else self._original
        return layer

    def streams(self, index: int) -> dict[str, ChunkedTensor]:
        if index == self._plan.kept_layers[-1]:
            return {}
        if self._compressed is self._original:
            return {"original": self._original}
        return {"original": self._original, "compressed": self._compressed}

    def compress_layer(self, index: int) -> tuple[Layer, KeptLayer]:
        source = self._forward.layerwise.stored(index)
        kept = self._select(index)
        if self._quantizer:
            return self._quantize_layer(source.widened(), kept, self._quantizer)
        if self._is_pruned(kept) or self._compressed is not self._original:
            return self._repair_layer(source, kept)
        self.leave_whole(index)
        return source, kept

    def _repair_layer(self, source: Layer, kept: KeptLayer) -> tuple[Layer, KeptLayer]:
        teacher = run_teacher(self._forward, self._original, kept.layer, self._plan.stands_for(kept.layer))
        weights = relative_weights(self._weights, self._original, teacher.after)
        self._original = teacher.after
        corrector = self._corrector(source, kept, changes_mlps=True)

        if self._undoes_drift:
            corrector.undo_attention_drift(teacher.before, self._compressed, self._weights.train)
        attention = self._forward.attend(corrector.loaded, self._compressed)
        if self._undoes_drift and corrector.layer.mlps:
            attention, _ = corrector.undo_mlp_drift(teacher.mlp_inputs, attention, self._weights.train)
        kept, attention = self._refit(corrector, source, kept, teacher, attention, weights)

        outputs = run_mlps(corrector.loaded, attention)
        self._compressed = self._forward.join(corrector.loaded, self._compressed, attention.rest, outputs)
        return corrector.layer, kept

    def _quantize_layer(self, source: Layer, kept: KeptLayer, model_quantizer: Quantizer) -> tuple[Layer, KeptLayer]:
        """Quantizing refits the MLP too, so only one that is pruned needs a repair first."""
        stands_for = self._plan.stands_for(kept.layer)
        place = self._plan.kept_layers.index(kept.layer)
        teacher = run_teacher(self._forward, self._original, kept.layer, stands_for)
        self._original = teacher.after
        energies = model_quantizer.sensitivity.gradient_energies
        attention_weights = TokenWeights.by_gradient(self._weights, energies[kept.layer], teacher.before, teacher.rest)
        mlp_weights = TokenWeights.by_gradient(self._weights, energies[stands_for.stop], teacher.rest, teacher.after)
        corrector = self._corrector(source, kept, changes_mlps=place not in model_quantizer.keeps_codes)
        quantizer = model_quantizer.for_layer(corrector, place)

        attention = quantizer.quantize_attention(teacher, self._compressed, attention_weights)
        input_hessian = None
        if corrector.layer.mlps:
            attention, input_hessian = corrector.undo_mlp_drift(teacher.mlp_inputs, attention, mlp_weights.reading)
        if self._is_pruned(kept):
            kept, attention = self._refit(
                corrector, source, kept, teacher, attention, mlp_weights.writing, quantizer.stored
            )

        if input_hessian is None:  # the layer has no MLP
            outputs = run_mlps(corrector.loaded, attention)
        else:
            attention = quantizer.quantize_beside_mlp(attention, self._compressed, mlp_weights)
            target = corrector.mlp_target(teacher, attention)
            del teacher
            outputs = quantizer.quantize_mlp(attention, target, mlp_weights, input_hessian)
        self._compressed = self._forward.join(corrector.loaded, self._compressed, attention.rest, outputs)
        return corrector.layer, kept

    def _is_pruned(self, kept: KeptLayer) -> bool:
        """Say whether the layer loses experts or neurons, or stands for removed layers too."""
        return bool(kept.experts or kept.neurons or len(self._plan.stands_for(kept.layer)) > 1)

    def _corrector(self, source: Layer, kept: KeptLayer, changes_mlps: bool) -> LayerCorrector:
        layer = prune_layer(source, kept.with_all_neurons() if self._picks_neurons else kept)
        return LayerCorrector(self._forward, kept.layer, layer, self.skeletons[kept.layer], changes_mlps)

    def _refit(
        self,
        corrector: LayerCorrector,
        source: Layer,
        kept: KeptLayer,
        teacher: TeacherStates,
        attention: AttentionOutput,
        weights: ChunkedTensor,
        quantized: Iterable[Weight] = (),
    ) -> tuple[KeptLayer, AttentionOutput]:
        """Refit the MLP. If the layer then does no better on the validation rows than pruning alone, fall back to that.

        The weights that are `quantized` have been written already, so they stay either way.
        """
        refitted = kept
        if corrector.layer.mlps:
            with repairing(kept.layer):
                objective = Objective(weights.map(torch.sqrt), self._metric(kept.layer))
                refitted, routing = refit_mlp(corrector, kept, teacher, attention, objective, self._picks_neurons)
            attention = attention._replace(routing=routing)

        plain = prune_layer(source, kept).with_weights(*quantized)
        error_before = self._validation_error(corrector, plain, teacher)
        error_after = self._validation_error(corrector, corrector.layer, teacher)
        is_better = error_after < error_before and _is_finite(corrector.layer)
        if not is_better:
            corrector.use(plain)
            refitted = kept
            error_after = error_before
        if not is_better or corrector.layer.shared:  # a shared expert runs with attention
            attention = self._forward.attend(corrector.loaded, self._compressed)
        return refitted.model_copy(update={"error_before": error_before, "error_after": error_after}), attention

    def _validation_error(self, corrector: LayerCorrector, layer: Layer, teacher: TeacherStates) -> float:
        loaded = self._forward.layerwise.load(corrector.index, layer, corrector.skeleton)
        states = self._forward.validation.run(loaded, self._compressed.validation)
        return relative_error(states, teacher.after.validation, self._weights.validation)

    def _metric(self, index: int) -> torch.Tensor:
        if self._fisher:
            return self._fisher.read_metric(self._plan.stands_for(index)[-1])
        return torch.eye(self._checkpoint.config.hidden_size, device=self._forward.layerwise.device)


def _pruned_skeletons(checkpoint: Checkpoint, plan: Plan) -> nn.ModuleList:
    """Return empty layers of the plan's widths, under the original's numbers."""
    kept = {axis: pruned.kept for axis, pruned in plan.cuts.items()}
    if not kept.keys() & {"experts", "neurons"}:
        return checkpoint.layers
    config = changed_config(checkpoint, width_settings(checkpoint, kept.get("experts"), kept.get("neurons")))
    return layers_of(build_skeleton(config))


def _is_finite(layer: Layer) -> bool:
    """The validation rows may not reach every expert, and so miss one whose refit overflowed."""
    return all(weight.decode().isfinite().all() for expert in layer.experts for weight in expert.weights)
