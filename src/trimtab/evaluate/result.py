"""What the gate measured, as plain data."""

import json
from typing import Any

from pydantic import BaseModel, Field

from trimtab.evaluate.accuracy import TaskResult
from trimtab.evaluate.answers import Generation
from trimtab.evaluate.features import FeatureAudit
from trimtab.evaluate.figures import Figures
from trimtab.evaluate.negative_control import NegativeControl
from trimtab.evaluate.trimmed import Trimming
from trimtab.evaluate.verdict import Judged


class Rival(BaseModel):
    """Holds one model's line in the comparison."""

    name: str
    bytes: int
    kl: float
    kl_interval: tuple[float, float] | None
    top1: float
    task: TaskResult | None
    decode_tokens_per_second: float | None


class GateResult(Figures, Judged):
    max_kl: float | None
    domains: dict[str, Figures]
    red_arm: NegativeControl  # the key is released under this name
    name: str = ""  # the candidate's
    bytes: int = 0
    bytes_original: int = 0
    decode_tokens_per_second: float | None = None  # on the engine. None if it was not timed
    decode_tokens_per_second_original: float | None = None
    timed_as: tuple[str, str] | None = None  # the original's and the candidate's precision there, such as q8_0
    calibration_records: int | None = None  # how many the candidate saw, if this run made it
    knows_calibration: bool = True  # False if a model's list of records was signed with another secret
    general: Figures | None = None  # on a small sample of many kinds of text
    vocabulary: Trimming | None = None
    task: TaskResult | None = None
    rivals: list[Rival] = Field(default_factory=list)
    generation: Generation | None = None
    features: FeatureAudit | None = None


def as_rival(result: GateResult) -> Rival:
    return Rival(**{name: getattr(result, name) for name in Rival.model_fields})


def stored_figures(result: GateResult) -> dict[str, Any]:
    """Return what `trimtab.json` keeps of the gate, which is nothing that comes from the user's text or paths."""
    stored = set(GateResult.model_fields) - {"domains", "generation", "features", "name", "rivals", "report"}
    return json.loads(result.model_dump_json(include=stored, exclude={"task": {"keys", "tools", "calling"}}))
