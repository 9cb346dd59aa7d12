"""Step 4: one pass that prunes, repairs and quantizes each layer, making up for the error of all before it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trimtab.data.calibration import Calibration
from trimtab.formats.safetensors.config import changed_config, width_settings
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import build_skeleton, layers_of
from trimtab.layerwise import ranks
from trimtab.layerwise.cholesky import repairing
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.correction import LayerCorrector, TeacherStates, run_teacher
from trimtab.layerwise.experts import AttentionOutput, run_mlps
from trimtab.layerwise.journal import Journal, LayerLoop
from trimtab.layerwise.token_weights import calibration_pass, relative_weights
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Recipe
from trimtab.pipeline.measure import Measurements
from trimtab.pipeline.target import CompressedModel, Target
from trimtab.prune.fisher import needs_metric
from trimtab.prune.objective import Objective
from trimtab.prune.plan import Plan
from trimtab.prune.removal import KeptLayer, prune_layer
from trimtab.prune.repair import refit_mlp, relative_error
from trimtab.prune.scores import REFIT, select
from trimtab.quantize.quantizer import Quantizer
from trimtab.quantize.sequential import TokenWeights
from trimtab.system.machine import return_freed_memory
from trimtab.system.terminal import note

COPYING_THREADS = 4  # one thread cannot keep a fast disk busy


def compress(inputs: Inputs, target: Target, measurements: Measurements, recipe: Recipe, work: Path) -> CompressedModel:
    """Write the recipe's model into `work`. A run that was stopped goes on after the last layer that it finished."""
    plan = recipe.plan
    writer = target.writer(recipe, measurements.sensitivity, work)
    journal = Journal(work)
    if any(ranks.all_gather(writer.is_new)):  # what the journal calls finished is not in this output
        journal.forget(writer.name)
    loop = journal.loop(writer.name, plan.kept_layers, _label(plan, bool(writer.quantizer)))
    if loop.is_new:
        if inputs.job.pruning and not inputs.search_gate:
            note(f"Plan: {recipe.describe()}")
        writer.start()
    compressor = Compressor(inputs, measurements, plan, inputs.calibration, loop, writer.quantizer)

    def write(index: int) -> dict[str, Any]:
        layer, kept = compressor.compress_layer(index)
        writer.write_layer(plan.kept_layers.index(index), layer)
        return kept.model_dump()

    if writer.copies_bytes:
        with ThreadPoolExecutor(COPYING_THREADS) as pool:
            for _, result in zip(loop, pool.map(write, loop.remaining), strict=True):
                loop.finish(result)
    else:
        for index in loop:
            result = write(index)
            loop.finish(result, **compressor.streams(index))
            return_freed_memory()

    kept = [KeptLayer(**loop.result(index) | {"neurons": None}) for index in plan.kept_layers]
    observations = measurements.observations if plan.cuts else None
    return CompressedModel(writer.finish(kept), work, kept, loop.result, observations)


def select_kept(checkpoint: Checkpoint, measurements: Measurements, plan: Plan, index: int, groups: int) -> KeptLayer:
    statistics = measurements.observations.layers[index] if measurements.observations else {}
    return select(index, checkpoint.layer(index), statistics, plan, groups)


