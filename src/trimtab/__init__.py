"""Shrink an open LLM to your own work, measure what it kept, and run it.

The names in `__all__` are the public interface. Only a function that needs torch imports it, when it is called.
"""

from typing import TYPE_CHECKING

from trimtab.commands.bench import BenchOptions, BenchResult, bench
from trimtab.commands.export import BundleResult, ExportOptions, ExportPlan, ExportResult, GatedExportResult, export
from trimtab.commands.fit import FitOptions, FitResult, fit
from trimtab.commands.gate import GateOptions, gate
from trimtab.commands.observe import ObserveOptions, ObserveResult, observe
from trimtab.commands.run import ChatOptions, ChatResult, RunOptions, RunResult, chat, run
from trimtab.commands.serve import ServeOptions, ServeResult, serve
from trimtab.commands.shrink import (
    CutResult,
    GgufPlanResult,
    GgufShrinkResult,
    PlanResult,
    ShrinkOptions,
    ShrinkResult,
    shrink,
)
from trimtab.commands.tune import TuneOptions, TuneResult, tune
from trimtab.commands.verify import VerifyOptions, VerifyResult, verify
from trimtab.decider.api import decide_ask, decide_eval, decide_train, device_rows, device_run, open_decider
from trimtab.decider.options import (
    DecideAskOptions,
    DecideEvalOptions,
    DeciderOptions,
    DecideTrainOptions,
    DeviceRowsOptions,
    DeviceRunOptions,
)
from trimtab.decider.parity import DecisionGateResult
from trimtab.decider.results import (
    DecideAskResult,
    DecideEvalResult,
    DecideTrainResult,
    DeviceRowsResult,
    DeviceRunResult,
)
from trimtab.errors import InputError
from trimtab.evaluate.verdict import GateResult
from trimtab.sae.api import features_audit, features_cache, features_probe, features_tag, features_train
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

if TYPE_CHECKING:
    from trimtab.sae.cache import FeatureCache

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
    "ExportPlan",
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
    "GatedExportResult",
    "GgufPlanResult",
    "GgufShrinkResult",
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
    from trimtab.sae.cache import FeatureCache

    return FeatureCache
