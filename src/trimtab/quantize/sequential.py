"""Rounds one layer's matrices in the order in which they run, each mended for the error of all before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from trimtab.checkpoint.gguf_tensors import ATTENTION, matrix_name
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.hessian import ISOTROPIC, Moments
from trimtab.layerwise.layer import Decoded, Routing
from trimtab.layerwise.mending import Goal, Mender
from trimtab.layerwise.model import Halfway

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

    def __init__(self, mender: Mender, place: int, store: Store) -> None:
        self._mender, self._place, self._store = mender, place, store
        self._forward, self._device = mender.forward, mender.running.device

    def round_attention(self, goal: Goal, states: ChunkedTensor, weights: TokenWeights) -> Halfway:
        """Return the layer's first half, as the rounded matrices give it from the compressed model's `states`."""
        mender, (*readers, writer) = self._mender, ATTENTION
        hessian = mender.undo_attention_drift(goal.before, states, weights.reading).damped()
        for role in readers:
            self._round(role, hessian)

        rest, mixed = self._forward.attend_watching(mender.running, states, ATTENTION[writer])
        moments = Moments(mixed.width, self._device, rest.width)
        for x, weight, gap in zip(mixed, weights.writing, map(mender.gap, goal.rest, rest), strict=True):
            moments.add(x, weight, gap if mender.layer.family.adds_mlp else None)
        del rest, mixed
        self._round(writer, moments.all_reduce().damped(), moments.regression())
        return self._forward.attend(mender.running, states)

    def round_mlp(self, halfway: Halfway, gap: ChunkedTensor, weights: TokenWeights, pooled: Moments) -> ChunkedTensor:
        """Return the rounded MLP's outputs, which are aimed at `gap`. `pooled` has the moments of all its inputs."""
        self._fold_scales(halfway.inputs, halfway.routing, weights.writing)
        neurons = self._round_ups(halfway.inputs, halfway.routing, weights.reading, pooled, gap)
        return self._round_downs(neurons, halfway.routing, weights.writing, gap)

    def _fold_scales(self, inputs: ChunkedTensor, routing: Routing, weights: ChunkedTensor) -> None:
        """Enlarge down's columns where they are small or their neuron is loud, as AWQ does (Lin et al., 2024).

        They then round more finely. The neuron's row of up shrinks to match, which its own scales make free.
        """
        mender, mlps = self._mender, []
        for number, mlp in enumerate(mender.layer.mlps):
            if mlp.up_biases:
                return
            energy, expert = torch.zeros(mlp.width, device=self._device), mender.running.decoded(mlp)
            for chunk, tokens, _, gates in routing.visits(number):
                tokens, gates = tokens[::FOLDING_STRIDE], gates[::FOLDING_STRIDE]
                values = expert.values(inputs.rows(chunk, tokens)).float() * gates
                energy += weights.rows(chunk, tokens)[:, 0] @ values.square_()
            exact, energy = mender.running.decoded(mlp, torch.float32), ranks.all_reduce(energy)
            scales = (energy + ISOTROPIC * energy.median() + 1e-30) ** 0.1 / (exact.down.norm(dim=0) + 1e-30) ** 0.5
            scales = (scales / scales.median()).clamp_(1 / 4, 4)
            exact.up[-mlp.width :] /= scales[:, None]
            mlps.append(replace(mlp.with_up(exact.up), down=mlp.down.with_values(exact.down * scales)))
        mender.use(mender.layer.with_mlps(mlps))

    def _round_ups(
        self, inputs: ChunkedTensor, routing: Routing, weights: ChunkedTensor, pooled: Moments, gap: ChunkedTensor
    ) -> list[ChunkedTensor]:
        """Round gate and up, and return each expert's activations. What these give unrounded is taken off `gap`."""

        def hessian(number: int) -> torch.Tensor:
            if not self._mender.layer.experts:
                return pooled.damped()
            own = Moments(inputs.width, self._device)
            for chunk, tokens, _, gates in routing.visits(number):
                own.add(inputs.rows(chunk, tokens), weights.rows(chunk, tokens) * gates**2)
            return own.all_reduce().with_prior(pooled, PRIOR_TOKENS).damped()

        neurons = []
        for experts in self._batches():
            hessians, first = torch.stack(list(map(hessian, experts))), min(experts)
            gate, up = torch.stack([replace(one, dtype=torch.float32).up for one in experts.values()]).chunk(2, 1)
            gate = self._store(self._name("ffn_gate"), gate, hessians, first * gate.shape[1])
            up = self._store(self._name("ffn_up"), up, hessians, first * up.shape[1])
            for (number, expert), rounded in zip(experts.items(), torch.cat([gate, up], 1), strict=True):
                expert.up, visits = rounded.to(self._mender.running.dtype), list(routing.visits(number))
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
        for experts in self._batches():
            downs, hessians = [], []
            for number, expert in experts.items():
                own = Moments(expert.mlp.width, self._device, gap.width)
                for (chunk, tokens, _, gates), values in zip(routing.visits(number), neurons[number], strict=True):
                    own.add(values, weights.rows(chunk, tokens) * gates**2, gap.rows(chunk, tokens) * gates)
                downs.append(expert.down + own.all_reduce().regression())
                hessians.append(own.damped())
            del own
            rounded = self._store(
                self._name("ffn_down"), torch.stack(downs), torch.stack(hessians), min(experts) * gap.width
            )
            for (number, expert), down in zip(experts.items(), rounded.to(self._mender.running.dtype), strict=True):
                expert.down = down
                for (chunk, tokens, _, gates), values in zip(routing.visits(number), neurons[number], strict=True):
                    outputs.add_rows(chunk, tokens, expert.write(values) * gates)
        return outputs

    def _batches(self) -> Iterator[dict[int, Decoded]]:
        """Yield the experts that are rounded together, by their numbers. A dense MLP is one expert."""
        mlps = self._mender.layer.mlps
        size = max(1, NUMBERS_AT_ONCE[self._device.type] // max(mlps[0].down.shape) ** 2)
        for start in range(0, len(mlps), size):
            yield {
                number: self._mender.running.decoded(mlp)
                for number, mlp in enumerate(mlps[start : start + size], start)
            }

    def _name(self, role: str) -> str:
        return matrix_name(self._place, role, bool(self._mender.layer.experts))

    def _round(self, role: str, hessian: torch.Tensor, change: torch.Tensor | float = 0) -> None:
        """Round and write one of attention's matrices, which the layer then runs with."""
        weight = self._mender.layer.weights[f"{ATTENTION[role]}.weight"]
        matrix = weight.decode(torch.float32, self._device) + change
        [rounded] = self._store(self._name(role), matrix[None], hessian[None], 0)
        self._mender.use(self._mender.layer.with_weights(weight.with_values(rounded)))