class Compressor:
    """Takes two residual streams down the layers: the original's, and that of the model as it is compressed."""

    def __init__(
        self,
        inputs: Inputs,
        measurements: Measurements,
        plan: Plan,
        calibration: Calibration,
        loop: LayerLoop,
        quantizer: Quantizer | None = None,
    ) -> None:
        self._checkpoint = inputs.checkpoint
        self._groups = inputs.constraints.space.groups
        self._measurements = measurements
        self._plan = plan
        self._quantizer = quantizer
        self.skeletons = _pruned_skeletons(inputs.checkpoint, plan)
        self._runs_model = bool(loop.remaining and (quantizer or (plan.repair and plan.cuts)))
        if not self._runs_model:
            return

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

    def streams(self, index: int) -> dict[str, ChunkedTensor]:
        """Return what the loop must save for a new compressor to go on after this layer."""
        if not self._runs_model or index == self._plan.kept_layers[-1]:
            return {}
        if self._compressed is self._original:
            return {"original": self._original}
        return {"original": self._original, "compressed": self._compressed}

    def compress_layer(self, index: int) -> tuple[Layer, KeptLayer]:
        """Return the layer as it is to be stored, and take both streams past it."""
        source = self._checkpoint.layer(index)
        kept = select_kept(self._checkpoint, self._measurements, self._plan, index, self._groups)
        if not self._runs_model:
            return prune_layer(source, kept), kept

        forward = self._forward
        stands_for = self._plan.stands_for(index)
        is_pruned = bool(kept.experts or kept.neurons or len(stands_for) > 1)
        if not is_pruned and self._compressed is self._original:
            self._original = forward.run(forward.layerwise.load(index), self._original)
            self._compressed = self._original
            return source, kept

        if self._quantizer:
            source = source.widened()
        teacher = run_teacher(forward, self._original, index, stands_for)
        attention_weights, mlp_weights = self._token_weights(teacher, index, stands_for)
        self._original = teacher.after
        states = self._compressed
        place = self._plan.kept_layers.index(index)
        corrector = self._corrector(source, kept, place)
        quantizer = self._quantizer.for_layer(corrector, place) if self._quantizer else None

        # Attention.
        if quantizer:
            attention = quantizer.quantize_attention(teacher, states, attention_weights)
        else:
            if self._undoes_drift:
                corrector.undo_attention_drift(teacher.before, states, attention_weights.reading)
            attention = forward.attend(corrector.loaded, states)

        # The MLP or the experts. Quantizing refits them too, so it needs a repair only where something is pruned.
        input_hessian = None
        if corrector.layer.mlps and self._undoes_drift:
            attention, input_hessian = corrector.undo_mlp_drift(teacher.mlp_inputs, attention, mlp_weights.reading)
        if is_pruned or not quantizer:
            plain = prune_layer(source, kept).with_weights(*(quantizer.stored if quantizer else ()))
            kept, attention = self._repair(corrector, plain, kept, teacher, attention, mlp_weights.writing)
        if quantizer and input_hessian:
            attention = quantizer.quantize_beside_mlp(attention, states, mlp_weights)
            target = corrector.mlp_target(teacher, attention)
            del teacher
            outputs = quantizer.quantize_mlp(attention, target, mlp_weights, input_hessian)
        else:
            outputs = run_mlps(corrector.loaded, attention)

        self._compressed = forward.join(corrector.loaded, states, attention.rest, outputs)
        return corrector.layer, kept

    @property
    def _picks_neurons(self) -> bool:
        return self._plan.neurons.score == REFIT

    def _corrector(self, source: Layer, kept: KeptLayer, place: int) -> LayerCorrector:
        layer = prune_layer(source, kept.with_all_neurons() if self._picks_neurons else kept)
        keeps_codes = self._quantizer is not None and place in self._quantizer.keeps_codes
        return LayerCorrector(self._forward, kept.layer, layer, self.skeletons[kept.layer], not keeps_codes)

    def _token_weights(
        self, teacher: TeacherStates, index: int, stands_for: range
    ) -> tuple[TokenWeights, TokenWeights]:
        """Return the weights for attention and for the MLP: by the gradient, where that was measured on every token."""
        if not self._quantizer:
            weights = TokenWeights(self._weights.train, relative_weights(self._weights, self._original, teacher.after))
            return weights, weights
        energies = self._quantizer.sensitivity.gradient_energies
        return (
            TokenWeights.by_gradient(self._weights, energies[index], teacher.before, teacher.rest),
            TokenWeights.by_gradient(self._weights, energies[stands_for.stop], teacher.rest, teacher.after),
        )

    def _repair(
        self,
        corrector: LayerCorrector,
        plain: Layer,
        kept: KeptLayer,
        teacher: TeacherStates,
        attention: AttentionOutput,
        weights: ChunkedTensor,
    ) -> tuple[KeptLayer, AttentionOutput]:
        """Refit the layer. If that does no better on the validation rows than pruning alone, take the `plain` one."""
        repaired = kept
        if corrector.layer.mlps:
            with repairing(kept.layer):
                objective = Objective(weights.map(torch.sqrt), self._metric(kept.layer))
                repaired, routing = refit_mlp(corrector, kept, teacher, attention, objective, self._picks_neurons)
            attention = attention._replace(routing=routing)

        error_before = self._validation_error(corrector, plain, teacher)
        error_after = self._validation_error(corrector, corrector.layer, teacher)
        is_better = error_after < error_before
        if not is_better:
            corrector.use(plain)
            repaired = kept
            error_after = error_before
        if not is_better or corrector.layer.shared:  # a shared expert runs with attention
            attention = self._forward.attend(corrector.loaded, self._compressed)
        return repaired.model_copy(update={"error_before": error_before, "error_after": error_after}), attention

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


def _label(plan: Plan, quantizes: bool) -> str:
    if not plan.cuts:
        return "Quantizing" if quantizes else "Writing"
    if quantizes:
        return "Pruning, repairing and quantizing"
    return "Pruning and repairing" if plan.repair else "Pruning"
