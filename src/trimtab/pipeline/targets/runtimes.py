"""The targets for vLLM and for MLX: the shapes that each runs, what else it holds, and how it is read back."""

from dataclasses import replace
from pathlib import Path

from trimtab.errors import InputError
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.result import GateResult
from trimtab.formats.packed.compressed_tensors import CompressedTensors
from trimtab.formats.packed.folder import file_bytes
from trimtab.formats.packed.mlx import Mlx
from trimtab.formats.packed.mlx_source import read_back
from trimtab.formats.safetensors.reader import DRAFT
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.weight import decoded_later, group
from trimtab.layerwise.loading import Model, open_model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.models.card import markdown_code
from trimtab.pipeline.constraints import Constraints
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Job, Recipe
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.pipeline.target import CompressedModel
from trimtab.pipeline.targets.packed import PackedTarget
from trimtab.pipeline.targets.pruned_drafts import pruned_drafts
from trimtab.prune.plan import Choices
from trimtab.system.terminal import note, note_once

NAME = "The shrunk model"


class CompressedTensorsTarget(PackedTarget):
    library = "transformers"
    stacks_experts = False

    def __init__(self, job: Job, model: Model, constraints: Constraints) -> None:
        format = CompressedTensors(model.checkpoint, job.scheme)
        super().__init__(job, model, constraints, format, constraints.choices)

    def open(self, path: Path, name: str = "") -> Predictor:
        model = open_model(str(path), str(self._model.device))
        model = replace(model, sight=self._model.sight, fp8_inputs=self._job.scheme == "fp8")
        return checkpoint_predictor(model, name=NAME, work=path.parent)

    def _keeps_draft(self, recipe: Recipe) -> bool:
        return self._may_keep_draft and (self._constraints.pruning.keep_mtp or recipe.plan.changes_nothing)

    @property
    def _may_keep_draft(self) -> bool:
        """In 16 bits, a head would take much of a size, so there it stays only on request."""
        is_wanted = self._constraints.pruning.keep_mtp or not self._job.goal.needs_search
        return is_wanted and self._model.checkpoint.has_draft_head

    def write_records(self, recipe: Recipe, inputs: Inputs, model: CompressedModel, gate: GateResult | None) -> None:
        if inputs.checkpoint.has_draft_head and not recipe.plan.keeps_mtp:
            note("The multi-token prediction head is dropped; --keep-mtp would keep it, unquantized.")
        super().write_records(recipe, inputs, model, gate)

    def _copied(self, recipe: Recipe) -> dict[str, Stored]:
        drafts, _ = pruned_drafts(self._model.checkpoint, recipe.plan, self._constraints.space.groups)
        return self._decoded(self._beside_text(recipe.plan.keeps_mtp) | drafts)

    def _most_copied_bytes(self) -> int:
        checkpoint = self._model.checkpoint
        tensors = self._beside_text(self._may_keep_draft)
        for prefix in checkpoint.drafts if self._may_keep_draft else ():
            tensors |= checkpoint.block(prefix).tensors(prefix)
        return file_bytes(self._decoded(tensors))

    def _beside_text(self, with_draft: bool) -> dict[str, Stored]:
        """Return the tensors in no layer that are not the language model's: a vision tower's, and a draft head's."""
        checkpoint = self._model.checkpoint
        assert self.conversion
        paths = (*self.conversion.outer.values(), *checkpoint.token_parameters, "lm_head.weight")
        own = tuple(f"{checkpoint.stored_name(path).removesuffix('.weight')}." for path in paths)
        others = {name: tensor for name, tensor in checkpoint.outer.items() if not name.startswith(own)}
        return {name: tensor for name, tensor in others.items() if with_draft or not DRAFT.search(name)}

    def _decoded(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """Return the tensors with none in the original's own quantization, of which the new config says nothing."""
        weights = group(tensors, self._model.checkpoint.quantization)
        return {
            weight.name: decoded_later(weight, self._dtype) if weight.quantized else weight.codes for weight in weights
        }

    def _usage(self) -> str:
        commands = markdown_code(["vllm serve FOLDER"])
        other = "transformers loads it with `from_pretrained`, once `compressed-tensors` is installed."
        if self._job.scheme == "nvfp4" and self._constraints.space.has_experts:
            other = "transformers misreads experts in NVFP4, since it leaves out their global scale."
        return f"Serve it with vLLM, where `FOLDER` is this folder or its name on the hub:\n\n{commands}\n\n{other}"


class MlxTarget(PackedTarget):
    library = "mlx"
    stacks_experts = True

    def __init__(self, job: Job, model: Model, constraints: Constraints) -> None:
        self._mlx = Mlx(model.checkpoint)
        if model.sight:
            raise InputError("mlx-lm runs the language model alone; give records with no images, or use --to gguf.")
        super().__init__(job, model, constraints, self._mlx, _in_period(constraints))
        if model.sees:
            note_once("The vision tower is left out, since mlx-lm runs the language model alone.")
        if model.checkpoint.has_draft_head:
            note_once("The multi-token prediction head is left out, since mlx-lm does not draft from it.")

    def open_original(self) -> CheckpointPredictor:
        original = super().open_original()
        original.counts_tower = False
        return original

    def open(self, path: Path, name: str = "") -> Predictor:
        model = Model(read_back(path, self._model.checkpoint, self._mlx), self._model.device)
        return checkpoint_predictor(model, name=NAME, work=path.parent)

    def _copied(self, recipe: Recipe) -> dict[str, Stored]:
        return {}

    def _most_copied_bytes(self) -> int:
        return 0

    def _usage(self) -> str:
        commands = markdown_code(["mlx_lm.chat --model FOLDER", "mlx_lm.server --model FOLDER"])
        return f"Run it with mlx-lm, where `FOLDER` is this folder or its name on the hub:\n\n{commands}"


def _in_period(constraints: Constraints) -> Choices:
    """Refuse a depth at which the kinds of layer cannot stay where mlx-lm expects them."""
    depths = constraints.space.depths
    asked = constraints.choices["layers"][0]
    if asked not in depths:
        nearest = min(depths, key=lambda depth: abs(depth - asked))
        raise InputError(f"--layers {asked}: mlx-lm goes by the order of this model's kinds of layer; keep {nearest}.")
    return constraints.choices
