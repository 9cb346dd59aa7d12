"""What is to be pruned, as plain data."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

UNMEASURED = "What it lost was not measured, because there was no data; `trimtab gate` measures it."


class Shape(NamedTuple):
    """Every layer has the same counts, so that standard runtimes load the result."""

    layers: int
    experts: int  # 1 for a dense model
    neurons: int


Choices = dict[str, Sequence[int]]  # each axis's possible counts, in ascending order


def largest(choices: Choices) -> Shape:
    return Shape(**{axis: counts[-1] for axis, counts in choices.items()})


def smallest(choices: Choices) -> Shape:
    return Shape(**{axis: counts[0] for axis, counts in choices.items()})


class Axis(BaseModel):
    original: int
    kept: int
    score: str | None  # None where nothing is pruned


class Trial(BaseModel):
    """The search pruned the model to this shape, and measured its KL, in nats, on the validation rows."""

    layers: int
    experts: int
    neurons: int
    calibration_tokens: int
    kl: float


class FrontierPoint(BaseModel):
    """The best shape for one size of GGUF."""

    bytes: int
    kl: float
    estimated: bool  # or else a file was made and measured
    chosen: bool = False
    layers: int
    experts: int
    neurons: int
    vocabulary: int


class Plan(BaseModel):
    layers: Axis
    experts: Axis | None  # None for a dense model
    neurons: Axis
    vocabulary: Axis | None = None  # None where all of it stays
    removed_layers: list[int]
    padding_experts: int = 0  # in each layer, besides those kept
    keeps_mtp: bool = False  # whether the model will have a multi-token prediction head
    repair: bool
    parameters_original: int
    parameters: int
    trials: list[Trial] = []

    @property
    def shape(self) -> Shape:
        return Shape(self.layers.kept, self.experts.kept if self.experts else 1, self.neurons.kept)

    @property
    def kept_layers(self) -> list[int]:
        return [index for index in range(self.layers.original) if index not in self.removed_layers]

    def stands_for(self, index: int) -> range:
        """Return a kept layer and the removed ones after it. The first also stands for those before it."""
        kept = self.kept_layers
        start = 0 if index == kept[0] else index
        stop = min((later for later in kept if later > index), default=self.layers.original)
        return range(start, stop)

    @property
    def cuts(self) -> dict[str, Axis]:
        """The axes that are pruned."""
        axes = {"layers": self.layers, "experts": self.experts, "neurons": self.neurons}
        return {name: axis for name, axis in axes.items() if axis and axis.score}

    @property
    def changes_nothing(self) -> bool:
        return not (self.cuts or self.padding_experts or self.vocabulary)

    @property
    def share_kept(self) -> float:
        return self.parameters / self.parameters_original

    def describe(self) -> str:
        parts = [f"{axis.kept:,} of {axis.original:,} {name}" for name, axis in self.cuts.items()]
        if self.vocabulary:
            parts.append(f"{self.vocabulary.kept:,} of {self.vocabulary.original:,} tokens")
        if not parts:
            parts.append("Nothing pruned")
        if self.cuts and self.repair:
            parts.append("repaired")
        if self.padding_experts:
            parts.append(f"padded with {self.padding_experts} that no token reaches")
        parameters = f"{self.parameters:,} of {self.parameters_original:,} parameters ({self.share_kept:.1%})"
        return f"{', '.join(parts)}: {parameters}."
