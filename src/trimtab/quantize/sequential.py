"""Quantizes one layer's matrices in the order in which they run, each corrected for the error of all before it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from trimtab.formats.gguf.convert.tensors import ALL, Converter, Piece
from trimtab.formats.safetensors.layer import WRITER
from trimtab.formats.safetensors.spill import Spillable
from trimtab.formats.safetensors.transfers import upload
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.correction import LayerCorrector, TeacherStates
from trimtab.layerwise.experts import AttentionOutput
from trimtab.layerwise.hessian import ISOTROPIC, Hessian
from trimtab.layerwise.layer import input_groups
from trimtab.layerwise.routing import Routing, Tile
from trimtab.quantize.output_side import for_scaled_rows

PRIOR_TOKENS = 256  # the weight that all of a layer's tokens have beside an expert's own
FOLDING_STRIDE = 4  # one token in so many tells how loud a neuron is
NUMBERS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 28}  # in the Hessians of a batch of experts

Neurons = list[tuple[Tile, Spillable]]  # the activations of a batch of experts
Matrices = dict[str, torch.Tensor]  # each [matrices, rows, inputs], by its tensor's name
# Takes tensors that read the same inputs, their Hessians, the first matrix's first row in its tensor, and any Hessians
# of their outputs. It quantizes and writes them, and returns them as the file has them.
Store = Callable[[Matrices, torch.Tensor, int, Matrices], Matrices]


class TokenWeights(NamedTuple):
    """How much each token counts, [tokens, 1], for a matrix that reads the normed stream and for one that writes."""

    reading: ChunkedTensor
    writing: ChunkedTensor

    @classmethod
    def by_gradient(
        cls, base: ChunkedTensor, gradient_energy: Sequence[torch.Tensor], before: ChunkedTensor, after: ChunkedTensor
    ) -> Self:
        """Weigh by the loss's gradient (GuidedQuant; Kim et al., 2025), under a root so that few tokens do not rule."""

        def state_size(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
            return (before.float().norm(dim=1) * after.float().norm(dim=1))[:, None] + 1e-12

        def weight(base: torch.Tensor, size: torch.Tensor, energy: torch.Tensor) -> torch.Tensor:
            return base * (size * upload(energy, size.device) + 1e-20).sqrt()

        sizes = before.map(state_size, after)
        reading = base.map(weight, sizes, gradient_energy)
        return cls(reading, reading.map(torch.div, sizes))


class LayerQuantizer:
    """Quantizes and stores the corrector's layer, as the file's layer `place`."""

    def __init__(
        self, corrector: LayerCorrector, converter: Converter, place: int, store: Store, output_hessians: Matrices
    ) -> None:
        self._corrector = corrector
        self._converter = converter
        self._place = place
        self._write = store
        self._output_hessians = output_hessians
        self._forward = corrector.forward
        self._device = corrector.loaded.device
        self._left = converter.matrices_beside_mlp(place, corrector.layer)  # all but the MLP's, by their modules' paths
        self.stored: list[Weight] = []  # those that are in the file by now

    def quantize_attention(
        self, teacher: TeacherStates, states: ChunkedTensor, weights: TokenWeights
    ) -> AttentionOutput:
        """Return what the quantized attention gives from the compressed model's `states`.

        A convolution or a recurrence in attention's place is quantized in the same way.
        """
        corrector = self._corrector
        readers = [path for path in corrector.layer.readers if path in self._left]
        if not readers:
            return self._forward.attend(corrector.loaded, states)

        hessian = corrector.undo_attention_drift(teacher.before, states, weights.reading).damped()
        self._quantize_together(readers, hessian)

        [writer] = filter(WRITER.fullmatch, self._left)
        block = writer.split(".")[0]
        inner = [path for path in self._left if path != writer and path.split(".")[0] == block]
        self._quantize_modules(inner, states, weights.reading)

        inputs = self._quantize_writer(writer, teacher, states, weights.writing)
        return self._forward.attend_from(corrector.loaded, states, writer, inputs)

    def quantize_beside_mlp(
        self, attention: AttentionOutput, states: ChunkedTensor, weights: TokenWeights
    ) -> AttentionOutput:
        """Quantize what else runs in transformers' module, such as a shared expert. Return what that then gives."""
        if not self._left:
            return attention
        self._quantize_modules(list(self._left), states, weights.writing)
        return self._forward.attend(self._corrector.loaded, states)

    def quantize_mlp(
        self, attention: AttentionOutput, target: ChunkedTensor, weights: TokenWeights, pooled: Hessian
    ) -> ChunkedTensor:
        """Return the quantized MLP's outputs, fitted to `target`. `pooled` is the Hessian of all its inputs."""
        self._fold_scales(attention, weights.writing)
        neurons = self._quantize_ups(attention, weights.reading, pooled, target)
        return self._quantize_downs(neurons, attention.routing, weights.writing, target)

    def _store(self, tensors: Matrices, hessians: torch.Tensor, first_row: int) -> Matrices:
        return self._write(tensors, hessians, first_row, self._output_hessians)

    def _quantize_writer(
        self, path: str, teacher: TeacherStates, states: ChunkedTensor, weights: ChunkedTensor
    ) -> ChunkedTensor:
        """Refit attention's output projection to close the gap to the original, and quantize it. Return its inputs."""
        corrector = self._corrector
        rest, [inputs] = self._forward.attend_watching(corrector.loaded, states, [path])
        hessian = Hessian(inputs.width, self._device, teacher.mlp_inputs.width)
        for chunk, weight, true, drifted in zip(inputs, weights, teacher.rest, rest, strict=True):
            gap = corrector.gap(true, drifted) if corrector.layer.family.adds_mlp else None
            hessian.add(chunk, weight, gap)
        del rest
        hessian.all_reduce()
        self._quantize_together([path], hessian.damped(), hessian.regression())
        return inputs

    def _fold_scales(self, attention: AttentionOutput, weights: ChunkedTensor) -> None:
        """Enlarge down's columns where they are small or their neuron is loud, as AWQ does (Lin et al., 2024).

        They are then quantized more finely. The neuron's row of up shrinks to match, which its own scales make free.
        """
        corrector = self._corrector
        mlps = corrector.layer.mlps
        if not corrector.changes_mlps or mlps[0].up_biases or not mlps[0].gated:
            return
        folded = []
        for numbers in self._batches():
            energy = self._neuron_energy(numbers, attention, weights)
            exact = replace(corrector.loaded.stacked(numbers), dtype=torch.float32)
            loudness = energy + ISOTROPIC * _medians(energy) + 1e-30
            scales = loudness**0.1 / (exact.down.norm(dim=1) + 1e-30) ** 0.5
            scales = (scales / _medians(scales)).clamp_(1 / 4, 4)
            exact.up[:, -mlps[0].width :] /= scales[:, :, None]
            exact.down *= scales[:, None]
            self._scale_output_hessians(torch.cat([torch.ones_like(scales[0]), scales[0]]))
            for mlp, up, down in zip(exact.mlps, exact.up, exact.down, strict=True):
                folded.append(replace(mlp.with_up(up), down=mlp.down.with_values(down)))
        corrector.use(corrector.layer.with_mlps(folded))

    def _scale_output_hessians(self, scales: torch.Tensor) -> None:
        """Follow the folding of gate's and up's rows. Only a dense MLP has these Hessians."""
        rows_by_name, _ = self._converter.mlp_matrices(self._place, self._corrector.layer)
        for name in rows_by_name.keys() & self._output_hessians.keys():
            self._output_hessians[name] = for_scaled_rows(self._output_hessians[name], scales[rows_by_name[name]])

    def _neuron_energy(self, numbers: range, attention: AttentionOutput, weights: ChunkedTensor) -> torch.Tensor:
        """Return [experts, width]."""
        experts = self._corrector.loaded.stacked(numbers)
        energy = torch.zeros(len(numbers), self._corrector.layer.width, device=self._device)
        for tile in attention.routing.tiles(numbers):
            tokens = tile.tokens[:, ::FOLDING_STRIDE]
            gates = tile.gates[:, ::FOLDING_STRIDE]
            neurons = experts.values(attention.inputs.rows(tile.chunk, tokens), tile.places).float() * gates
            energy[tile.places] += (weights.rows(tile.chunk, tokens).mT @ neurons.square_())[:, 0]
        return ranks.all_reduce(energy)

    def _quantize_ups(
        self, attention: AttentionOutput, weights: ChunkedTensor, pooled: Hessian, gap: ChunkedTensor
    ) -> dict[range, Neurons]:
        """Quantize gate and up, and return each batch's activations. What down makes of them is taken off `gap`."""
        rows_by_name, _ = self._converter.mlp_matrices(self._place, self._corrector.layer)
        neurons: dict[range, Neurons] = {}
        for numbers in self._batches():
            experts = self._corrector.loaded.stacked(numbers)
            ups = replace(experts, dtype=torch.float32).up
            tensors = {name: ups[:, rows] for name, rows in rows_by_name.items()}
            first_row = numbers.start * ups.shape[1] // len(tensors)
            hessians = self._input_hessians(numbers, attention, weights, pooled)
            for name, values in self._store(tensors, hessians, first_row).items():
                ups[:, rows_by_name[name]] = values
            experts.up = ups.to(experts.dtype)

            neurons[numbers] = []
            for tile in attention.routing.tiles(numbers):
                values = experts.values(attention.inputs.rows(tile.chunk, tile.tokens), tile.places)
                gap.add_rows(tile.chunk, tile.tokens, experts.write(values, tile.places) * tile.gates, alpha=-1)
                neurons[numbers].append((tile, Spillable(values)))
        return neurons

    def _input_hessians(
        self, numbers: range, attention: AttentionOutput, weights: ChunkedTensor, pooled: Hessian
    ) -> torch.Tensor:
        if not self._corrector.layer.experts:
            return pooled.damped()[None]
        own = Hessian(attention.inputs.width, self._device, stack=(len(numbers),))
        for chunk, _, places, tokens, gates in attention.routing.tiles(numbers):
            own.add(attention.inputs.rows(chunk, tokens), weights.rows(chunk, tokens) * gates**2, at=places)
        return own.all_reduce().with_prior(pooled, PRIOR_TOKENS).damped()

    def _quantize_downs(
        self, neurons: dict[range, Neurons], routing: Routing, weights: ChunkedTensor, gap: ChunkedTensor
    ) -> ChunkedTensor:
        """Refit and quantize down, and return the MLP's outputs."""
        corrector = self._corrector
        # A token's experts share its gap in proportion to their gates, which is the smallest change that closes it.
        gap = gap.map(lambda gap, gates: gap / gates.square().sum(1, keepdim=True), routing.gates)
        outputs = gap.map(lambda chunk: torch.zeros_like(chunk, dtype=corrector.loaded.dtype))
        _, name = self._converter.mlp_matrices(self._place, corrector.layer)
        for numbers, by_tile in neurons.items():
            own = Hessian(corrector.layer.width, self._device, gap.width, stack=(len(numbers),))
            for (chunk, _, places, tokens, gates), values in by_tile:
                own.add(values.get(), weights.rows(chunk, tokens) * gates**2, gap.rows(chunk, tokens) * gates, places)
            own.all_reduce()
            experts = corrector.loaded.stacked(numbers)
            downs = experts.down.float()
            if corrector.changes_mlps:
                downs = downs + own.regression()
            hessians = own.damped()
            del own

            experts.down = self._store({name: downs}, hessians, numbers.start * gap.width)[name].to(experts.dtype)
            for tile, values in by_tile:
                outputs.add_rows(tile.chunk, tile.tokens, experts.write(values.get(), tile.places) * tile.gates)
        return outputs

    def _batches(self) -> list[range]:
        """Return the numbers of the experts that are quantized together. A dense MLP is one expert."""
        mlps = self._corrector.layer.mlps
        size = max(1, NUMBERS_AT_ONCE[self._device.type] // max(mlps[0].down.shape) ** 2)
        return [range(start, min(start + size, len(mlps))) for start in range(0, len(mlps), size)]

    def _quantize_modules(self, paths: list[str], states: ChunkedTensor, weights: ChunkedTensor) -> None:
        """Quantize some modules' matrices, for the inputs that one pass shows each."""
        if not paths:
            return
        _, watched = self._forward.attend_watching(self._corrector.loaded, states, paths)
        for path, inputs in zip(paths, watched, strict=True):
            groups = input_groups(self._corrector.loaded.module.get_submodule(path))  # which share one Hessian
            hessian = Hessian(inputs.width // groups, self._device)
            for chunk, weight in zip(inputs, weights, strict=True):
                for group in chunk.chunk(groups, 1):
                    hessian.add(group, weight)
            self._quantize_together([path], hessian.all_reduce().damped())

    def _quantize_together(self, paths: list[str], hessian: torch.Tensor, change: torch.Tensor | float = 0) -> None:
        """Quantize and store the matrices of modules that read the same inputs. The layer then runs with them."""
        weights = {path: self._corrector.layer.weights[f"{path}.weight"] for path in paths}
        matrices = {path: weight.decode(torch.float32, self._device) + change for path, weight in weights.items()}
        pieces = [(piece, matrices[path]) for path in paths for piece in self._left.pop(path)]

        whole_rows = {piece.name: piece.take(matrix)[None] for piece, matrix in pieces if _reads_all(piece)}
        quantized = self._store(whole_rows, hessian[None], 0) if whole_rows else {}
        for piece, matrix in pieces:
            if piece.name not in quantized:
                quantized |= self._store({piece.name: piece.take(matrix)[None]}, _hessian_of(piece, hessian)[None], 0)
            piece.put(matrix, quantized[piece.name][0])

        changed = [weights[path].with_values(matrices[path]) for path in paths]
        self.stored += changed
        self._corrector.use(self._corrector.layer.with_weights(*changed))


def _medians(rows: torch.Tensor) -> torch.Tensor:
    return rows.median(1, keepdim=True).values


def _reads_all(piece: Piece) -> bool:
    return piece.keeps_inputs and piece.columns is ALL


def _hessian_of(piece: Piece, hessian: torch.Tensor) -> torch.Tensor:
    if piece.keeps_inputs:
        return hessian[piece.columns][:, piece.columns]
    return torch.eye(piece.shape[-1], device=hessian.device)
