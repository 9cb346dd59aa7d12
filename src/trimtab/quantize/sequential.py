"""Rounds one layer with two residual streams: the original's, and that of the model as quantized so far.

Each matrix reads the quantized stream and is aimed at the original's, so it mends what it can of the error before it,
as in QEP (Arai and Ichikawa, 2025). A matrix that reads the stream is first corrected for its inputs' drift. One that
writes to it is first refitted to close the gap between the streams.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from trimtab.checkpoint.gguf_tensors import ATTENTION, matrix_name
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.devices import linear
from trimtab.layerwise.hessian import Moments
from trimtab.layerwise.layer import Decoded, Routing
from trimtab.layerwise.model import Pass, mix

PRIOR_TOKENS = 256  # the weight that all of a layer's tokens have beside an expert's own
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
    """Rounds a layer's matrices in the order in which they run."""

    def __init__(self, forward: Pass, index: int, store: Store) -> None:
        self._forward, self._store, self._layer = forward, store, forward.layerwise.load(index)
        self._family, self._device = self._layer.layer.family, self._layer.device
        self.router: torch.Tensor | None = None  # as it is to be stored, once `run` has corrected it

    def run(
        self, original: ChunkedTensor, quantized: ChunkedTensor, base: ChunkedTensor, energies: list[list[torch.Tensor]]
    ) -> tuple[ChunkedTensor, ChunkedTensor]:
        """Take both streams past the layer. `base` weighs the tokens, as do their gradients' `energies`."""
        forward, layer = self._forward, self._layer
        goal = forward.attend(layer, original)
        outputs = mix(layer, goal)
        after = forward.join(layer, original, goal.rest, outputs)
        self._round_attention(original, quantized, goal.rest, TokenWeights.of(base, energies[0], original, goal.rest))

        rest, inputs, routing = forward.attend(layer, quantized)
        weights = TokenWeights.of(base, energies[1], goal.rest, after)
        pooled = self._drift(goal.inputs, inputs, weights.reading)
        drift = pooled.regression()
        if layer.layer.experts:
            self.router = _corrected(layer.layer.router.decode(torch.float32, self._device), drift)
            router = layer.module.get_submodule(f"{self._family.mlp}.{self._family.router}")
            router.weight.data = self.router.to(router.get_parameter("weight").dtype)
            routing = layer.route(inputs)
        # Behind a norm of its own the MLP cannot mend the stream, and is aimed at the original's outputs.
        gap = after.map(self._gap, rest) if self._family.adds_mlp else outputs.map(lambda one: one.float().clone())
        del goal, outputs
        neurons = self._round_ups(inputs, routing, weights.reading, pooled, drift, gap)
        return after, forward.join(layer, quantized, rest, self._round_downs(neurons, routing, weights.writing, gap))

    def _round_attention(
        self, original: ChunkedTensor, quantized: ChunkedTensor, goal: ChunkedTensor, weights: TokenWeights
    ) -> None:
        norm, (*readers, writer) = self._layer.module.get_submodule(self._family.attention_norm), ATTENTION
        inputs = self._drift(map(norm, original), map(norm, quantized), weights.reading)
        hessian, drift = inputs.damped(), inputs.regression()
        for role in readers:
            self._round(role, _corrected(self._matrix(role), drift), hessian)

        rest, mixed = self._forward.attend_watching(self._layer, quantized, ATTENTION[writer])
        moments = Moments(mixed.width, self._device, rest.width)
        for x, weight, gap in zip(mixed, weights.writing, map(self._gap, goal, rest), strict=True):
            moments.add(x, weight, gap if self._family.adds_mlp else None)
        self._round(writer, self._matrix(writer) + moments.all_reduce().regression(), moments.damped())

    def _round_ups(
        self,
        inputs: ChunkedTensor,
        routing: Routing,
        weights: ChunkedTensor,
        pooled: Moments,
        drift: torch.Tensor,
        gap: ChunkedTensor,
    ) -> list[ChunkedTensor]:
        """Round gate and up, and return each expert's activations. What these give unrounded is taken off `gap`."""

        def hessian(number: int) -> torch.Tensor:
            if not self._layer.layer.experts:
                return pooled.damped()
            own = Moments(inputs.width, self._device)
            for chunk, tokens, _, gates in routing.visits(number):
                own.add(inputs.rows(chunk, tokens), weights.rows(chunk, tokens) * gates**2)
            return own.all_reduce().with_prior(pooled, PRIOR_TOKENS).damped()

        neurons = []
        for experts in self._batches():
            hessians, first = torch.stack(list(map(hessian, experts))), min(experts)
            gate, up = _corrected(torch.stack([one.up for one in experts.values()]).float(), drift).chunk(2, 1)
            gate = self._store(self._name("ffn_gate"), gate, hessians, first * gate.shape[1])
            up = self._store(self._name("ffn_up"), up, hessians, first * up.shape[1])
            for (number, expert), rounded in zip(experts.items(), torch.cat([gate, up], 1), strict=True):
                expert.up, visits = rounded.to(self._layer.dtype), list(routing.visits(number))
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
        outputs = gap.map(lambda chunk: torch.zeros_like(chunk, dtype=self._layer.dtype))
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
            for (number, expert), down in zip(experts.items(), rounded.to(self._layer.dtype), strict=True):
                expert.down = down
                for (chunk, tokens, _, gates), values in zip(routing.visits(number), neurons[number], strict=True):
                    outputs.add_rows(chunk, tokens, expert.write(values) * gates)
        return outputs

    def _batches(self) -> Iterator[dict[int, Decoded]]:
        """Yield the experts that are rounded together, by their numbers. A dense MLP is one expert."""
        mlps = self._layer.layer.mlps
        size = max(1, NUMBERS_AT_ONCE[self._device.type] // max(mlps[0].down.shape) ** 2)
        for start in range(0, len(mlps), size):
            yield {number: self._layer.decoded(mlp) for number, mlp in enumerate(mlps[start : start + size], start)}

    def _drift(self, true: Iterable[torch.Tensor], drifted: Iterable[torch.Tensor], weights: ChunkedTensor) -> Moments:
        """Return the moments of drifted inputs, whose regression gives their distance to the true ones."""
        hidden = self._layer.layer.mlps[0].down.shape[0]
        moments = Moments(hidden, self._device, hidden)
        for x, z, weight in zip(true, drifted, weights, strict=True):
            moments.add(z, weight, x.float() - z)
        return moments.all_reduce()

    def _gap(self, goal: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Return what a matrix would have to add to its outputs for `states` to become `goal`."""
        return (goal.float() - states).div_(self._forward.layerwise.residual_scale)

    def _name(self, role: str) -> str:
        return matrix_name(self._layer.index, role, bool(self._layer.layer.experts))

    def _matrix(self, role: str) -> torch.Tensor:
        return self._layer.layer.weights[f"{ATTENTION[role]}.weight"].decode(torch.float32, self._device)

    def _round(self, role: str, matrix: torch.Tensor, hessian: torch.Tensor) -> None:
        """Round and write one of attention's matrices, which the layer then runs with."""
        [rounded] = self._store(self._name(role), matrix[None], hessian[None], 0)
        self._layer.module.get_submodule(ATTENTION[role]).weight.data = rounded.to(self._layer.dtype).contiguous()


def _corrected(matrices: torch.Tensor, drift: torch.Tensor) -> torch.Tensor:
    """Return W (I + C), which gives from drifted inputs about what W gave from the true ones."""
    return matrices + linear(matrices.flatten(0, -2), drift.T.contiguous()).view_as(matrices)
