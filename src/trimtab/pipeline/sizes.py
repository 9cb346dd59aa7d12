"""The size of a model at each shape that it can be pruned to, in any format. It follows from the config."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.weight import Weight
from trimtab.prune.plan import Shape
from trimtab.prune.space import SearchSpace
from trimtab.quantize.allocation import Options, TypeOption, TypeTable, smallest_bytes


class SizedTensor(NamedTuple):
    """A tensor of the whole model, and the axes along which pruning shrinks it."""

    name: str
    shape: tuple[int, ...]
    layer: int | None = None
    expert_axis: int | None = None
    neuron_axis: int | None = None
    is_table: bool = False  # its rows are the vocabulary


class SizeModel:
    def __init__(
        self,
        tensors: Sequence[SizedTensor],
        space: SearchSpace,
        types: TypeTable,
        overhead: Callable[[int], int] = lambda _: 0,
    ) -> None:
        """`overhead` is what the format takes besides its tensors, for a vocabulary of so many rows."""
        self._tables = [tensor for tensor in tensors if tensor.is_table]
        self._body = [tensor for tensor in tensors if not tensor.is_table]
        self._space = space
        self._types = types
        self.overhead = overhead
        self._by_width = cache(self._sizes_at_width)

    def least(self, shape: Shape, vocabulary: int, removed: Collection[int] | None = None) -> int:
        """Return the size in the smallest types. Until the `removed` layers are known, it is an upper bound."""
        sizes = self._by_width(shape.experts, shape.neurons)
        if removed is None:
            body = sizes.by_removals[self._space.full.layers - shape.layers]
        else:
            body = sizes.by_removals[0] - sum(sizes.by_layer[index] for index in removed)
        return body + smallest_bytes(self.tables(vocabulary)) + self.overhead(vocabulary)

    def tables(self, vocabulary: int) -> dict[str, Options]:
        """Return the options of the embeddings and the head."""
        return {table.name: self._types(table.name, (vocabulary, *table.shape[1:])) for table in self._tables}

    def body(self, shape: Shape) -> dict[str, Options]:
        """Return the options of all other tensors, under the original's names."""
        removal_order = self._by_width(shape.experts, shape.neurons).removal_order
        removed = removal_order[: self._space.full.layers - shape.layers]
        kept = (tensor for tensor in self._body if tensor.layer not in removed)
        return {tensor.name: self._options(tensor, shape.experts, shape.neurons) for tensor in kept}

    def _options(self, tensor: SizedTensor, experts: int, neurons: int) -> Options:
        sides = list(tensor.shape)
        if tensor.expert_axis is not None:
            sides[tensor.expert_axis] = experts
        if tensor.neuron_axis is not None:
            sides[tensor.neuron_axis] = -(-sides[tensor.neuron_axis] * neurons // self._space.full.neurons)
        return self._types(tensor.name, tuple(sides))

    def _sizes_at_width(self, experts: int, neurons: int) -> "_BodySizes":
        """The smallest layers stand for those that go, and among equals the middle ones."""
        depth = self._space.full.layers
        by_layer: dict[int | None, int] = dict.fromkeys([None, *range(depth)], 0)
        for tensor in self._body:
            by_layer[tensor.layer] += self._options(tensor, experts, neurons)[0].size
        order = sorted(self._space.removable, key=lambda index: (by_layer[index], abs(index - depth / 2)))
        total = sum(by_layer.values())
        saved = itertools.accumulate((by_layer[index] for index in order), initial=0)
        return _BodySizes(by_layer, order, [total - size for size in saved])


class _BodySizes(NamedTuple):
    by_layer: Mapping[int | None, int]
    removal_order: list[int]
    by_removals: list[int]  # the total, once so many layers are gone


def parameter_counts(checkpoint: Checkpoint, space: SearchSpace) -> SizeModel:
    def count(weight: Weight) -> int:
        return math.prod(weight.shape)

    tables = sum(table.numel() for table in set(checkpoint.token_parameters.values()))
    layers = [checkpoint.meta_layer(index) for index in range(space.full.layers)]
    return _checkpoint_sizes(checkpoint, space, layers, checkpoint.parameters, tables, count, count)


def stored_bytes(checkpoint: Checkpoint, space: SearchSpace, with_drafts: bool) -> SizeModel:
    """Return upper bounds on a checkpoint's bytes on disk: scales and a draft head count at their full width."""
    total = checkpoint.source.weight_bytes
    if not with_drafts:
        total -= sum(weight.nbytes for prefix in checkpoint.drafts for weight in checkpoint.block(prefix).all_weights)
    tables = sum(weight.codes.nbytes for weight in checkpoint.token_tables)
    layers = [checkpoint.layer(index) for index in range(space.full.layers)]
    return _checkpoint_sizes(
        checkpoint, space, layers, total, tables, lambda weight: weight.nbytes, lambda weight: weight.codes.nbytes
    )


def _checkpoint_sizes(
    checkpoint: Checkpoint,
    space: SearchSpace,
    layers: Sequence[Layer],
    total: int,
    tables: int,
    size: Callable[[Weight], int],
    shrinking: Callable[[Weight], int],
) -> SizeModel:
    """Group weights that shrink alike. `shrinking` is the part of a weight's `size` that follows its shape."""

    def parts(index: int, layer: Layer) -> Iterator[SizedTensor]:
        rest = sum(map(size, layer.all_weights))
        if index in space.narrowable:
            count = len(layer.mlps)
            routing = [layer.router, *layer.router_companions] if layer.experts else []
            expert = sum(map(size, layer.mlps[0].weights)) + sum(map(shrinking, routing)) // count
            neurons = sum(map(shrinking, layer.mlps[0].by_neuron))
            shared = sum(shrinking(weight) for mlp in layer.shared for weight in mlp.by_neuron)
            yield SizedTensor(f"{index}.neurons", (count, neurons), index, expert_axis=0, neuron_axis=1)
            yield SizedTensor(f"{index}.experts", (count, expert - neurons), index, expert_axis=0)
            yield SizedTensor(f"{index}.shared", (shared,), index, neuron_axis=0)
            rest -= count * expert + shared
        yield SizedTensor(f"{index}.rest", (rest,), index)

    vocabulary = checkpoint.config.vocab_size
    tensors = [part for index, layer in enumerate(layers) for part in parts(index, layer)]
    tensors.append(SizedTensor("tables", (vocabulary, tables // vocabulary), is_table=True))
    tensors.append(SizedTensor("rest", (total - sum(math.prod(tensor.shape) for tensor in tensors),)))
    return SizeModel(tensors, space, _as_it_is)


def _as_it_is(name: str, shape: tuple[int, ...]) -> Options:
    """A checkpoint's table of types has one row."""
    return (TypeOption("unchanged", math.prod(shape), 0),)
