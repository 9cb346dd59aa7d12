"""A Hugging Face checkpoint, pruned and stored in its source's own types."""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import torch

from trimtab.data.calibration import Calibration
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.publishing import CARD
from trimtab.evaluate.result import GateResult
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.safetensors.layer import Layer
from trimtab.formats.safetensors.reader import DRAFT, Checkpoint
from trimtab.formats.safetensors.skeleton import has_empty_tower
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.writer import Shards, write_companions
from trimtab.layerwise import ranks
from trimtab.layerwise.loading import Model, open_model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.pipeline.constraints import Constraints
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Companions, Job, Recipe
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.pipeline.search import largest_within
from trimtab.pipeline.sizes import parameter_counts, stored_bytes
from trimtab.pipeline.target import CompressedModel
from trimtab.pipeline.targets.checkpoint_records import checkpoint_card, write_reap_selection, write_record
from trimtab.pipeline.targets.pruned_config import changed_files
from trimtab.pipeline.targets.pruned_drafts import pruned_drafts
from trimtab.prune.plan import largest, smallest
from trimtab.prune.removal import KeptLayer, pad
from trimtab.quantize.quantizer import Quantizer
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.values import bytes_of, count_of


class CheckpointTarget:
    quantizes = False
    conversion: TensorMap | None = None

    def __init__(self, job: Job, model: Model, constraints: Constraints) -> None:
        if has_empty_tower(model.checkpoint.skeleton):
            raise InputError("A checkpoint of Qwen3-VL needs its vision tower, which a GGUF lacks; use --to gguf.")
        self._job = job
        self._model = model
        self._constraints = constraints
        self.choices = constraints.choices
        self.sizes = parameter_counts(model.checkpoint, constraints.space)
        self.size_limit = None

        goal = job.goal
        fewest_tokens = constraints.vocabulary_sizes[0]
        fewest_parameters = self.sizes.least(smallest(self.choices), fewest_tokens)
        out_of_reach = f"is out of reach: the smallest shape keeps {fewest_parameters:,} parameters"
        if goal.keep:
            self.size_limit = count_of(goal.keep, model.checkpoint.parameters)
            if self.size_limit < fewest_parameters:
                share = fewest_parameters / model.checkpoint.parameters
                raise InputError(f"--keep {goal.keep} {out_of_reach}, or {share:.1%}; ask for more.")
        if goal.size:
            self.sizes = stored_bytes(model.checkpoint, constraints.space, constraints.pruning.keep_mtp)
            self.size_limit = bytes_of(goal.size)
            least = self.sizes.least(smallest(self.choices), fewest_tokens)
            if self.size_limit < least:
                raise InputError(f"--size {goal.size} {out_of_reach}, or {least / 1e6:,.1f} MB; ask for more.")

    def open_original(self) -> CheckpointPredictor:
        return checkpoint_predictor(self._model)

    def note_calibration(self, calibration: Calibration, seen_records: Set[str]) -> None:
        """A search for a limit needs a confidence interval on the validation rows."""
        groups = {row.group for row in calibration.validation if any(row.scored)}
        if self._job.goal.within_limits and len(groups) < 2:
            raise InputError(
                "--max-kl alone needs several records to choose on, and an eighth of the tokens holds only one; "
                "raise --tokens, or give more records."
            )

    def check_gateable(self) -> None:
        """A checkpoint is scored a layer at a time, in any memory."""

    def disk_bytes(self) -> int:
        constraints = self._constraints
        vocabulary = constraints.vocabulary_sizes[0]
        shapes = [largest(self.choices)]
        if self.size_limit:
            shapes = largest_within(self.choices, lambda shape: self.sizes.least(shape, vocabulary), self.size_limit)
        if constraints.pruning.pad_to:
            shapes = [shape._replace(experts=constraints.pruning.pad_to) for shape in shapes]
        stored = stored_bytes(self._model.checkpoint, constraints.space, constraints.pruning.keep_mtp)
        return max(stored.least(shape, constraints.vocabulary_sizes[-1]) for shape in shapes)

    def choose_types(self, recipe: Recipe, sensitivity: Sensitivity | None, size: int | None) -> Recipe:
        return recipe

    def writer(self, recipe: Recipe, sensitivity: Sensitivity | None, work: Path) -> "CheckpointWriter":
        return CheckpointWriter(self._model.checkpoint, self._constraints, recipe, work, self.disk_bytes())

    def open(self, path: Path, name: str = "") -> Predictor:
        model = replace(open_model(str(path), str(self._model.device)), sight=self._model.sight)
        return checkpoint_predictor(model, name="The shrunk model", work=path.parent)

    def describe(self, recipe: Recipe, inputs: Inputs) -> str:
        return recipe.plan.describe()

    def write_records(self, recipe: Recipe, inputs: Inputs, model: CompressedModel, gate: GateResult | None) -> None:
        write_record(inputs, recipe.plan, model, gate)
        write_reap_selection(inputs, recipe.plan, model)
        card = checkpoint_card(inputs.checkpoint, recipe.plan, inputs.calibration_tokens, gate)
        (model.path / CARD).write_text(card, encoding="utf-8")

    def publish_companions(self, recipe: Recipe, inputs: Inputs, out: Path, gate: GateResult | None) -> Companions:
        return Companions(card=out / CARD)


class CheckpointWriter:
    """Writes a shard for each layer, and one for all the rest."""

    name = "model"
    quantizer: Quantizer | None = None

    def __init__(
        self, checkpoint: Checkpoint, constraints: Constraints, recipe: Recipe, work: Path, most_bytes: int
    ) -> None:
        self._checkpoint = checkpoint
        self._constraints = constraints
        self._recipe = recipe
        plan = recipe.plan
        self._plan = plan
        self._folder = work / "unfinished"
        self.is_new = not self._folder.exists()
        self.copies_bytes = not ((plan.repair and plan.cuts) or plan.neurons.score or plan.padding_experts)
        self._shards = Shards(self._folder, plan.layers.kept + 1, most_bytes)

    def start(self) -> None:
        """Everything around the layers waits for `finish`."""

    def write_layer(self, place: int, layer: Layer) -> None:
        if not ranks.is_main():
            return
        layer = pad(layer, self._plan.padding_experts, self._constraints.space.groups)
        if self._recipe.tokens and layer.hash_table:
            layer = layer.with_weights(layer.hash_table.take(torch.tensor(self._recipe.tokens), 0))
        self._shards.write(place, layer.tensors(f"{self._checkpoint.layer_prefix}.{place}"))

    def finish(self, kept: list[KeptLayer]) -> Path:
        if not ranks.is_main():
            return self._folder
        drafts, kept_drafts = pruned_drafts(self._checkpoint, self._plan, self._constraints.space.groups)
        self._shards.write(self._plan.layers.kept, self._outer_tensors() | drafts)
        self._shards.finish()
        files = changed_files(self._checkpoint, self._constraints, self._recipe, kept + kept_drafts)
        write_companions(self._checkpoint.source, files, self._folder)
        open_model(str(self._folder), "cpu").checkpoint.check()
        return self._folder

    def _outer_tensors(self) -> dict[str, Stored]:
        outer = self._checkpoint.outer
        tensors = {name: tensor for name, tensor in outer.items() if self._plan.keeps_mtp or not DRAFT.search(name)}
        if self._recipe.tokens:
            for table in self._checkpoint.token_tables:
                trimmed = table.take(torch.tensor(self._recipe.tokens), 0)
                tensors |= {trimmed.stem + ending: part for ending, part in trimmed.parts.items()}
        return tensors
