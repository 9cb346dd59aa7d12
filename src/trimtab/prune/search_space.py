"""The shapes that a model can be cut to, and its size at each, in parameters or in bytes on disk."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from trimtab.errors import InputError
from trimtab.formats.safetensors.config import fixed_depth, layer_kinds
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.weight import Weight
from trimtab.prune.plan import Shape

WIDTH_STEP = 32  # the block size of the common quantized formats
EXPERT_WIDTH_STEP = 8  # torch's grouped matrix product, which transformers runs experts with, needs 16-byte rows

Measure = Callable[[Weight], tuple[int, int]]  # a weight's size, and the part of it that surely shrinks with its shape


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
        by_width = shape.experts * self.narrowing + self.shared_narrowing
        narrowed = by_width * (full.neurons - shape.neurons) // full.neurons
        return self.whole - (full.experts - shape.experts) * self.expert - narrowed


@dataclass(frozen=True)
class Sizes:
    total: int
    layers: Sequence[LayerSize]
    full: Shape
    removable: Sequence[int]
    token: int  # one row of the embedding and of the head

    def __call__(self, shape: Shape, removed: Collection[int] | None = None) -> int:
        """Return the model's size at the shape. Until the `removed` layers are known, it is an upper bound."""
        sizes = [layer.at(shape, self.full) for layer in self.layers]
        if removed is None:
            removed = sorted(self.removable, key=sizes.__getitem__)[: self.full.layers - shape.layers]
        outside_layers = self.total - sum(layer.whole for layer in self.layers)
        return outside_layers + sum(sizes) - sum(sizes[index] for index in removed)


