"""The shapes that a model can be pruned to."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from trimtab.errors import InputError
from trimtab.formats.safetensors.config import fixed_depth, layer_kinds
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import deepstack_layers
from trimtab.prune.plan import Choices, Shape

WIDTH_STEP = 32  # the block size of the common quantized formats
EXPERT_WIDTH_STEP = 8  # torch's grouped matrix product, which transformers runs experts with, needs 16-byte rows
ROUND_WIDTH = 256  # the block size of llama.cpp's K and IQ types


def fuses_router(experts: int) -> bool:
    """Say whether llama.cpp routes so many experts in one CUDA kernel, which is worth 2 to 7% of its speed."""
    return experts.bit_count() == 1 or experts in (288, 384, 576)


class SearchSpace:
    """A model's full shape and its limits follow from its config alone, unless it is quantized."""

    def __init__(self, checkpoint: Checkpoint, protected: int, format_step: int = 1, periodic: bool = False) -> None:
        """The output's format takes widths at multiples of `format_step`, and may need a `periodic` order of layers."""
        self._checkpoint = checkpoint
        self._format_step = format_step
        self._periodic = periodic or bool(checkpoint.family.gguf and checkpoint.family.gguf.periodic)
        config = checkpoint.config
        depth = len(checkpoint.layers)
        routed = [index for index in range(depth) if checkpoint.has_experts(index)]
        self.has_experts = bool(routed)
        # Dense layers among routed ones have a width key of their own, and keep that width.
        self.narrowable = routed or [index for index in range(depth) if checkpoint.meta_layer(index).mlps]
        if not self.narrowable:
            raise InputError(f"{checkpoint.source.name} has no MLP, and such a model is not supported.")
        last = protected
        if hasattr(config, "num_kv_shared_layers"):  # Gemma 4 must end with a global layer
            last = max(last, 1)
        deepstack = deepstack_layers(checkpoint.skeleton)  # an image's features are added between the first layers
        first = max(protected, deepstack + 1) if deepstack else protected
        self.removable = range(0) if fixed_depth(checkpoint) else range(first, depth - last)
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
        """Return the depths that a pruned model can have and still run in llama.cpp."""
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
        return math.lcm(
            step, self._format_step, *(mlp.step for layer in layers for mlp in (layer.mlps[0], *layer.shared))
        )

    def choices(self, named: dict[str, int], others_are_free: bool) -> Choices:
        """Return each axis's counts: the named one, or else all that a search may try, or else the full one."""
        for axis, count in named.items():
            self._check(axis, count)
        choices: Choices = {axis: [count] for axis, count in self.full._asdict().items()}
        if others_are_free:
            step = math.lcm(WIDTH_STEP, self.width_step)
            choices["layers"] = self.depths
            choices["experts"] = range(self.least.experts, self.full.experts + 1, self.groups)
            choices["neurons"] = [*range(step, self.full.neurons, step), self.full.neurons]
        return choices | {axis: [count] for axis, count in named.items()}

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
        return cheapest_removals(layer_kinds(self._checkpoint, self._periodic), losses, self._periodic)

    def _check(self, axis: str, value: int) -> None:
        least = getattr(self.least, axis)
        full = getattr(self.full, axis)
        if axis == "experts" and not self.has_experts:
            raise InputError("--experts: this model is dense and has no experts; use --neurons, --layers or --keep.")
        if value > full:
            raise InputError(f"--{axis} {value}: the model has only {full}; keep that many or fewer.")
        if axis == "neurons" and value < full and value % self.width_step:
            step = self.width_step
            quantized = self._checkpoint.quantization.method
            why = "quantized neurons share scales, and go" if quantized else "transformers runs experts"
            if step == self._format_step:
                why = "the runtime's kernels take widths"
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
        fixed = fixed_depth(self._checkpoint)
        if axis == "layers" and fixed:
            raise InputError(f"--layers: this model {fixed}, so none can go; prune another axis.")
        if axis == "layers" and least > 1:
            raise InputError(f"--layers {value}: both ends are protected; keep at least {least}, or lower --protect.")
        raise InputError(f"--{axis} {value}: nothing would be left; keep more.")


class _Removal(NamedTuple):
    loss: float
    layers: list[int]
    kinds_kept: frozenset[object]


def cheapest_removals(kinds: Sequence[object], losses: Mapping[int, float], periodic: bool) -> dict[int, list[int]]:
    """Return, by count, the layers to remove for the least loss, of those that have one.

    A layer of each kind stays. If `periodic`, each place also keeps the kind that it had.
    """
    paths = [_Removal(0, [], frozenset())]
    for index, kind in enumerate(kinds):
        longer = []
        for loss, removed, kinds_kept in paths:
            if not periodic or kinds[index - len(removed)] == kind:
                longer.append(_Removal(loss, removed, kinds_kept | {kind}))
            if index in losses:
                longer.append(_Removal(loss + losses[index], [*removed, index], kinds_kept))
        # Of the paths that removed as many layers and kept the same kinds, the cheapest comes last and stays.
        cheapest = {(len(path.layers), path.kinds_kept): path for path in sorted(longer, reverse=True)}
        paths = list(cheapest.values())
    return {len(path.layers): path.layers for path in paths if path.kinds_kept == set(kinds)}
