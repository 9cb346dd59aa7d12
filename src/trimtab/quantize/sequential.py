"""Rounds one layer's matrices in the order in which they run, each mended for the error of all before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from trimtab.formats.gguf.convert.tensors import Converter, Piece
from trimtab.formats.safetensors.layer import WRITER
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.hessian import ISOTROPIC, Hessian
from trimtab.layerwise.layer import DecodedMlp, Routing
from trimtab.layerwise.mending import LayerCorrector, TeacherStates
from trimtab.layerwise.model import AttentionOutput

PRIOR_TOKENS = 256  # the weight that all of a layer's tokens have beside an expert's own
FOLDING_STRIDE = 4  # one token in so many tells how loud a neuron is
NUMBERS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 28}  # in the Hessians of a batch of experts

# Takes a tensor's name, matrices [matrices, rows, inputs], their Hessians and the first one's first row in the tensor.
# It rounds and writes them, and returns them as the file has them.
Store = Callable[[str, torch.Tensor, torch.Tensor, int], torch.Tensor]


class TokenWeights(NamedTuple):
    """How much each token counts, [tokens, 1], for a matrix that reads the normed stream and for one that writes."""

    reading: ChunkedTensor
    writing: ChunkedTensor

    @classmethod
    def of(
        cls, base: ChunkedTensor, gradient_energy: Sequence[torch.Tensor], before: ChunkedTensor, after: ChunkedTensor
    ) -> "TokenWeights":
        """Weigh by the loss's gradient (GuidedQuant; Kim et al., 2025), under a root so that few tokens do not rule."""
        sizes = before.map(
            lambda one, other: (one.float().norm(dim=1) * other.float().norm(dim=1))[:, None] + 1e-12, after
        )
        reading = base.map(
            lambda base, size, g: base * (size * g.to(size.device) + 1e-20).sqrt(), sizes, gradient_energy
        )
        return cls(reading, reading.map(torch.div, sizes))


