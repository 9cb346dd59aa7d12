"""Writes a GGUF in one pass: the embedding and the head, and then each layer, cut, repaired and rounded in turn."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch

from trimtab.data.calibration import Calibration
from trimtab.errors import InputError
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.metadata import embedding_scale
from trimtab.formats.gguf.names import split_name
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.gguf.write.encoding import FLOATS, MXFP4, mxfp4
from trimtab.formats.gguf.write.packing import pack
from trimtab.formats.gguf.write.writer import GgufWriter
from trimtab.layerwise import ranks
from trimtab.layerwise.cholesky import repairing
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.mending import LayerCorrector, advance
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.token_weights import calibration_pass
from trimtab.prune.cut import KeptLayer, cut
from trimtab.prune.objective import Objective
from trimtab.prune.plan import Plan
from trimtab.prune.pruner import Pruner
from trimtab.prune.repair import refit_mlp
from trimtab.prune.scores import REFIT
from trimtab.quantize.block_types import BLOCK_TYPES, check_half_range
from trimtab.quantize.gptq import quantize
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.quantize.sequential import LayerRounder, Store, TokenWeights
from trimtab.system.machine import return_freed_memory


class Cut:
    """Holds what a plan does to each layer. Making one takes the measurements that this needs."""

    def __init__(self, pruner: Pruner, plan: Plan) -> None:
        self.plan = plan
        self.skeletons = pruner.skeletons(plan)
        self.fisher = pruner.fisher_for(plan)
        self.observations = pruner.observations  # now, because all ranks take part, and before the streams take memory
        self.select = partial(pruner.select, plan)


@dataclass
class Compressor:
    layerwise: LayerwiseModel
    calibration: Calibration
    sensitivity: Sensitivity
    journal: Journal
    scales: int = 1  # the stored scales on each side of the fitted one that rounding tries

    def __post_init__(self) -> None:
        self._forward, self._weights = calibration_pass(self.layerwise, self.calibration)

    def write(self, export: Conversion, writer: GgufWriter, name: str, cutting: Cut | None = None) -> None:
        """Write every tensor. A run that was stopped goes on after the last layer that it finished under this name."""
        layers = cutting.plan.kept_layers if cutting else list(range(len(self.layerwise.checkpoint.layers)))
        if any(ranks.all_gather(writer.is_new)):  # what a journal calls finished is not in this file
            self.journal.forget(name)
        loop = self.journal.loop(name, layers, "Cutting, repairing and rounding" if cutting else "Rounding")
        store = partial(self._store, writer)
        device = self.layerwise.device
        export.write_outer(writer, device, but=self.sensitivity.outer_hessians)
        streams = {"original": loop.carried("original", self._weights) or self._forward.embed()}
        streams["compressed"] = loop.carried("compressed", self._weights) or self._round_outer(export, store)
        for index in loop:
            place = layers.index(index)
            mender = self._compress_layer(index, place, streams, export, writer, cutting)
            export.write_floats(writer, place, mender.layer, device)
            loop.finish(**streams)
            del mender
            return_freed_memory()

    def _compress_layer(
        self,
        index: int,
        place: int,
        streams: dict[str, ChunkedTensor],
        export: Conversion,
        writer: GgufWriter,
        cutting: Cut | None,
    ) -> LayerCorrector:
        """Round a layer's matrices, as the file's layer `place`, and take both streams past it."""
        checkpoint = self.layerwise.checkpoint
        forward = self._forward
        energies = self.sensitivity.gradient_energies
        kept = cutting.select(index) if cutting else KeptLayer(layer=index)
        stands_for = cutting.plan.stands_for(index) if cutting else range(index, index + 1)
        skeleton = (cutting.skeletons if cutting else checkpoint.layers)[index]
        picks_neurons = bool(cutting and cutting.plan.neurons.score == REFIT)
        plain = kept.with_all_neurons() if picks_neurons else kept
        keeps_codes = any(type == MXFP4 and split_name(name).layer == place for name, type in writer.types.items())
        mender = LayerCorrector(
            forward, index, cut(checkpoint.layer(index).widened(), plain).layer, skeleton, not keeps_codes
        )
        rounder = LayerRounder(mender, export.converter, place, partial(self._store, writer))
        goal = advance(forward, streams["original"], index, stands_for)

        weights = TokenWeights.of(self._weights, energies(index)[0], goal.before, goal.rest)
        halfway = rounder.round_attention(goal, streams["compressed"], weights)
        if not mender.layer.mlps:
            streams["original"] = goal.after
            streams["compressed"] = halfway.rest
            return mender

        weights = TokenWeights.of(self._weights, energies(stands_for[-1])[1], goal.rest, goal.after)
        halfway, pooled = mender.undo_mlp_drift(goal.mlp_inputs, halfway, weights.reading)
        is_cut = bool(kept.experts or kept.neurons or len(stands_for) > 1)
        if cutting and is_cut:
            metric = cutting.fisher.metric(stands_for[-1]) if cutting.fisher else self._identity
            objective = Objective(weights.writing.map(torch.sqrt), metric)
            with repairing(index):
                refit_mlp(mender, kept, goal, halfway, objective, picks_neurons)
        halfway = rounder.round_beside_mlp(halfway, streams["compressed"], weights, is_cut)
        streams["original"] = goal.after
        target = mender.mlp_target(goal, halfway)
        del goal
        outputs = rounder.round_mlp(halfway, target, weights, pooled)
        streams["compressed"] = forward.join(mender.running, streams["compressed"], halfway.rest, outputs)
        return mender

    @cached_property
    def _identity(self) -> torch.Tensor:
        return torch.eye(self.layerwise.checkpoint.config.hidden_size, device=self.layerwise.device)

    def _round_outer(self, export: Conversion, store: Store) -> ChunkedTensor:
        """Round the embedding and the head, and return the states that the rounded embedding gives."""
        states = self._forward.embed()
        device = self.layerwise.device
        rows = {token: row for row, token in enumerate(export.tokens or range(export.shapes[EMBEDDING][0]))}
        ids = [
            torch.tensor([rows.get(token, -1) for token in chunk.ids.tolist()], device=device).long()
            for chunk in self._forward.chunks
        ]
        for name, hessian in self.sensitivity.outer_hessians.items():
            for first, slab in export.outer_weight(name).slabs(device):
                error = store(name, slab[None], hessian[None], first)[0] - slab
                for chunk, own in enumerate(ids if name == EMBEDDING else ()):
                    [tokens] = torch.where((own >= first) & (own < first + len(slab)))
                    errors = torch.nn.functional.pad(error[own[tokens] - first], (0, states.width - slab.shape[1]))
                    states.add_rows(chunk, tokens, errors, embedding_scale(export.checkpoint))
        return states

    def _store(
        self, writer: GgufWriter, name: str, matrices: torch.Tensor, hessians: torch.Tensor, first_row: int
    ) -> torch.Tensor:
        check_half_range(name, matrices)
        if not hessians.sum().isfinite():
            raise InputError(f"{self.layerwise.checkpoint.source.name} gives states that are not finite; restore it.")
        type = writer.types[name]
        if type in FLOATS:
            rounded = matrices.to(FLOATS[type]).contiguous()
            data = rounded.view(torch.uint8)
        elif type == MXFP4:
            rounded, data = mxfp4(matrices)
        else:
            quantized = quantize(matrices, BLOCK_TYPES[type], hessians, self.scales)
            rounded = quantized.decode()
            data = pack(quantized, type)
        if not rounded.float().sum().isfinite():
            raise InputError(
                f"Rounding {name} gave values that are not finite; calibrate on more text, or without --data."
            )
        writer.put(name, data.flatten(0, 1), first_row)
        return rounded.float()
