"""What the pipeline needs of an output format. `targets/` has one module for each."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from trimtab.data.calibration import Calibration
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.result import GateResult
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.write.tensor_file import TensorFile
from trimtab.formats.safetensors.layer import Layer
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Companions, Outcome, Recipe
from trimtab.pipeline.sizes import SizeModel
from trimtab.prune.observations import Observations
from trimtab.prune.plan import Choices
from trimtab.prune.removal import KeptLayer
from trimtab.quantize.quantizer import Quantizer
from trimtab.quantize.sensitivity import Sensitivity


@dataclass(frozen=True)
class CompressedModel:
    """A finished file or folder that still lies in the work folder."""

    path: Path
    work: Path
    kept: list[KeptLayer]  # without their neurons, which can be millions
    read_kept: Callable[[int], dict[str, Any]]  # one layer's, with them
    observations: Observations | None  # by which it was pruned, if it was


class Writer(Protocol):
    """Writes one recipe's model. Every rank has one, and only the first rank's writes anything."""

    name: str  # under which the pass over the layers resumes
    is_new: bool  # no stopped run left a part of the output
    copies_bytes: bool  # so that several layers can be written at once
    quantizer: Quantizer | None  # writes the matrices that GPTQ sees

    def start(self) -> None: ...

    def write_layer(self, place: int, layer: Layer) -> None: ...

    def finish(self, kept: list[KeptLayer]) -> Path: ...


class Target(Protocol):
    """A format's tensors and types, for one job. Making one refuses a goal that is out of reach."""

    quantizes: bool
    conversion: TensorMap | None  # of the whole model, if it quantizes
    choices: Choices  # the shapes that it can hold
    sizes: SizeModel
    size_limit: int | None  # in the units of `sizes`

    def open_original(self) -> CheckpointPredictor:
        """Return the original as this format's models are compared with it."""

    def note_calibration(self, calibration: Calibration, seen_records: Set[str]) -> None:
        """Take what the output says of its calibration, and refuse a size that no longer fits beside that."""

    def check_gateable(self) -> None: ...

    def disk_bytes(self) -> int:
        """Return the most that the outputs take in the work folder."""

    def choose_types(self, recipe: Recipe, sensitivity: Sensitivity | None, size: int | None) -> Recipe:
        """Spend up to `size` on the recipe's tensors, or take their smallest types if that is too little."""

    def writer(self, recipe: Recipe, sensitivity: Sensitivity | None, work: Path) -> Writer: ...

    def open(self, path: Path, name: str = "") -> Predictor: ...

    def describe(self, recipe: Recipe, inputs: Inputs) -> str: ...

    def write_records(self, recipe: Recipe, inputs: Inputs, model: CompressedModel, gate: GateResult | None) -> None:
        """Add what the output says of its origin and its gate, unless it has that already."""

    def publish_companions(self, recipe: Recipe, inputs: Inputs, out: Path, gate: GateResult | None) -> Companions:
        """Publish what goes with the model, which is at `out` by now."""


@runtime_checkable
class QuantizingTarget(Target, Protocol):
    def reopen(self, recipe: Recipe, path: Path) -> tuple[TensorMap, TensorFile]:
        """Open the recipe's finished model, or a copy of it, to be trained."""


class Planned(NamedTuple):
    """One model that is yet to be made."""

    inputs: Inputs
    target: Target
    outcome: Outcome


class Finished(NamedTuple):
    """A model, and what it was made from."""

    inputs: Inputs
    target: Target
    model: CompressedModel
    outcome: Outcome


def distilled_folder(model: Path) -> Path:
    """Return where a copy of a model in the work folder is distilled."""
    return model.with_name(f"{model.stem}-distilled")
