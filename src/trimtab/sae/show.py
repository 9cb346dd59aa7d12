"""Shows the results of `trimtab features` in a terminal."""

from collections.abc import Sequence

from pydantic import BaseModel
from rich.table import Table
from rich.text import Text

from trimtab.evaluate.features import Excerpt, FeatureAudit, Reconstruction
from trimtab.sae import results
from trimtab.system.tables import Line, new_table
from trimtab.system.terminal import printable

COLOURS = ("blue", "green", "magenta", "yellow", "cyan", "red")
SHOWN_LOST = 10
SHOWN_FEATURES = 3
SHOWN_CHARACTERS = 40


def feature_lines(result: BaseModel) -> list[Line]:
    """Return the lines that show a result, or none if it is another command's."""
    if isinstance(result, results.FeaturesTrainResult):
        measured = f"Trained on {result.tokens:,} tokens, and measured on the {result.measured_on} records."
        return [_fits(result.layers), measured, f"SAEs: {result.out}"]
    if isinstance(result, results.FeaturesCacheResult):
        return [
            _fits(result.layers),
            f"{result.tokens:,} tokens of {result.records:,} records, in {result.columns:,} columns.",
            f"--top-k lost {result.lost_to_top_k:.1%} of the firings ({result.value_lost_to_top_k:.1%} of their sum), "
            f"and the choice of columns {result.lost_to_cap:.1%} ({result.value_lost_to_cap:.1%}).",
            f"Cache: {result.out}",
        ]
    if isinstance(result, results.FeaturesProbeResult):
        return [_topics(result), result.describe(), f"Probe: {result.out}", f"Report: {result.report}"]
    if isinstance(result, results.FeaturesTagResult):
        return [*(_tagged(tagged, result.topics) for tagged in result.texts), *_report(result.report)]
    if isinstance(result, results.FeaturesAuditResult):
        return [*audit_lines(result), *_report(result.report)]
    return []


def audit_lines(audit: FeatureAudit) -> list[Line]:
    if not audit.lost:
        return [audit.describe()]
    table = new_table("Layer", "Feature", "Firings", "Kept", "Mostly in", "Where it fired")
    for feature in audit.lost[:SHOWN_LOST]:
        figures = feature.layer, feature.feature, feature.firings, f"{feature.kept:.0%}"
        table.add_row(*map(str, figures), Text(printable(feature.mostly_in or "")), _excerpt(feature.passages[0]))
    return [table, audit.describe(), audit.lead]


def _report(path: str | None) -> list[str]:
    return [f"Report: {path}"] if path else []


def _fits(fits: Sequence[Reconstruction]) -> Table:
    table = new_table("Layer", "Features", "Explained variance", "L0")
    for fit in fits:
        explained = "unknown" if fit.explained_variance is None else f"{fit.explained_variance:.1%}"
        table.add_row(str(fit.layer), f"{fit.features:,}", explained, f"{fit.l0:.1f}")
    return table


def _topics(result: results.FeaturesProbeResult) -> Table:
    table = new_table("Topic", "Tokens", "F1", "Dense F1", "Layer/feature, and where it fired")
    for name, topic in result.topics.items():
        scores = ("none" if f1 is None else f"{f1:.3f}" for f1 in (topic.f1, topic.dense_f1))
        features = (
            Text(f"{feature.layer}/{feature.feature} ") + _excerpt(feature.passages[0]) for feature in topic.features
        )
        table.add_row(Text(printable(name)), str(topic.tokens), *scores, Text("\n").join([*features][:SHOWN_FEATURES]))
    return table


def _excerpt(excerpt: Excerpt) -> Text:
    before = printable(excerpt.before[-SHOWN_CHARACTERS:].replace("\n", " "))
    token = printable(excerpt.token.replace("\n", " "))
    return Text.assemble(before, (f"«{token}»", "bold"))


def _tagged(tagged: results.Tagged, topics: list[str]) -> Text:
    """Colour the spans, and spell out their tags so that a log shows them too."""
    line = Text()
    for text, span in tagged.pieces():
        style = COLOURS[topics.index(span.topic) % len(COLOURS)] if span else ""
        line.append(printable(f"<{span.topic}>{text}</{span.topic}>" if span else text), style)
    return line
