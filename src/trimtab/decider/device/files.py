"""What passes between a desktop and a phone: rows there, and results back."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from trimtab.decider.layout import DecisionRow, LayoutSample
from trimtab.decider.parity import DecisionControl, RowOutcome
from trimtab.errors import InputError
from trimtab.system.manifests import read_manifest
from trimtab.system.paths import file_sha256

MANIFEST = "manifest.json"
ORACLE = "oracle.json"
TIMING = "timing.json"
ROWS_FILE = re.compile(r"(rows|cpu|precision)_L([1-9]\d{0,8})\.json")
LENGTH_STEP = 16  # a graph's length is a multiple of this


def kind_and_length(file: str) -> tuple[str, int]:
    kind, _, length = file.removesuffix(".json").partition("_L")
    return kind, int(length)


class Rows(BaseModel):
    L: PositiveInt
    pad_id: NonNegativeInt
    rows: list[DecisionRow]

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        for row in self.rows:
            if not row.opts or not max(row.decide, *row.opts) < len(row.ids) <= self.L:
                raise ValueError(f"the row {row.key[:80]!r} does not fit")
        return self


def read_rows(path: Path) -> Rows:
    rows = read_manifest(path, Rows, "trimtab device rows")
    if kind_and_length(path.name)[1] != rows.L:
        raise InputError(f"{path} holds rows for a length of {rows.L}; restore its name, or cut the rows again.")
    return rows


class TimingRows(Rows):
    """A set of rows that one timed call runs."""

    name: str
    synthetic: bool


class TimingFile(BaseModel):
    format_version: Literal[1] = 1
    sets: list[TimingRows]


class Oracle(BaseModel):
    """Every row that fits a graph, and last the negative control, with the float32 checkpoint's probabilities."""

    format_version: Literal[1] = 1
    fingerprint: str = ""
    sample: LayoutSample
    fit_no_graph: list[str]
    rows: list[DecisionRow] = Field(min_length=2)
    probabilities: dict[str, list[float]]
    red_arm: DecisionControl  # the stored name

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        sizes = {key: len(distribution) for key, distribution in self.probabilities.items()}
        if (
            self.rows[-1].key != self.red_arm.key
            or sizes != {row.key: len(row.opts) for row in self.rows}
            or not {self.red_arm.key, self.red_arm.edit_of} <= {*sizes}
        ):
            raise ValueError("its rows and probabilities disagree")
        return self


class Hashed(BaseModel):
    bytes: int
    sha256: str


def hashes(paths: Iterable[Path], within: Path | None = None) -> dict[str, Hashed]:
    found = {}
    for path in paths:
        name = path.relative_to(within or path.parent).as_posix()
        found[str(path) if name in found else name] = Hashed(bytes=path.stat().st_size, sha256=file_sha256(path))
    return found


class RowsManifest(BaseModel):
    format_version: Literal[1] = 1
    trimtab_version: str
    files: dict[str, Hashed]
    sources: dict[str, dict[str, Hashed]]  # under `data`, `bundle`, `oracle` and `results`
    fit_no_graph: list[str]


class BundleManifest(BaseModel):
    format_version: Literal[1] = 1
    trimtab_version: str
    source: str  # the checkpoint: a hub name, or its path from the bundle
    source_fingerprint: str
    lengths: list[int]
    tensors: dict[str, str]  # each one's type
    files: dict[str, Hashed]


class Run(BaseModel):
    file: str = Field(pattern=f"^{ROWS_FILE.pattern}$")
    rows: list[RowOutcome]


class DeviceTiming(BaseModel):
    name: str
    L: int
    synthetic: bool
    ms: float  # the median call, with the write and the read-back
    run_only_ms: float  # on a GPU, this may end before the work does


class Results(BaseModel):
    format_version: Literal[1] = 1
    device: str
    accelerator: str
    precision: str
    runs: list[Run]
    timings: list[DeviceTiming] = []