class LayerRounder:
    """Rounds and writes the mender's layer, as the file's layer `place`."""

    def __init__(self, mender: LayerCorrector, converter: Converter, place: int, store: Store) -> None:
        self._mender = mender
        self._store = store
        self._forward = mender.forward
        self._device = mender.running.device
        self._left = converter.stock_matrices(place, mender.layer)
        self._mlp_matrices = partial(converter.mlp_matrices, place)

    def round_attention(self, goal: TeacherStates, states: ChunkedTensor, weights: TokenWeights) -> AttentionOutput:
        """Return the layer's first half, as the rounded matrices give it from the compressed model's `states`.

        A convolution or a recurrence in attention's place is rounded in the same way.
        """
        mender = self._mender
        readers = [path for path in mender.layer.readers if path in self._left]
        if not readers:
            return self._forward.attend(mender.running, states)
        hessian = mender.undo_attention_drift(goal.before, states, weights.reading).damped()
        for path in readers:
            self._round(path, hessian)
        [writer] = filter(WRITER.fullmatch, self._left)
        inner = [path for path in self._left if path != writer and path.split(".")[0] == writer.split(".")[0]]
        self._round_watched(inner, states, weights.reading)

        rest, [mixed] = self._forward.attend_watching(mender.running, states, [writer])
        moments = Hessian(mixed.width, self._device, goal.mlp_inputs.width)
        for x, weight, true, drifted in zip(mixed, weights.writing, goal.rest, rest, strict=True):
            moments.add(x, weight, mender.gap(true, drifted) if mender.layer.family.adds_mlp else None)
        del rest, mixed
        self._round(writer, moments.all_reduce().damped(), moments.regression())
        return self._forward.attend(mender.running, states)

    def round_beside_mlp(
        self, halfway: AttentionOutput, states: ChunkedTensor, weights: TokenWeights, is_cut: bool
    ) -> AttentionOutput:
        """Round what else runs in the stock layer, such as a shared expert, and return the first half as it then is."""
        if self._left:
            self._round_watched(list(self._left), states, weights.writing)
            return self._forward.attend(self._mender.running, states)
        return halfway._replace(routing=self._mender.running.route(halfway.inputs)) if is_cut else halfway

    def round_mlp(
        self, halfway: AttentionOutput, gap: ChunkedTensor, weights: TokenWeights, pooled: Hessian
    ) -> ChunkedTensor:
        """Return the rounded MLP's outputs, which are aimed at `gap`. `pooled` has the moments of all its inputs."""
        self._fold_scales(halfway.inputs, halfway.routing, weights.writing)
        neurons = self._round_ups(halfway.inputs, halfway.routing, weights.reading, pooled, gap)
        return self._round_downs(neurons, halfway.routing, weights.writing, gap)

    def _fold_scales(self, inputs: ChunkedTensor, routing: Routing, weights: ChunkedTensor) -> None:
        """Enlarge down's columns where they are small or their neuron is loud, as AWQ does (Lin et al., 2024).

        They then round more finely. The neuron's row of up shrinks to match, which its own scales make free.
        """
        mender = self._mender
        mlps = []
        for number, mlp in enumerate(mender.layer.mlps):
            if mlp.up_biases or not (mlp.gated and mender.changes_mlps):
                return
            energy = torch.zeros(mlp.width, device=self._device)
            expert = mender.running.decoded(mlp)
            for chunk, tokens, _, gates in routing.visits(number):
                tokens = tokens[::FOLDING_STRIDE]
                gates = gates[::FOLDING_STRIDE]
                values = expert.values(inputs.rows(chunk, tokens)).float() * gates
                energy += weights.rows(chunk, tokens)[:, 0] @ values.square_()
            exact = mender.running.decoded(mlp, torch.float32)
            energy = ranks.all_reduce(energy)
            scales = (energy + ISOTROPIC * energy.median() + 1e-30) ** 0.1 / (exact.down.norm(dim=0) + 1e-30) ** 0.5
            scales = (scales / scales.median()).clamp_(1 / 4, 4)
            exact.up[-mlp.width :] /= scales[:, None]
            mlps.append(replace(mlp.with_up(exact.up), down=mlp.down.with_values(exact.down * scales)))
        mender.use(mender.layer.with_mlps(mlps))

    def _round_ups(
        self, inputs: ChunkedTensor, routing: Routing, weights: ChunkedTensor, pooled: Hessian, gap: ChunkedTensor
    ) -> list[ChunkedTensor]:
        """Round gate and up, and return each expert's activations. What these give unrounded is taken off `gap`."""

        def hessian(number: int) -> torch.Tensor:
            if not self._mender.layer.experts:
                return pooled.damped()
            own = Hessian(inputs.width, self._device)
            for chunk, tokens, _, gates in routing.visits(number):
                own.add(inputs.rows(chunk, tokens), weights.rows(chunk, tokens) * gates**2)
            return own.all_reduce().with_prior(pooled, PRIOR_TOKENS).damped()

        neurons = []
        parts = self._mlp_matrices(self._mender.layer)[0]
        for experts in self._batches():
            hessians = torch.stack(list(map(hessian, experts)))
            first = min(experts)
            ups = torch.stack([replace(one, dtype=torch.float32).up for one in experts.values()])
            for name, rows in parts.items():
                ups[:, rows] = self._store(name, ups[:, rows], hessians, first * len(ups[0, rows]))
            for (number, expert), rounded in zip(experts.items(), ups, strict=True):
                expert.up = rounded.to(self._mender.running.dtype)
                visits = list(routing.visits(number))
                neurons.append(inputs.like(expert.values(inputs.rows(one.chunk, one.tokens)) for one in visits))
                for (chunk, tokens, _, gates), values in zip(visits, neurons[-1], strict=True):
                    gap.add_rows(chunk, tokens, expert.write(values) * gates, alpha=-1)
        return neurons

    def _round_downs(
        self, neurons: list[ChunkedTensor], routing: Routing, weights: ChunkedTensor, gap: ChunkedTensor
    ) -> ChunkedTensor:
        """Refit and round down, and return the MLP's outputs."""
        # A token's experts share its gap in proportion to their gates, which is the smallest change that closes it.
        gap = gap.map(lambda gap, gates: gap / gates.square().sum(1, keepdim=True), routing.gates)
        outputs = gap.map(lambda chunk: torch.zeros_like(chunk, dtype=self._mender.running.dtype))
        name = self._mlp_matrices(self._mender.layer)[1]
        for experts in self._batches():
            downs = []
            hessians = []
            for number, expert in experts.items():
                own = Hessian(expert.mlp.width, self._device, gap.width)
                for (chunk, tokens, _, gates), values in zip(routing.visits(number), neurons[number], strict=True):
                    own.add(values, weights.rows(chunk, tokens) * gates**2, gap.rows(chunk, tokens) * gates)
                downs.append(expert.down + own.all_reduce().regression() * self._mender.changes_mlps)
                hessians.append(own.damped())
            del own
            rounded = self._store(name, torch.stack(downs), torch.stack(hessians), min(experts) * gap.width)
            for (number, expert), down in zip(experts.items(), rounded.to(self._mender.running.dtype), strict=True):
                expert.down = down
                for (chunk, tokens, _, gates), values in zip(routing.visits(number), neurons[number], strict=True):
                    outputs.add_rows(chunk, tokens, expert.write(values) * gates)
        return outputs

    def _batches(self) -> Iterator[dict[int, DecodedMlp]]:
        """Yield the experts that are rounded together, by their numbers. A dense MLP is one expert."""
        mlps = self._mender.layer.mlps
        size = max(1, NUMBERS_AT_ONCE[self._device.type] // max(mlps[0].down.shape) ** 2)
        for start in range(0, len(mlps), size):
            yield {
                number: self._mender.running.decoded(mlp)
                for number, mlp in enumerate(mlps[start : start + size], start)
            }

    def _round_watched(self, paths: list[str], states: ChunkedTensor, weights: ChunkedTensor) -> None:
        """Round some stock modules' matrices, for the inputs that one pass shows each."""
        watched = self._forward.attend_watching(self._mender.running, states, paths)[1] if paths else []
        for path, inputs in zip(paths, watched, strict=True):
            moments = Hessian(inputs.width, self._device)
            for x, weight in zip(inputs, weights, strict=True):
                moments.add(x, weight)
            self._round(path, moments.all_reduce().damped())

    def _round(self, path: str, hessian: torch.Tensor, change: torch.Tensor | float = 0) -> None:
        """Round and write a stock module's matrix, which the layer then runs with."""
        weight = self._mender.layer.weights[f"{path}.weight"]
        matrix = weight.decode(torch.float32, self._device) + change
        for piece in self._left.pop(path):
            piece.put(
                matrix, self._store(piece.name, piece.take(matrix)[None], _hessian_of(piece, hessian)[None], 0)[0]
            )
        self._mender.use(self._mender.layer.with_weights(weight.with_values(matrix)))


def _hessian_of(piece: Piece, hessian: torch.Tensor) -> torch.Tensor:
    if piece.keeps_inputs:
        return hessian[piece.columns][:, piece.columns]
    return torch.eye(piece.shape[-1], device=hessian.device)
