"""The public functions behind `trimtab features`. Each imports torch only when it is called."""

from trimtab.sae.options import (
    FeaturesAuditOptions,
    FeaturesCacheOptions,
    FeaturesProbeOptions,
    FeaturesTagOptions,
    FeaturesTrainOptions,
)
from trimtab.sae.results import (
    FeaturesAuditResult,
    FeaturesCacheResult,
    FeaturesProbeResult,
    FeaturesTagResult,
    FeaturesTrainResult,
)


def features_train(options: FeaturesTrainOptions) -> FeaturesTrainResult:
    """Train a TopK SAE on each named layer's output, and save them in SAELens's format."""
    from trimtab.sae.commands.train import run

    return run(options)


def features_cache(options: FeaturesCacheOptions) -> FeaturesCacheResult:
    """Store each token's strongest SAE features and its topic, for `FeatureCache.open`."""
    from trimtab.sae.commands.cache import run

    return run(options)


def features_probe(options: FeaturesProbeOptions) -> FeaturesProbeResult:
    """Train a token-level topic classifier on a cache, and measure it against one on dense activations."""
    from trimtab.sae.commands.probe import run

    return run(options)


def features_tag(options: FeaturesTagOptions) -> FeaturesTagResult:
    """Find a probe's topics in new text."""
    from trimtab.sae.commands.tag import run

    return run(options)


def features_audit(options: FeaturesAuditOptions) -> FeaturesAuditResult:
    """Run two models through the same SAEs, and list the features that faded in the second."""
    from trimtab.sae.commands.audit import run

    return run(options)
