"""The lossy techniques as plain data: which work to skip at generated positions, and what was measured of that."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

PROJECTIONS = ("qkv", "out", "gate_up", "down")  # in the core's order
LEVELS = [step / 20 for step in range(1, 20)]  # of sparsity, at which thresholds are kept
# The usual settings of the head.
SHORTLIST = 1024
HEAD_SPARSITY = 0.6

KVType = Literal["f16", "int8"]
Strategy = Literal["static", "calibrated", "adaptive"]
Sparsity = Annotated[float, Field(ge=0, le=LEVELS[-1])]
Magnitude = Annotated[float, Field(ge=0, le=3e38)]
Quantiles = Annotated[list[Magnitude], Field(min_length=len(LEVELS), max_length=len(LEVELS))]


class Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class LossyConfig(Data):
    """The defaults give the exact model. Results, receipts and tunings store it under the key `setting`.

    Sparsity zeroes a projection's smallest inputs, as in TEAL (Liu et al., 2024).
    """

    qkv_sparsity: Sparsity = 0
    out_sparsity: Sparsity = 0
    gate_up_sparsity: Sparsity = 0
    down_sparsity: Sparsity = 0
    skip_layers: Strategy | None = None
    most_skipped: int = Field(default=0, ge=0)  # layers, by one token
    skip_experts: float = Field(default=0, ge=0, le=1)  # those with less than this share of a token's gates
    shortlist: int = Field(default=0, ge=0)  # tokens that are scored exactly
    head_sparsity: Sparsity = 0  # of the final state, when all tokens are scored cheaply

    @property
    def sparsities(self) -> list[float]:
        return [getattr(self, f"{name}_sparsity") for name in PROJECTIONS]

    @property
    def is_sparse(self) -> bool:
        return any(self.sparsities) or bool(self.head_sparsity)

    @property
    def needs_losses(self) -> bool:
        return self.skip_layers in ("calibrated", "adaptive")

    def __or__(self, other: "LossyConfig") -> "LossyConfig":
        """Return a copy with every field that `other` was given."""
        return self.model_copy(update=other.model_dump(exclude_unset=True))

    def describe(self) -> str:
        parts = [
            f"{name} {share:.0%} sparse" for name, share in zip(PROJECTIONS, self.sparsities, strict=True) if share
        ]
        if self.skip_layers:
            layers = "layers" if self.most_skipped > 1 else "layer"
            parts.append(f"{self.skip_layers} skipping of {self.most_skipped} {layers}")
        if self.skip_experts:
            parts.append(f"no experts under {self.skip_experts:.1%}")
        if self.shortlist:
            parts.append(f"a shortlist of {self.shortlist:,} from a head {self.head_sparsity:.0%} sparse")
        return ", ".join(parts) or "exact"


class LayerCalibration(Data):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    # [projection][level]: the magnitude under which that share of the projection's inputs lie.
    thresholds: list[Quantiles] = Field(min_length=len(PROJECTIONS), max_length=len(PROJECTIONS))
    # The median of |what the previous layer's MLP added| / |the residual stream|. The alias is the stored key.
    update_ratio: Magnitude = Field(validation_alias="stir", serialization_alias="stir")
    loss: float | None = None  # the KL of skipping this layer alone, if that was measured


class LayerWork(BaseModel):
    """What a layer was measured to do at generated positions."""

    sparsity: dict[str, float]  # for each projection, the share of its inputs whose weights were not needed
    skipped: float  # the share of the tokens
    experts: float  # the mean, over the tokens that ran it


class TuningTrial(BaseModel):
    """A config, measured against the exact model."""

    technique: str  # or "mix", or "held out"
    setting: LossyConfig
    kl: float
    top1: float
    speedup: float
