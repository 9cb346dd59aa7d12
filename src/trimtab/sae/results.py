"""What the functions features `trimtab features` return."""

from collections.abc import Iterator

from pydantic import BaseModel

from trimtab.evaluate.features import Excerpt, FeatureAudit, Reconstruction
from trimtab.sae.manifest import CacheSummary


class FeaturesTrainResult(BaseModel):
    out: str
    tokens: int
    measured_on: str  # a split: validation, if there is one
    layers: list[Reconstruction]


class FeaturesCacheResult(CacheSummary):
    out: str


class TopicFeature(BaseModel):
    layer: int
    feature: int
    passages: list[Excerpt]


class Topic(BaseModel):
    tokens: int  # in the test records
    f1: float | None  # None if there are none
    dense_f1: float | None
    features: list[TopicFeature]


class FeaturesProbeResult(BaseModel):
    out: str = ""
    report: str = ""
    macro_f1: float
    dense_macro_f1: float
    topics: dict[str, Topic]

    def describe(self) -> str:
        return (
            f"Macro F1 on the test records' tokens: {self.macro_f1:.3f} from the features, and "
            f"{self.dense_macro_f1:.3f} from the same layers' dense activations."
        )


class Span(BaseModel):
    start: int  # in characters of its text
    end: int
    topic: str
    confidence: float  # the mean over its tokens


class Tagged(BaseModel):
    """A text, or one turn of a chat."""

    record: int
    role: str
    text: str
    spans: list[Span]

    def pieces(self) -> Iterator[tuple[str, Span | None]]:
        done = 0
        for span in self.spans:
            yield from ((self.text[done : span.start], None), (self.text[span.start : span.end], span))
            done = span.end
        yield self.text[done:], None


class FeaturesTagResult(BaseModel):
    topics: list[str]
    texts: list[Tagged]
    report: str | None = None


class FeaturesAuditResult(FeatureAudit):
    report: str | None = None
