"""A GGUF for llama.cpp, in which each tensor has a type of its own."""

import hashlib
import json
import math
import shutil
from collections.abc import Set
from dataclasses import replace
from functools import partial
from pathlib import Path

from trimtab.data.calibration import Calibration
from trimtab.engine.model import DEFAULT_CONTEXT
from trimtab.errors import InputError
from trimtab.evaluate.card import gate_section
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.result import GateResult
from trimtab.formats.gguf.convert.conversion import CONFIG_KEY, Conversion, plain_config
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
from trimtab.formats.gguf.header import Gguf
from trimtab.formats.gguf.presets import FLOATS
from trimtab.formats.gguf.types import EMBEDDING
from trimtab.formats.gguf.write.tensor_file import TensorFile
from trimtab.formats.gguf.write.writer import GgufWriter, file_bytes, header_bytes
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise import ranks
from trimtab.layerwise.loading import Model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.models.card import gguf_origin
from trimtab.models.provenance import FINGERPRINT_KEY, gguf_record
from trimtab.pipeline.constraints import Constraints
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Companions, Job, Recipe
from trimtab.pipeline.predictors import check_gateable, checkpoint_predictor, open_gguf_predictor, quant_beside
from trimtab.pipeline.target import CompressedModel, distilled_folder
from trimtab.pipeline.targets.gguf_companions import (
    check_companions,
    open_projector,
    publish_companions,
    publish_projector,
)
from trimtab.pipeline.targets.gguf_memory import size_within
from trimtab.pipeline.targets.gguf_sizes import Keys, gguf_choices, gguf_sizes, type_table
from trimtab.pipeline.targets.pruned_config import pruned_checkpoint
from trimtab.pipeline.targets.quantized import description, renumbered
from trimtab.pipeline.targets.quantizing_writer import QuantizingWriter
from trimtab.prune.plan import Plan, largest, smallest
from trimtab.prune.removal import prune_layer
from trimtab.prune.scores import select_draft
from trimtab.quantize.allocation import allocate, estimated_kl, smallest_bytes
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.system.terminal import note, note_once
from trimtab.values import bytes_of

DESCRIPTION = "general.description"
DESCRIPTION_BYTES = 400  # set aside for it until the plan is known
FINGERPRINT_BYTES = 64  # likewise, until the weights are downloaded
RECORD_BYTES = 54_000  # of the keys of 1,000 calibration records, which a suggested size leaves room for
NOT_GATED = "Inconclusive: the gate could not run. It was published all the same, with --force."


