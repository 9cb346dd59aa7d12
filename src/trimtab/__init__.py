"""Shrink an open LLM to your own work, measure what it kept, and run it.

The names in `__all__` are the public interface. Only a function that needs torch imports it, when it is called.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from trimtab.commands.decisions.options import (
    DecideAskOptions,
    DecideEvalOptions,
    DeciderOptions,
    DecideTrainOptions,
    DeviceRowsOptions,
    DeviceRunOptions,
)
from trimtab.commands.decisions.results import (
    DecideAskResult,
    DecideEvalResult,
    DecideTrainResult,
    DeviceRowsResult,
    DeviceRunResult,
)
from trimtab.commands.features.options import (
    FeaturesAuditOptions,
    FeaturesCacheOptions,
    FeaturesProbeOptions,
    FeaturesTagOptions,
    FeaturesTrainOptions,
)
from trimtab.commands.features.results import (
    FeaturesAuditResult,
    FeaturesCacheResult,
    FeaturesProbeResult,
    FeaturesTagResult,
    FeaturesTrainResult,
)
from trimtab.commands.options import (
    BenchOptions,
    ChatOptions,
    ExportOptions,
    FitOptions,
    GateOptions,
    ObserveOptions,
    RunOptions,
    ServeOptions,
    ShrinkOptions,
    TuneOptions,
    VerifyOptions,
)
from trimtab.commands.results import (
    BenchResult,
    BundleResult,
    ChatResult,
    CutResult,
    ExportResult,
    FitResult,
    ObserveResult,
    PlanResult,
    RunResult,
    ServeResult,
    ShrinkResult,
    TuneResult,
    VerifyResult,
)
from trimtab.errors import InputError, needs_extra
from trimtab.parity.decisions import DecisionGateResult
from trimtab.parity.verdict import GateResult

if TYPE_CHECKING:
    from trimtab.features.cache import FeatureCache

__all__ = [
    "BenchOptions",
    "BenchResult",
    "BundleResult",
    "ChatOptions",
    "ChatResult",
    "CutResult",
    "DecideAskOptions",
    "DecideAskResult",
    "DecideEvalOptions",
    "DecideEvalResult",
    "DecideTrainOptions",
    "DecideTrainResult",
    "DeciderOptions",
    "DecisionGateResult",
    "DeviceRowsOptions",
    "DeviceRowsResult",
    "DeviceRunOptions",
    "DeviceRunResult",
    "ExportOptions",
    "ExportResult",
    "FeatureCache",
    "FeaturesAuditOptions",
    "FeaturesAuditResult",
    "FeaturesCacheOptions",
    "FeaturesCacheResult",
    "FeaturesProbeOptions",
    "FeaturesProbeResult",
    "FeaturesTagOptions",
    "FeaturesTagResult",
    "FeaturesTrainOptions",
    "FeaturesTrainResult",
    "FitOptions",
    "FitResult",
    "GateOptions",
    "GateResult",
    "InputError",
    "ObserveOptions",
    "ObserveResult",
    "PlanResult",
    "RunOptions",
    "RunResult",
    "ServeOptions",
    "ServeResult",
    "ShrinkOptions",
    "ShrinkResult",
    "TuneOptions",
    "TuneResult",
    "VerifyOptions",
    "VerifyResult",
    "bench",
    "chat",
    "decide_ask",
    "decide_eval",
    "decide_train",
    "device_rows",
    "device_run",
    "export",
    "features_audit",
    "features_cache",
    "features_probe",
    "features_tag",
    "features_train",
    "fit",
    "gate",
    "observe",
    "open_decider",
    "run",
    "serve",
    "shrink",
    "tune",
    "verify",
]


def __getattr__(name: str) -> type:
    if name != "FeatureCache":
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    from trimtab.features.cache import FeatureCache

    return FeatureCache


def shrink(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult:
    """Cut a model, repair it, measure it on held-out records, and publish it unless the gate fails.

    A dry run stops at the plan, and returns a `PlanResult`, as does every rank of a `torchrun` but the first. A cut
    with no data has no gate, and returns a `CutResult`.
    """
    from trimtab.commands.shrink import run

    return run(options)


def observe(options: ObserveOptions) -> ObserveResult:
    """Record what a model's experts, neurons and layers do on the data, for `shrink` to reuse."""
    from trimtab.commands.observe import run

    return run(options)


