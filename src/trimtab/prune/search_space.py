"""The shapes that a model can be cut to."""

import math
from collections.abc import Sequence
from functools import cached_property

from trimtab.checkpoint.config import fixed_depth
from trimtab.checkpoint.reader import Checkpoint
from trimtab.errors import InputError
from trimtab.prune.sizes import LayerSize, Shape, Sizes, in_bytes, in_parameters

WIDTH_STEP = 32  # the block size of the common quantized formats
EXPERT_WIDTH_STEP = 8  # torch's grouped matrix product, which transformers runs experts with, needs 16-byte rows


class SearchSpace:
    """A model's full shape and its limits. Unless it is quantized, they follow from its config alone."""

    def __init__(self, checkpoint: Checkpoint, protected: int) -> None:
        self._checkpoint, config, depth = checkpoint, checkpoint.config, len(checkpoint.layers)
        routed = [index for index in range(depth) if checkpoint.has_experts(index)]
        self.has_experts = bool(routed)
        # Dense layers among routed ones have a width key of their own, and keep that width.
        self.narrowable = routed or list(range(depth))
        self.removable = range(0) if fixed_depth(checkpoint) else range(protected, depth - protected)
        mlps = checkpoint.meta_layer(self.narrowable[0]).mlps
        self.full = Shape(depth, len(mlps), mlps[0].width)

        # A grouped router first picks `topk_group` groups. With a selection bias, it ranks each by its best two.
        router = (
            checkpoint.layers[routed[0]].get_submodule(checkpoint.family.mlp).get_submodule(checkpoint.family.router)
            if routed
            else None
        )
        grouped = getattr(router, "num_group", None) and getattr(router, "topk_method", None) != "greedy"
        self.groups: int = config.n_group if grouped else 1
        fewest = config.num_experts_per_tok if routed else 1
        if grouped:
            fewest = self.groups * max(
                math.ceil(fewest / config.topk_group), 2 if checkpoint.family.selection_bias else 1
            )
        self.least = Shape(max(1, depth - len(self.removable)), fewest, 1)

    @cached_property
    def width_step(self) -> int:
        checkpoint, step = self._checkpoint, EXPERT_WIDTH_STEP if self.has_experts else 1
        layers = map(checkpoint.layer, self.narrowable if checkpoint.quantization.method else ())
        return math.lcm(step, *(mlp.step for layer in layers for mlp in (layer.mlps[0], *layer.shared)))

    @cached_property
    def parameters(self) -> Sizes:
        checkpoint, indices = self._checkpoint, range(self.full.layers)
        layers = [
            LayerSize.of(checkpoint.meta_layer(index), in_parameters, index in self.narrowable) for index in indices
        ]
        return Sizes(checkpoint.parameters, layers, self.full, self.removable)

    def bytes(self, with_drafts: bool) -> Sizes:
        """A ceiling: scales and a draft head count at their full width."""
        checkpoint, indices = self._checkpoint, range(self.full.layers)
        layers = [LayerSize.of(checkpoint.layer(index), in_bytes, index in self.narrowable) for index in indices]
        total = sum(file.stat().st_size for file in checkpoint.source.weight_files)
        drafts = sum(weight.nbytes for prefix in checkpoint.drafts for weight in checkpoint.block(prefix).all_weights)
        return Sizes(total if with_drafts else total - drafts, layers, self.full, self.removable)

    def choices(self, named: dict[str, int]) -> dict[str, Sequence[int]]:
        """Each axis's possible values in ascending order: the named one, or else all that are automatic."""
        for axis, value in named.items():
            self._check(axis, value)
        step = math.lcm(WIDTH_STEP, self.width_step)
        automatic: dict[str, Sequence[int]] = {
            "layers": range(self.least.layers, self.full.layers + 1),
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
            grouping = f", and a multiple of the {self.groups} routing groups" * (self.groups > 1)
            raise InputError(f"--pad-to {padded}: it must be at least the {kept} experts that are kept{grouping}.")

    def _check(self, axis: str, value: int) -> None:
        least, full = getattr(self.least, axis), getattr(self.full, axis)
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
            active = self._checkpoint.config.num_experts_per_tok
            why = f"each token uses {least}" if least == active else f"the router's groups need {least}"
            raise InputError(f"--experts {value}: {why} experts; keep at least {least}.")
        if axis == "layers" and (fixed := fixed_depth(self._checkpoint)):
            raise InputError(f"--layers: this model {fixed}, so none can go; cut another axis.")
        if axis == "layers" and least > 1:
            raise InputError(f"--layers {value}: both ends are protected; keep at least {least}, or lower --protect.")
        raise InputError(f"--{axis} {value}: nothing would be left; keep more.")