class GgufTarget:
    quantizes = True
    conversion: TensorMap | None
    size_limit: int | None

    def __init__(self, job: Job, model: Model, constraints: Constraints) -> None:
        self._job = job
        self._model = model
        self._constraints = constraints
        self._whole = Conversion(model.checkpoint, keeps_draft=job.keeps_draft)
        self._weights = sum(map(math.prod, self._whole.shapes.values()))
        self._vocabulary_keys = vocabulary_keys(model.checkpoint.source, model.checkpoint.config.vocab_size)
        self.conversion = self._whole
        self.choices = gguf_choices(model.checkpoint, constraints)
        self._projector = (
            open_projector(model.checkpoint) if job.keeps_vision and (job.out or job.goal.memory) else None
        )
        self._context = (job.context or min(self._whole.context, DEFAULT_CONTEXT)) if job.goal.memory else None
        self._set_keys(job.metadata)  # which checks the size once before tokenizing, since that can be long
        for planned in job.by_size():
            if planned.out and not job.metadata:
                check_companions(replace(self._preset_header(), path=planned.out), self._projector, self._context)

    def open_original(self) -> CheckpointPredictor:
        goal = self._job.goal
        size = 0 if goal.within_limits else self._expected_bytes()
        original = checkpoint_predictor(self._model, quant_beside(8 * size / self._weights))
        original.context = self._whole.context  # so that the gate's rows fit the file
        original.counts_tower = False
        return original

    def note_calibration(self, calibration: Calibration, seen_records: Set[str]) -> None:
        source = self._model.checkpoint.source
        origin = gguf_origin(source) if calibration.rows else {}
        record = gguf_record(" " * FINGERPRINT_BYTES, calibration.tokens, seen_records)
        self._set_keys({**self._job.metadata, **record, **origin})
        if self._job.out:
            self._model.checkpoint.check_last_norms()
            self._check_draft_head()
        self._whole.note_losses()

    def check_gateable(self) -> None:
        preset = self._job.goal.preset
        check_gateable(self._preset_header(), self._model, None if preset else self._expected_bytes())

    def disk_bytes(self) -> int:
        if self._job.goal.within_limits:
            return file_bytes(self._preset_header()) * self._job.effort.attempts // 2
        may_prune = smallest(self.choices) != largest(self.choices)  # and then an unpruned file may be made too
        size = sum(map(bytes_of, self._job.sizes)) or self._expected_bytes()
        projectors = self._projector.bytes * len(self._job.by_size()) if self._projector else 0
        return size * (2 if may_prune else 1) + projectors

    def choose_types(self, recipe: Recipe, sensitivity: Sensitivity | None, size: int | None) -> Recipe:
        conversion, keys = self._layout(recipe)
        preset = self._job.goal.preset
        costs = renumbered(sensitivity.by_name, recipe.plan) if sensitivity else {}
        if preset:
            types = conversion.preset_types(preset)
        else:
            options_of = type_table(conversion, self._job.q2_0)
            options = {name: options_of(name, shape) for name, shape in conversion.shapes.items()}
            budget = (size or 0) - header_bytes(conversion.preset_header("f16", keys))
            types = allocate(options, costs, max(budget, smallest_bytes(options)), conversion.weights_read)

        rows = {name: shape[-1] for name, shape in conversion.shapes.items()}
        unblocked = [rows[name] for name, type in types.items() if type == "F16" and rows[name] % 32]
        if unblocked and preset not in FLOATS and not self._job.pruning:
            note(f"{len(unblocked)} tensors stay F16, because rows of {unblocked[0]} are not a multiple of 32.")
        size = file_bytes(conversion.header(types, keys, preset))
        return replace(recipe, types=types, bytes=size, estimated_kl=estimated_kl(types, costs) if costs else None)

    def writer(self, recipe: Recipe, sensitivity: Sensitivity | None, work: Path) -> QuantizingWriter:
        conversion, keys = self._layout(recipe)
        header = conversion.header(recipe.types, keys, self._job.goal.preset)
        decisions = repr((recipe.plan.describe(), recipe.plan.removed_layers, recipe.types))
        stem = f"file-{self.size_limit or 0}"
        name = f"{stem}-{hashlib.sha256(decisions.encode()).hexdigest()[:12]}"
        wanted = (f"{stem}-", *(f"file-{bytes_of(size)}-" for size in self._job.fellow_sizes))
        for file in work.glob("file-*.gguf"):
            if not file.name.startswith(wanted):  # it is of an earlier run's --size
                shutil.rmtree(distilled_folder(file), ignore_errors=True)
                file.unlink()
        reach = self._job.effort.scale_reach
        draft = conversion.draft.pieces(partial(self._pruned_draft, recipe.plan)) if conversion.draft else []
        writer = GgufWriter(work / f"{name}.gguf", header, discards=not ranks.is_main())
        return QuantizingWriter(writer, conversion, draft, sensitivity, reach, self._model.device)

    def reopen(self, recipe: Recipe, path: Path) -> tuple[TensorMap, TensorFile]:
        conversion = pruned_conversion(self._model.checkpoint, self._constraints, recipe, keeps_draft=False)
        return conversion, GgufWriter.reopen(path)

    def open(self, path: Path, name: str = "") -> Predictor:
        return open_gguf_predictor(path, name, self._model)

    def describe(self, recipe: Recipe, inputs: Inputs) -> str:
        return description(recipe, inputs)

    def write_records(self, recipe: Recipe, inputs: Inputs, model: CompressedModel, gate: GateResult | None) -> None:
        """The header has them. Any mmproj goes before the model, so that a run that fills the disk can resume."""
        if self._projector and self._job.out and not self._job.metadata:
            publish_projector(self._projector, self._job.out)

    def publish_companions(self, recipe: Recipe, inputs: Inputs, out: Path, gate: GateResult | None) -> Companions:
        job = self._job
        if job.metadata:  # a decider, which no runtime for chats could use
            return Companions()
        about = None
        if gate or job.pruning or job.force:
            about = f"{self.describe(recipe, inputs)}\n\n{gate_section(gate) if gate else NOT_GATED}"
        return publish_companions(out, inputs.checkpoint.source, self._projector, self._context, about)

    def _check_draft_head(self) -> None:
        if self._whole.draft:
            self._whole.draft.pieces()
        elif self._job.keeps_draft and self._model.checkpoint.has_draft_head:
            note_once(
                "The multi-token prediction head is left out, since llama.cpp reads none from such a model's file."
            )

    def _pruned_draft(self, plan: Plan, layer: Layer) -> Layer:
        return prune_layer(layer, select_draft(plan.layers.kept, layer, plan, self._constraints.space.groups))

    def _set_keys(self, keys: Keys) -> None:
        """Take the header's further keys, and refuse a size that leaves too little room beside them."""
        goal = self._job.goal
        self._keys = keys
        if self._job.pruning:  # room for what a pruned file says of itself
            keys = {**keys, **_pruned_keys(" " * DESCRIPTION_BYTES, self._whole)}
        self.sizes = gguf_sizes(
            self._whole, self._constraints.space, type_table(self._whole, self._job.q2_0), self._vocabulary_keys, keys
        )
        vocabulary = self._constraints.vocabulary_sizes[0]
        overhead = self.sizes.overhead(vocabulary)
        self._least = self.sizes.least(smallest(self.choices), vocabulary)

        self.size_limit = None
        if goal.size:
            self.size_limit = bytes_of(goal.size)
        if goal.memory:
            self.size_limit = self._size_within(goal.memory)
        if goal.bits:
            self.size_limit = overhead + int(goal.bits * self._weights / 8)
        if self.size_limit is None or self.size_limit >= self._least:
            return
        asked = f"--bits {goal.bits:g}" if goal.bits else f"--size {goal.size}"
        if goal.memory:
            asked = f"--memory {goal.memory} leaves {max(0, self.size_limit) / 1e6:,.1f} MB for the file, which"
        megabytes = math.ceil((self._least + RECORD_BYTES) / 1e4) / 100
        if self._job.pruning:
            cure = "ask for more" if self._job.pruning.searches else "ask for more, or leave --no-prune out"
            raise InputError(f"{asked} is out of reach: the smallest shape takes about {megabytes:.2f}MB; {cure}.")
        bits = math.ceil(800 * (self._least - overhead) / self._weights) / 100
        raise InputError(
            f"{asked} is out of reach: the smallest types that this model's rows allow take about {megabytes:.2f}MB, "
            f"or {bits:g} bits for each weight; ask for more, or let `trimtab shrink` prune it too."
        )

    def _size_within(self, memory: str) -> int:
        assert self._context
        header = self._whole.preset_header("f16", self._vocabulary_keys)
        size = size_within(header, self._context, bytes_of(memory) - (self._projector.bytes if self._projector else 0))
        if size > 0:
            note_once(f"{memory} holds {self._context:,} tokens and a file of {size / 1e6:,.1f} MB (an estimate).")
        return size

    def _preset_header(self) -> Gguf:
        """Return the whole model's header in the job's preset, or else at its largest."""
        return self._whole.preset_header(self._job.goal.preset or "f16", {**self._vocabulary_keys, **self._keys})

    def _expected_bytes(self) -> int:
        """Return the most that the file will take, or in a search for a limit the least."""
        if self._job.goal.within_limits:
            return self._least
        most = file_bytes(self._preset_header())
        return min(self.size_limit or most, most)

    def _layout(self, recipe: Recipe) -> tuple[Conversion, Keys]:
        """Return the tensors of the recipe's file, and all of its keys but the model's own.

        An unpruned file is `export`'s to the byte. With a larger header it would get other types, and could lose more.
        """
        keys = {**self._keys, FINGERPRINT_KEY: self._model.checkpoint.source.fingerprint}
        vocabulary = self._vocabulary_keys
        if recipe.plan.changes_nothing:
            return self._whole, {**vocabulary, **keys}
        conversion = pruned_conversion(self._model.checkpoint, self._constraints, recipe, self._job.keeps_draft)
        if recipe.tokens:
            vocabulary = vocabulary_keys(conversion.checkpoint.source, conversion.shapes[EMBEDDING][0])
        description = f"Fitted to one kind of work with trimtab. {recipe.plan.describe()}"
        return conversion, {**vocabulary, **keys, **_pruned_keys(description, conversion)}


def pruned_conversion(original: Checkpoint, constraints: Constraints, recipe: Recipe, keeps_draft: bool) -> Conversion:
    return Conversion(pruned_checkpoint(original, constraints, recipe), original, recipe.tokens, keeps_draft)


def _pruned_keys(description: str, conversion: Conversion) -> Keys:
    return {DESCRIPTION: description, CONFIG_KEY: json.dumps(plain_config(conversion.checkpoint))}