class SearchSpace:
    """A model's full shape and its limits follow from its config alone, unless it is quantized."""

    def __init__(self, checkpoint: Checkpoint, protected: int) -> None:
        self._checkpoint = checkpoint
        config = checkpoint.config
        depth = len(checkpoint.layers)
        routed = [index for index in range(depth) if checkpoint.has_experts(index)]
        self.has_experts = bool(routed)
        # Dense layers among routed ones have a width key of their own, and keep that width.
        self.narrowable = routed or [index for index in range(depth) if checkpoint.meta_layer(index).mlps]
        if not self.narrowable:
            raise InputError(f"{checkpoint.source.name} has no MLP, and such a model is not supported.")
        last = max(protected, hasattr(config, "num_kv_shared_layers"))  # Gemma 4 must end with a global layer
        self.removable = range(0) if fixed_depth(checkpoint) else range(protected, depth - last)
        mlps = checkpoint.meta_layer(self.narrowable[0]).mlps
        self.full = Shape(depth, len(mlps), mlps[0].width)

        self.groups = 1
        fewest = 1
        if routed:
            family = checkpoint.family
            fewest = checkpoint.active_experts
            router = checkpoint.layers[routed[0]].get_submodule(family.in_mlp(family.router))
            if getattr(router, "num_group", None) and getattr(router, "topk_method", None) != "greedy":
                # It first picks `topk_group` groups. With a selection bias, it ranks each by its best two experts.
                self.groups = config.n_group
                fewest = self.groups * max(math.ceil(fewest / config.topk_group), 2 if family.selection_bias else 1)
        self.least = Shape(max(1, depth - len(self.removable)), fewest, 1)

    @cached_property
    def depths(self) -> list[int]:
        """Return the depths that a cut can have and still run in llama.cpp."""
        return sorted(self.full.layers - count for count in self._removals(dict.fromkeys(self.removable, 0)))

    def removal(self, depth: int, losses: Mapping[int, float]) -> list[int]:
        """Return the layers to remove, for the least sum of their losses. If it can, the rest runs in llama.cpp."""
        count = self.full.layers - depth
        return self._removals(losses).get(count) or sorted(sorted(losses, key=losses.__getitem__)[:count])

    @cached_property
    def width_step(self) -> int:
        checkpoint = self._checkpoint
        step = EXPERT_WIDTH_STEP if self.has_experts else 1
        layers = map(checkpoint.layer, self.narrowable if checkpoint.quantization.method else ())
        return math.lcm(step, *(mlp.step for layer in layers for mlp in (layer.mlps[0], *layer.shared)))

    @cached_property
    def parameters(self) -> Sizes:
        checkpoint = self._checkpoint
        tables = sum(one.numel() for one in set(checkpoint.token_parameters.values()))
        return self._sizes(
            checkpoint.parameters, tables, checkpoint.meta_layer, lambda one: (math.prod(one.shape),) * 2
        )

    def bytes(self, with_drafts: bool) -> Sizes:
        """Return upper bounds on the bytes on disk: scales and a draft head count at their full width."""
        checkpoint = self._checkpoint
        total = checkpoint.source.weight_bytes
        if not with_drafts:
            total -= sum(one.nbytes for prefix in checkpoint.drafts for one in checkpoint.block(prefix).all_weights)
        tables = sum(weight.codes.nbytes for weight in checkpoint.token_tables)
        return self._sizes(total, tables, checkpoint.layer, lambda weight: (weight.nbytes, weight.codes.nbytes))

    def choices(self, named: dict[str, int]) -> dict[str, Sequence[int]]:
        """Return each axis's possible counts in ascending order: the named one, or else all that a search may try."""
        for axis, value in named.items():
            self._check(axis, value)
        step = math.lcm(WIDTH_STEP, self.width_step)
        automatic: dict[str, Sequence[int]] = {
            "layers": self.depths,
            "experts": range(self.least.experts, self.full.experts + 1, self.groups),
            "neurons": [*range(step, self.full.neurons, step), self.full.neurons],
        }
        return automatic | {axis: [value] for axis, value in named.items()}

    def check_padding(self, padded: int, kept: int) -> None:
        if not self.has_experts:
            raise InputError("--pad-to: this model is dense and has no experts; leave it out.")
        layers = map(self._checkpoint.layer, self.narrowable)
        if not all(layer.selection_bias or layer.hash_table for layer in layers):
            raise InputError(
                "--pad-to: this router has no selection bias that can bar an expert, so padding would change the "
                f"logits; keep {padded} real experts instead."
            )
        if padded < kept or padded % self.groups:
            grouping = f", and a multiple of the {self.groups} routing groups" if self.groups > 1 else ""
            raise InputError(f"--pad-to {padded}: it must be at least the {kept} experts that are kept{grouping}.")

    def _removals(self, losses: Mapping[int, float]) -> dict[int, list[int]]:
        architecture = self._checkpoint.family.gguf
        return cheapest_removals(layer_kinds(self._checkpoint), losses, bool(architecture and architecture.periodic))

    def _sizes(self, total: int, tables: int, layer_at: Callable[[int], Layer], measure: Measure) -> Sizes:
        layers = [LayerSize.of(layer_at(index), measure, index in self.narrowable) for index in range(self.full.layers)]
        return Sizes(total, layers, self.full, self.removable, tables // self._checkpoint.config.vocab_size)

    def _check(self, axis: str, value: int) -> None:
        least = getattr(self.least, axis)
        full = getattr(self.full, axis)
        if axis == "experts" and not self.has_experts:
            raise InputError("--experts: this model is dense and has no experts; use --neurons, --layers or --keep.")
        if value > full:
            raise InputError(f"--{axis} {value}: the model has only {full}; keep that many or fewer.")
        if axis == "neurons" and value < full and (value % (step := self.width_step)):
            quantized = self._checkpoint.quantization.method
            why = "quantized neurons share scales, and go" if quantized else "transformers runs experts"
            raise InputError(
                f"--neurons {value}: {why} only at multiples of {step}; keep {max(step, value - value % step)}."
            )
        if axis == "experts" and value > least and value % self.groups:
            raise InputError(
                f"--experts {value} would unbalance the {self.groups} routing groups; "
                f"keep {value - value % self.groups} or {value + -value % self.groups}."
            )
        if value >= least:
            return
        if axis == "experts":
            active = self._checkpoint.active_experts
            why = f"each token uses {least}" if least == active else f"the router's groups need {least}"
            raise InputError(f"--experts {value}: {why} experts; keep at least {least}.")
        if axis == "layers" and (fixed := fixed_depth(self._checkpoint)):
            raise InputError(f"--layers: this model {fixed}, so none can go; cut another axis.")
        if axis == "layers" and least > 1:
            raise InputError(f"--layers {value}: both ends are protected; keep at least {least}, or lower --protect.")
        raise InputError(f"--{axis} {value}: nothing would be left; keep more.")


def cheapest_removals(kinds: Sequence[object], losses: Mapping[int, float], periodic: bool) -> dict[int, list[int]]:
    """Return, by count, the layers to remove for the least loss, of those that have one.

    A layer of each kind stays. If `periodic`, each place also keeps the kind that it had.
    """
    paths: list[tuple[float, list[int], frozenset[object]]] = [(0, [], frozenset())]  # with the kinds that they kept
    for index, kind in enumerate(kinds):
        fitting = (path for path in paths if not periodic or kinds[index - len(path[1])] == kind)
        longer = [(loss, removed, kept | {kind}) for loss, removed, kept in fitting]
        if index in losses:
            longer += [(loss + losses[index], [*removed, index], kept) for loss, removed, kept in paths]
        paths = list({(len(path[1]), path[2]): path for path in sorted(longer, reverse=True)}.values())
    return {len(removed): removed for _, removed, kept in paths if kept == set(kinds)}