def gate(options: GateOptions) -> GateResult | DecisionGateResult:
    """Measure how far the candidate is from the original, on records that it was not calibrated on.

    Deciders are compared by their answers to requests, and give a `DecisionGateResult`.
    """
    from trimtab.commands.decisions import gate

    if gate.applies(options):
        return gate.run(options)
    from trimtab.commands.gate import run

    return run(options)


def export(options: ExportOptions) -> ExportResult:
    """Write a checkpoint as a GGUF, or a decider as a LiteRT bundle, which gives a `BundleResult`."""
    if options.to == "litert":
        with needs_extra("litert"):
            from trimtab.commands.decisions import export
        return export.run(options)
    from trimtab.commands.export import run

    return run(options)


def run(options: RunOptions, on_text: Callable[[str], object] = lambda text: None) -> RunResult:
    """Answer one prompt. `on_text` gets the answer piece by piece."""
    from trimtab.commands.run import run

    return run(options, on_text)


def chat(
    options: ChatOptions, turns: Iterable[str], on_text: Callable[[str], object] = lambda text: None
) -> ChatResult:
    """Answer each of the user's turns, which is taken once the last is answered. Ctrl-C ends only the answer."""
    from trimtab.commands.run import chat

    return chat(options, turns, on_text)


def fit(options: FitOptions) -> FitResult:
    """Estimate the memory and the speed of each quantization on this machine, without reading any weights."""
    from trimtab.commands.fit import run

    return run(options)


def bench(options: BenchOptions) -> BenchResult:
    """Measure prefill, decoding and peak memory."""
    from trimtab.commands.bench import run

    return run(options)


def tune(options: TuneOptions) -> TuneResult:
    """Find the fastest lossy setting of the engine within a KL budget, and store it in a copy of the GGUF."""
    from trimtab.commands.tune import run

    return run(options)


def serve(options: ServeOptions, on_ready: Callable[[str], object] | None = None) -> ServeResult:
    """Answer over HTTP until Ctrl-C. Or, given `on_ready`, call it with the URL, and serve until it returns."""
    from trimtab.commands.serve import run

    return run(options, on_ready)


def verify(options: VerifyOptions) -> VerifyResult:
    """Replay the answers that a server gave, and judge by their receipts whether this model wrote them."""
    from trimtab.commands.verify import run

    return run(options)


def features_train(options: FeaturesTrainOptions) -> FeaturesTrainResult:
    """Train a TopK SAE on each named layer's output, and save them in SAELens's format."""
    from trimtab.commands.features.train import run

    return run(options)


def features_cache(options: FeaturesCacheOptions) -> FeaturesCacheResult:
    """Store each token's strongest SAE features and its topic, for `FeatureCache.open`."""
    from trimtab.commands.features.cache import run

    return run(options)


def features_probe(options: FeaturesProbeOptions) -> FeaturesProbeResult:
    """Train a token-level topic classifier on a cache, and measure it against one on dense activations."""
    from trimtab.commands.features.probe import run

    return run(options)


def features_tag(options: FeaturesTagOptions) -> FeaturesTagResult:
    """Find a probe's topics in new text."""
    from trimtab.commands.features.tag import run

    return run(options)


def features_audit(options: FeaturesAuditOptions) -> FeaturesAuditResult:
    """Run two models through the same SAEs, and list the features that faded in the second."""
    from trimtab.commands.features.audit import run

    return run(options)


def decide_train(options: DecideTrainOptions) -> DecideTrainResult:
    """Train a pointer head and a LoRA, fit the temperature, and save the merged model with its head."""
    from trimtab.commands.decisions.train import run

    return run(options)


def decide_ask(options: DecideAskOptions) -> DecideAskResult:
    """Answer the requests in some files."""
    from trimtab.commands.decisions.ask import ask

    return ask(options)


def decide_eval(options: DecideEvalOptions) -> DecideEvalResult:
    """Measure a decider's accuracy and calibration on labelled requests."""
    from trimtab.commands.decisions.ask import evaluate

    return evaluate(options)


def device_rows(options: DeviceRowsOptions) -> DeviceRowsResult:
    """Cut the fixtures that a device runs, from the float32 checkpoint that the bundle was made from."""
    from trimtab.commands.decisions.rows import run

    return run(options)


def device_run(options: DeviceRunOptions) -> DeviceRunResult:
    """Run and time fixtures on this machine's CPU or GPU, and write the results that `gate` judges."""
    from trimtab.commands.decisions.running import run

    return run(options)


def open_decider(options: DeciderOptions) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Load a decider once. The function that is returned takes one request at a time, and gives its response."""
    from trimtab.commands.decisions.opening import open_decider

    return open_decider(options.decider, options.device, options.threads).answer
