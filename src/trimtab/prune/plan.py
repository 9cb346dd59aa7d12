"""What is to be cut, as plain data."""

from pydantic import BaseModel


class Axis(BaseModel):
    original: int
    kept: int
    score: str | None  # None where nothing is cut


class Trial(BaseModel):
    """A shape that the search really cut, and its KL on the choosing rows."""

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

    def describe(self) -> str:
        cuts = [f"{axis.kept:,} of {axis.original:,} {name}" for name, axis in self.cuts.items()]
        padding = f", padded with {self.padding_experts} that no token reaches" if self.padding_experts else ""
        share = self.parameters / self.parameters_original
        return (
            f"{', '.join(cuts) or 'Nothing cut'}{', repaired' if cuts and self.repair else ''}{padding}: "
            f"{self.parameters:,} of {self.parameters_original:,} parameters ({share:.1%})."
        )


UNMEASURED = "What it lost was not measured, because there was no data; `trimtab gate` measures it."
