"""What the user asks for and what is to be cut, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

UNMEASURED = "What it lost was not measured, because there was no data; `trimtab gate` measures it."


@dataclass(frozen=True)
class Target:
    """The user's target. Each field has the name and meaning of an option of `shrink`."""

    keep: str | None
    size: str | None
    max_kl: float | None
    layers: str | None
    experts: str | None
    neurons: str | None
    searches: bool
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


class Plan(BaseModel):
    layers: Axis
    experts: Axis | None  # None for a dense model
    neurons: Axis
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

    @property
    def cuts(self) -> dict[str, Axis]:
        axes = {"layers": self.layers, "experts": self.experts, "neurons": self.neurons}
        return {name: axis for name, axis in axes.items() if axis and axis.score}

    @property
    def changes_nothing(self) -> bool:
        return not (self.cuts or self.padding_experts)

    @property
    def share_kept(self) -> float:
        return self.parameters / self.parameters_original

    def describe(self) -> str:
        cuts = [f"{axis.kept:,} of {axis.original:,} {name}" for name, axis in self.cuts.items()]
        padding = f", padded with {self.padding_experts} that no token reaches" if self.padding_experts else ""
        return (
            f"{', '.join(cuts) or 'Nothing cut'}{', repaired' if cuts and self.repair else ''}{padding}: "
            f"{self.parameters:,} of {self.parameters_original:,} parameters ({self.share_kept:.1%})."
        )
