"""What the user asks for and what is to be cut, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

UNMEASURED = "What it lost was not measured, because there was no data; `trimtab gate` measures it."


class Effort(NamedTuple):
    tokens: float  # times the default count
    trials: int  # the most cuts that a search measures
    files: int  # the most that are made to find the smallest within a limit, once one of them is within it
    scales: int  # the stored scales on each side of the fitted one that rounding tries
    distillation: int = 0  # the tokens that a GGUF is then distilled on, in times the calibration's


EFFORTS = {"quick": Effort(0.25, 2, 2, 0), "normal": Effort(1, 4, 4, 1), "best": Effort(2, 8, 6, 2, 4)}


@dataclass(frozen=True)
class Target:
    """The user's target. Each field has the name and meaning of an option of `shrink`."""

    keep: str | None
    size: str | None
    max_kl: float | None
    layers: str | None
    experts: str | None
    neurons: str | None
    vocabulary: str | None
    searches: bool
    effort: str
    protect: str
    score: list[str]
    no_repair: bool
    balance_groups: bool
    pad_to: int | None
    keep_mtp: bool


class Shape(NamedTuple):
    """Every layer has the same counts, so that stock runtimes load the result."""

    layers: int
    experts: int  # 1 for a dense model
    neurons: int


class Axis(BaseModel):
    original: int
    kept: int
    score: str | None  # None where nothing is cut


class Trial(BaseModel):
    """The search cut the model to this shape, and measured its KL, in nats, on the validation rows."""

    layers: int
    experts: int
    neurons: int
    calibration_tokens: int
    kl: float


class FrontierPoint(BaseModel):
    """Holds the best cut for one size of GGUF."""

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
    def kept_layers(self) -> list[int]:
        return [index for index in range(self.layers.original) if index not in self.removed_layers]

    def stands_for(self, index: int) -> range:
        """Return a kept layer and the removed ones after it. The first also stands for those before it."""
        kept = self.kept_layers
        return range(
            0 if index == kept[0] else index, min([*(one for one in kept if one > index), self.layers.original])
        )

    @property
    def cuts(self) -> dict[str, Axis]:
        axes = {"layers": self.layers, "experts": self.experts, "neurons": self.neurons}
        return {name: axis for name, axis in axes.items() if axis and axis.score}

    @property
    def changes_nothing(self) -> bool:
        return not (self.cuts or self.padding_experts or self.vocabulary)

    @property
    def share_kept(self) -> float:
        return self.parameters / self.parameters_original

    def describe(self) -> str:
        cuts = [f"{axis.kept:,} of {axis.original:,} {name}" for name, axis in self.cuts.items()]
        cuts += [f"{self.vocabulary.kept:,} of {self.vocabulary.original:,} tokens"] if self.vocabulary else []
        padding = f", padded with {self.padding_experts} that no token reaches" if self.padding_experts else ""
        return (
            f"{', '.join(cuts) or 'Nothing cut'}{', repaired' if self.cuts and self.repair else ''}{padding}: "
            f"{self.parameters:,} of {self.parameters_original:,} parameters ({self.share_kept:.1%})."
        )
