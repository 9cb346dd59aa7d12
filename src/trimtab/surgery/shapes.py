"""The sizes that a model can be cut to."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from trimtab.checkpoint.reader import Checkpoint
from trimtab.errors import InputError
from trimtab.surgery.mlp import Mlp

WIDTH_STEP = 32  # the block size of the common quantized formats
EXPERT_WIDTH_STEP = 8  # torch's grouped matrix product, which transformers runs experts with, needs 16-byte rows


class Shape(NamedTuple):
    """The same in every layer, so that stock runtimes load the result."""

    layers: int
    experts: int  # 1 for a dense model
    neurons: int


class Anatomy:
    """A model's full shape, its limits, and what any smaller shape would weigh."""

    def __init__(self, checkpoint: Checkpoint, protected: int) -> None:
        depth = len(checkpoint.layers)
        self.parameters = checkpoint.parameters
        routed = [index for index in range(depth) if checkpoint.has_experts(index)]
        self.has_experts = bool(routed)
        self.width_step = EXPERT_WIDTH_STEP if routed else 1
        # Dense layers among routed ones have a width key of their own, and keep that width.
        self.narrowable = routed or list(range(depth))
        # Where attention is scaled by the layer's number, renumbering would change every later layer.
        self.numbered = bool(getattr(checkpoint.config, "scale_attn_by_inverse_layer_idx", False))
        self.removable = range(0) if self.numbered else range(protected, depth - protected)

        sample = checkpoint.layers[self.narrowable[0]]
        mlp = Mlp.of(sample, sample.state_dict(), checkpoint.family)
        experts, parts, width, hidden = mlp.up.shape
        self.full = Shape(depth, experts, width)
        self.least = Shape(
            max(1, depth - len(self.removable)), checkpoint.config.num_experts_per_tok if routed else 1, 1
        )
        self._per_neuron = (parts + 1) * hidden + (0 if mlp.up_bias is None else parts)
        self._per_router_row = hidden if routed else 0
        self._per_layer = [sum(weight.numel() for weight in layer.parameters()) for layer in checkpoint.layers]

    def count(self, shape: Shape, removed: Collection[int] | None = None) -> int:
        """The parameters of a shape. Until the `removed` layers are known, the most that it could have."""
        saved = self._mlp_count(self.full) - self._mlp_count(shape)
        sizes = [size - saved * (index in self.narrowable) for index, size in enumerate(self._per_layer)]
        if removed is None:
            removed = sorted(self.removable, key=sizes.__getitem__)[: self.full.layers - shape.layers]
        return self.parameters - sum(self._per_layer) + sum(sizes) - sum(sizes[index] for index in removed)

    def choices(self, named: dict[str, int]) -> dict[str, Sequence[int]]:
        """Each axis's possible values in ascending order: the named one, or else all that are automatic."""
        for axis, value in named.items():
            self._check(axis, value)
        automatic: dict[str, Sequence[int]] = {
            "layers": range(self.least.layers, self.full.layers + 1),
            "experts": range(self.least.experts, self.full.experts + 1),
            "neurons": [*range(WIDTH_STEP, self.full.neurons, WIDTH_STEP), self.full.neurons],
        }
        return automatic | {axis: [value] for axis, value in named.items()}

    def _mlp_count(self, shape: Shape) -> int:
        return shape.experts * (shape.neurons * self._per_neuron + self._per_router_row)

    def _check(self, axis: str, value: int) -> None:
        least, full = getattr(self.least, axis), getattr(self.full, axis)
        if axis == "experts" and not self.has_experts:
            raise InputError("--experts: this model is dense and has no experts; use --neurons, --layers or --keep.")
        if value > full:
            raise InputError(f"--{axis} {value}: the model has only {full}; keep that many or fewer.")
        if axis == "neurons" and value < full and (value % (step := self.width_step)):
            raise InputError(
                f"--neurons {value}: transformers runs experts only at multiples of {step}; "
                f"keep {max(step, value - value % step)}."
            )
        if value >= least:
            return
        if axis == "experts":
            raise InputError(f"--experts {value}: each token uses {least} experts; keep at least {least}.")
        if axis == "layers" and self.numbered:
            raise InputError("--layers: this model scales attention by layer number, so none can go; use --neurons.")
        if axis == "layers" and least > 1:
            raise InputError(f"--layers {value}: both ends are protected; keep at least {least}, or lower --protect.")
        raise InputError(f"--{axis} {value}: nothing would be left; keep more.")


def between(start: Shape, end: Shape, share: float, choices: dict[str, Sequence[int]]) -> Shape:
    """The possible shape nearest to the point `share` of the way from `start` to `end`."""
    ideal = (first + share * (last - first) for first, last in zip(start, end, strict=True))
    return Shape(*(_nearest(choices[axis], value) for axis, value in zip(Shape._fields, ideal, strict=True)))


def _nearest(values: Sequence[int], ideal: float) -> int:
    return min(values, key=lambda value: abs(value - ideal))
