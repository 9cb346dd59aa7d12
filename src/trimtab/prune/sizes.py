"""What a model would weigh at any shape, in parameters or in bytes on disk."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from trimtab.checkpoint.layer import Layer
from trimtab.checkpoint.weight import Weight

Measure = Callable[[Weight], tuple[int, int]]  # a weight's size, and the part of it that surely shrinks with its shape


class Shape(NamedTuple):
    """The same in every layer, so that stock runtimes load the result."""

    layers: int
    experts: int  # 1 for a dense model
    neurons: int


def in_parameters(weight: Weight) -> tuple[int, int]:
    return math.prod(weight.shape), math.prod(weight.shape)


def in_bytes(weight: Weight) -> tuple[int, int]:
    return weight.nbytes, weight.codes.nbytes


@dataclass(frozen=True)
class LayerSize:
    whole: int
    expert: int = 0  # with its part of the router
    narrowing: int = 0  # what shrinks with the width, of one expert or of a dense MLP
    shared_narrowing: int = 0

    @classmethod
    def of(cls, layer: Layer, measure: Measure, narrowable: bool) -> Self:
        whole = sum(measure(weight)[0] for weight in layer.all_weights)
        if not narrowable:
            return cls(whole)
        routing = [layer.router, *layer.router_companions] if layer.experts else []
        expert = sum(measure(weight)[0] for weight in layer.mlps[0].weights)
        return cls(
            whole,
            expert + sum(measure(weight)[1] for weight in routing) // len(layer.mlps),
            *(sum(measure(weight)[1] for weight in mlp.by_neuron) for mlp in (layer.mlps[0], *layer.shared)),
        )

    def at(self, shape: Shape, full: Shape) -> int:
        narrowed = (
            (shape.experts * self.narrowing + self.shared_narrowing) * (full.neurons - shape.neurons) // full.neurons
        )
        return self.whole - (full.experts - shape.experts) * self.expert - narrowed


@dataclass(frozen=True)
class Sizes:
    total: int
    layers: Sequence[LayerSize]
    full: Shape
    removable: Sequence[int]

    def __call__(self, shape: Shape, removed: Collection[int] | None = None) -> int:
        """Until the `removed` layers are known, this is the most that the shape could weigh."""
        sizes = [layer.at(shape, self.full) for layer in self.layers]
        if removed is None:
            removed = sorted(self.removable, key=sizes.__getitem__)[: self.full.layers - shape.layers]
        return (
            self.total - sum(layer.whole for layer in self.layers) + sum(sizes) - sum(sizes[index] for index in removed)
        )
