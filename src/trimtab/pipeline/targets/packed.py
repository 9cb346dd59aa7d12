"""A folder of quantized safetensors, in which each module has a type of its own. `runtimes.py` has the two formats."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from trimtab.data.calibration import Calibration
from trimtab.errors import InputError
from trimtab.evaluate.card import gate_section
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.publishing import CARD
from trimtab.evaluate.result import GateResult
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.names import is_matrix, is_routed
from trimtab.formats.gguf.write.tensor_file import TensorFile
from trimtab.formats.packed.folder import PackedFolder, create_folder, file_bytes, slot_tensors
from trimtab.formats.packed.layout import Format, Layout, PlainConverter, Slot, float_type, model_dtype
from trimtab.formats.packed.types import PackedType
from trimtab.formats.safetensors.config import changed_config, draftless_settings
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.writer import write_companions, write_json
from trimtab.layerwise import ranks
from trimtab.layerwise.loading import Model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.models.card import card_metadata, markdown_text
from trimtab.models.provenance import RECORD
from trimtab.models.source import QUANTIZATION
from trimtab.pipeline.constraints import Constraints
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Companions, Job, Recipe
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.pipeline.sizes import SizeModel
from trimtab.pipeline.target import CompressedModel
from trimtab.pipeline.targets.checkpoint_records import write_reap_selection, write_record
from trimtab.pipeline.targets.pruned_config import pruned_checkpoint
from trimtab.pipeline.targets.quantized import description, few_choices, renumbered, sized_tensors
from trimtab.pipeline.targets.quantizing_writer import QuantizingWriter
from trimtab.prune.plan import UNMEASURED, Choices, largest, smallest
from trimtab.quantize.allocation import Options, TypeOption, allocate_alike, smallest_bytes
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.values import bytes_of


class PackedTarget(ABC):
    quantizes = True
    conversion: TensorMap | None
    library: str  # as the hub names it
    stacks_experts: bool

    def __init__(self, job: Job, model: Model, constraints: Constraints, format: Format, allowed: Choices) -> None:
        self._job = job
        self._model = model
        self._constraints = constraints
        self._format = format
        self._dtype = model_dtype(model.checkpoint)
        self._options = cache(self._options_worth_weighing)
        self.conversion = TensorMap(PlainConverter(model.checkpoint, format.converter_settings))
        self.choices = few_choices(allowed)
        overhead = self._most_copied_bytes()
        tensors = sized_tensors(self.conversion, constraints.space)
        self.sizes = SizeModel(tensors, constraints.space, self._options, lambda _: overhead)
        self.size_limit = bytes_of(job.goal.size) if job.goal.size else None

        least = self.sizes.least(smallest(self.choices), constraints.vocabulary_sizes[0])
        if self.size_limit and self.size_limit < least:
            cure = "ask for more" if constraints.pruning.searches else "ask for more, or leave --no-prune out"
            raise InputError(
                f"--size {job.goal.size} is out of reach: the smallest shape takes about "
                f"{math.ceil(least / 1e4) / 100:.2f}MB as {job.format}; {cure}."
            )

    @abstractmethod
    def open(self, path: Path, name: str = "") -> Predictor: ...

    @abstractmethod
    def _copied(self, recipe: Recipe) -> dict[str, Stored]:
        """Return the tensors beside the language model, which are never quantized."""

    @abstractmethod
    def _most_copied_bytes(self) -> int: ...

    @abstractmethod
    def _usage(self) -> str:
        """Return the part of the card that says how to serve the model."""

    def open_original(self) -> CheckpointPredictor:
        return checkpoint_predictor(self._model)

    def note_calibration(self, calibration: Calibration, seen_records: Set[str]) -> None:
        if self._job.out:
            self._model.checkpoint.check_last_norms()

    def check_gateable(self) -> None:  # noqa: B027
        """The model is scored a layer at a time, in any memory."""

    def disk_bytes(self) -> int:
        """An unpruned model may be made beside a pruned one."""
        vocabulary = self._constraints.vocabulary_sizes[-1]
        options = self.sizes.body(largest(self.choices)) | self.sizes.tables(vocabulary)
        most = self.sizes.overhead(vocabulary) + sum(own[-1].size for own in options.values())
        if self._job.goal.within_limits:
            return most * self._job.effort.attempts // 2
        may_prune = smallest(self.choices) != largest(self.choices)
        return min(self.size_limit or most, most) * (2 if may_prune else 1)

    def choose_types(self, recipe: Recipe, sensitivity: Sensitivity | None, size: int | None) -> Recipe:
        recipe = replace(recipe, plan=recipe.plan.model_copy(update={"keeps_mtp": self._keeps_draft(recipe)}))
        options = {name: self._options(name, shape) for name, shape in self._tensors(recipe).shapes.items()}
        costs = renumbered(sensitivity.by_name, recipe.plan) if sensitivity else {}
        overhead = file_bytes(self._copied(recipe))
        budget = max((size or 0) - overhead, smallest_bytes(options))
        types = allocate_alike(options, costs, budget, self._format.group_of)
        chosen = {name: next(option for option in own if option.type == types[name]) for name, own in options.items()}
        return replace(
            recipe,
            types={name: types[name] for name, shape in self._tensors(recipe).shapes.items() if is_matrix(name, shape)},
            bytes=overhead + sum(option.size for option in chosen.values()),
            estimated_kl=sum(cost * chosen[name].error for name, cost in costs.items()) if costs and size else None,
        )

    def writer(self, recipe: Recipe, sensitivity: Sensitivity | None, work: Path) -> QuantizingWriter:
        layout = self._layout(recipe)
        decisions = repr((recipe.plan.describe(), recipe.plan.removed_layers, recipe.types))
        path = work / f"model-{hashlib.sha256(decisions.encode()).hexdigest()[:12]}.folder"
        is_new = ranks.is_main() and not path.exists()
        if is_new:
            create_folder(path, layout, self._copied(recipe), partial(self._write_companions, layout))
        folder = PackedFolder(path, layout, self._format.group_of, is_new, discards=not ranks.is_main())
        reach = self._job.effort.scale_reach
        return QuantizingWriter(folder, layout.tensors, [], sensitivity, reach, self._model.device)

    def reopen(self, recipe: Recipe, path: Path) -> tuple[TensorMap, TensorFile]:
        layout = self._layout(recipe)
        return layout.tensors, PackedFolder(path, layout, self._format.group_of)

    def describe(self, recipe: Recipe, inputs: Inputs) -> str:
        return description(recipe, inputs)

    def write_records(self, recipe: Recipe, inputs: Inputs, model: CompressedModel, gate: GateResult | None) -> None:
        write_record(inputs, recipe.plan, model, gate)
        write_reap_selection(inputs, recipe.plan, model)
        source = inputs.checkpoint.source
        sections = [
            card_metadata(source, self.library, "text-generation", self._job.format),
            f"# {markdown_text(source.public_name)}, shrunk with trimtab",
            self._usage(),
            f"{self.describe(recipe, inputs)} The original's licence applies.",
            gate_section(gate) if gate else UNMEASURED,
            f"`config.json` has each module's type, and `{RECORD}` the settings and what was kept.\n",
        ]
        (model.path / CARD).write_text("\n\n".join(sections), encoding="utf-8")

    def publish_companions(self, recipe: Recipe, inputs: Inputs, out: Path, gate: GateResult | None) -> Companions:
        return Companions(card=out / CARD)

    def _keeps_draft(self, recipe: Recipe) -> bool:
        return False

    def _types(self, name: str, shape: tuple[int, ...]) -> list[PackedType]:
        return self._format.options(name, shape) if is_matrix(name, shape) else [float_type(name, self._dtype)]

    def _options_worth_weighing(self, name: str, shape: tuple[int, ...]) -> Options:
        """Return a tensor's types, the smallest first, but for those that a smaller one beats."""
        count = shape[0] if is_routed(name) and not self.stacks_experts else 1
        slot = Slot(name, shape[1:] if count > 1 else shape)
        kept: list[TypeOption] = []
        for type in sorted(self._types(name, shape), key=lambda type: (_row_bytes(type, shape[-1]), type.error)):
            if not kept or type.error < kept[-1].error:
                kept.append(TypeOption(type.name, count * file_bytes(slot_tensors(slot, type)), type.error))
        return tuple(kept)

    def _tensors(self, recipe: Recipe) -> TensorMap:
        original = self._model.checkpoint
        pruned = pruned_checkpoint(original, self._constraints, recipe)
        if original.has_draft_head and recipe.plan.changes_nothing and not recipe.plan.keeps_mtp:
            config = changed_config(original, draftless_settings(original))
            pruned = Checkpoint(replace(original.source, changed={"config.json": config}))
        return TensorMap(PlainConverter(pruned, self._format.converter_settings), original, recipe.tokens)

    def _layout(self, recipe: Recipe) -> Layout:
        tensors = self._tensors(recipe)
        types = {}
        for name, shape in tensors.shapes.items():
            [types[name]] = (
                type for type in self._types(name, shape) if recipe.types.get(name, type.name) == type.name
            )
        return Layout(tensors, self._format.slots(tensors), types)

    def _write_companions(self, layout: Layout, folder: Path) -> None:
        write_companions(self._model.checkpoint.source, layout.tensors.checkpoint.source.changed, folder)
        (folder / QUANTIZATION).unlink(missing_ok=True)  # which was the original's
        write_json(self._format.config(layout), folder / "config.json")


def _row_bytes(type: PackedType, inputs: int) -> int:
    return sum(part.nbytes for part in type.parts(inputs).values())
