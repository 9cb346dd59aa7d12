"""What the pipeline is asked to do and what it hands back, as plain data. Commands translate their options to these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trimtab.data.calibration import Calibration
from trimtab.data.files import DataFormat
from trimtab.evaluate.criteria import Criteria
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import Published
from trimtab.formats.gguf.presets import Preset
from trimtab.prune.plan import FrontierPoint, Plan
from trimtab.values import Scheme

OutputFormat = Literal["gguf", "checkpoint", "compressed-tensors", "mlx"]


class Effort(NamedTuple):
    name: str
    tokens: float  # times the default calibration budget
    trials: int  # the most shapes that a search measures
    pruning_margin: float  # of the KL of quantizing alone, that a pruned one must promise to get under
    attempts: int  # the most models that a search for a limit judges, once one of them is within it
    scale_reach: int  # the stored scales on each side of the fitted one that GPTQ tries
    # The rest is for a model that is quantized.
    output_side: tuple[str, ...] = ("cpu",)  # where errors pass between rows too, which multiplies a GPU's launches
    general_share: float = 0  # of the text, that the original writes about anything
    distillation: int = 0  # the tokens that the file is then distilled on, in times the calibration's


EFFORTS = {
    "quick": Effort("quick", tokens=0.25, trials=2, pruning_margin=0.7, attempts=2, scale_reach=0),
    "normal": Effort("normal", tokens=1, trials=4, pruning_margin=0.7, attempts=4, scale_reach=1),
    "best": Effort(
        "best",
        tokens=4,
        trials=8,
        pruning_margin=0.9,
        attempts=6,
        scale_reach=2,
        output_side=("cpu", "cuda"),
        general_share=1 / 8,
        distillation=2,
    ),
}


@dataclass(frozen=True)
class Data:
    files: Sequence[str]
    holdout: Sequence[str]
    format: DataFormat
    tokens: int | None  # the calibration budget, if the user gave one
    calibration: Calibration | None = None  # sequences that the caller made, in place of `files`


@dataclass(frozen=True)
class Goal:
    """At most one field is set. With none, the model gets just the shape that `Pruning` names."""

    size: str | None = None
    keep: str | None = None  # of the parameters
    bits: float | None = None  # for each weight
    preset: Preset | None = None
    within_limits: bool = False  # the smallest model that passes the gate
    memory: str | None = None  # that a GGUF may take when it runs with `Job.context` tokens

    @property
    def needs_search(self) -> bool:
        return bool(self.size or self.keep or self.bits or self.memory or self.within_limits)


@dataclass(frozen=True)
class Pruning:
    """The fields are the flags of `shrink`. A search may prune the axes that are None, but for the vocabulary."""

    layers: str | None = None
    experts: str | None = None
    neurons: str | None = None
    vocabulary: str | None = None
    searches: bool = True  # or else every axis that is None stays whole
    protect: str = "0"
    scores: Sequence[str] = ()
    repair: bool = True
    balance_groups: bool = False
    pad_to: int | None = None
    keep_mtp: bool = False
    observations: Path | None = None
    reference: str | None = None


@dataclass(frozen=True)
class Job:
    model: str
    format: OutputFormat
    goal: Goal
    pruning: Pruning | None  # None keeps the model whole
    data: Data
    criteria: Criteria  # of the gate
    device: str
    state_memory: str | None
    out: Path | None  # None for a dry run
    effort: Effort = EFFORTS["normal"]
    scheme: Scheme | None = None  # of compressed-tensors, in place of a mix
    q2_0: bool = False  # whether a GGUF may have that type
    keeps_draft: bool = True  # whether it has the multi-token prediction head
    keeps_vision: bool = True  # whether it gets an mmproj
    context: int | None = None  # that it is to run with
    sizes: Sequence[str] = ()  # where there are several: each gets a GGUF, and `goal` has the largest
    fellow_sizes: Sequence[str] = ()  # in the job for one of those, all whose files share its work folder
    gate_tokens: int | None = None  # to score. By default a share of the calibration budget
    force: bool = False
    quotes_records: bool = False  # in the report
    metadata: Mapping[str, Any] = field(default_factory=dict)  # a GGUF's further keys, or a checkpoint's settings

    def by_size(self) -> list["Job"]:
        """Return a job for each file. Several are named like `small-3GB.gguf`."""
        jobs = []
        for size in self.sizes:
            out = self.out and self.out.with_stem(f"{self.out.stem}-{size.replace(' ', '')}")
            jobs.append(replace(self, goal=replace(self.goal, size=size), out=out, sizes=(), fellow_sizes=self.sizes))
        return jobs or [self]


@dataclass(frozen=True)
class Recipe:
    """All that decides the output."""

    plan: Plan
    tokens: list[int] | None  # the ids that stay, where the vocabulary is trimmed
    # These are known beforehand only for a model that is quantized.
    types: dict[str, str] = field(default_factory=dict)
    bytes: int = 0
    estimated_kl: float | None = None

    def describe(self) -> str:
        if self.estimated_kl is None:
            return self.plan.describe()
        return f"{self.plan.describe()} {self.bytes / 1e6:,.1f} MB, at an estimated KL of {self.estimated_kl:.3g}."


class Companions(NamedTuple):
    """The files that go with a published model."""

    card: Path | None = None
    modelfile: Path | None = None
    mmproj: Path | None = None

    def as_text(self) -> dict[str, Any]:
        return {name: path and str(path) for name, path in self._asdict().items()}


class GatedModel(GateResult, Published):
    """The gate's figures and verdict, and where the model went."""


@dataclass
class Outcome:
    """Each step fills in more. A dry run, and every rank but the first, stop after the plan."""

    recipe: Recipe
    frontier: list[FrontierPoint]  # by size
    calibration_tokens: int
    written_tokens: int  # that the original wrote, besides those
    training: Training | None = None
    seconds_before_gate: float = 0
    gated: GatedModel | None = None
    out: Path | None = None
    companions: Companions = field(default_factory=Companions)
