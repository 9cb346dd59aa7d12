# The public interface. `__init__.py` reads these imports, and runs each when its name is first used.
from .commands.bench import BenchOptions, BenchResult, bench
from .commands.cache import CacheOptions, CacheResult, cache
from .commands.export import BundleResult, ExportOptions, ExportPlan, ExportResult, GatedExportResult, export
from .commands.fit import FitOptions, FitResult, fit
from .commands.gate import GateOptions, gate
from .commands.observe import ObserveOptions, ObserveResult, observe
from .commands.route import RouteOptions, route
from .commands.run import ChatOptions, ChatResult, RunOptions, RunResult, chat, run
from .commands.serve import ServeOptions, ServeResult, serve
from .commands.shrink import (
    CutResult,
    GgufPlanResult,
    GgufShrinkResult,
    PlanResult,
    ShrinkOptions,
    ShrinkResult,
    SizesResult,
    shrink,
)
from .commands.train import TrainingResult, TrainOptions, TrainResult, train
from .commands.tune import TuneOptions, TuneResult, tune
from .commands.verify import VerifyOptions, VerifyResult, verify
from .decider.api import decide_ask, decide_eval, decide_train, device_rows, device_run, open_decider
from .decider.options import (
    DecideAskOptions,
    DecideEvalOptions,
    DeciderOptions,
    DecideTrainOptions,
    DeviceRowsOptions,
    DeviceRunOptions,
)
from .decider.parity import DecisionGateResult
from .decider.results import (
    DecideAskResult,
    DecideEvalResult,
    DecideTrainResult,
    DeviceRowsResult,
    DeviceRunResult,
)
from .errors import InputError
from .evaluate.marking import mark
from .evaluate.result import GateResult
from .evaluate.verdict import InconclusiveResult
from .routing.result import RouteResult
from .sae.api import features_audit, features_cache, features_probe, features_tag, features_train
from .sae.cache import FeatureCache
from .sae.options import (
    FeaturesAuditOptions,
    FeaturesCacheOptions,
    FeaturesProbeOptions,
    FeaturesTagOptions,
    FeaturesTrainOptions,
)
from .sae.results import (
    FeaturesAuditResult,
    FeaturesCacheResult,
    FeaturesProbeResult,
    FeaturesTagResult,
    FeaturesTrainResult,
)

__all__ = [
    "BenchOptions",
    "BenchResult",
    "BundleResult",
    "CacheOptions",
    "CacheResult",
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
    "InconclusiveResult",
    "InputError",
    "ObserveOptions",
    "ObserveResult",
    "PlanResult",
    "RouteOptions",
    "RouteResult",
    "RunOptions",
    "RunResult",
    "ServeOptions",
    "ServeResult",
    "ShrinkOptions",
    "ShrinkResult",
    "SizesResult",
    "TrainOptions",
    "TrainResult",
    "TrainingResult",
    "TuneOptions",
    "TuneResult",
    "VerifyOptions",
    "VerifyResult",
    "bench",
    "cache",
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
    "mark",
    "observe",
    "open_decider",
    "route",
    "run",
    "serve",
    "shrink",
    "train",
    "tune",
    "verify",
]
