"""What a candidate did to the features of an SAE, as plain data. `sae/audit.py` measures it."""

from typing import ClassVar

from pydantic import BaseModel


class Reconstruction(BaseModel):
    """Says how well one layer's SAE reconstructs the activations."""

    layer: int
    sae: str
    features: int
    explained_variance: float | None  # None if there was too little text to tell
    l0: float
    warning: str | None


class Excerpt(BaseModel):
    before: str
    token: str
    after: str
    value: float


class LostFeature(BaseModel):
    layer: int
    feature: int
    firings: int  # in the original
    kept: float  # the share of the original's values that the candidate has at the same tokens
    vanished: bool
    mostly_in: str | None  # the topic, or for the gate the domain, that has most of the firings
    passages: list[Excerpt]


class AuditedLayer(Reconstruction):
    candidate_layer: int | None  # None if the layer was removed, and the SAE reads a part of it
    judged: int = 0  # features that fired often enough
    faded: int = 0
    vanished: int = 0


class Share(BaseModel):
    judged: int
    lost: int


class FeatureAudit(BaseModel):
    lead: ClassVar[str] = (
        "These are leads, not proof of cause: a feature can fade harmlessly, and work can be lost with none fading."
    )

    tokens: int
    layers: list[AuditedLayer]
    topics: dict[str, Share]  # of the features that fire mostly there
    lost: list[LostFeature]  # those that lost the most value first

    def describe(self) -> str:
        judged = sum(layer.judged for layer in self.layers)
        vanished = sum(feature.vanished for feature in self.lost)
        return (
            f"Of {judged:,} features that fired often enough on {self.tokens:,} tokens, "
            f"{len(self.lost) - vanished:,} faded and {vanished:,} vanished."
        )
