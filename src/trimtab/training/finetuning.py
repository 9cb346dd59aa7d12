"""Fine-tunes a checkpoint with LoRA, and saves it merged or as an adapter."""

import gc
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trimtab.errors import InputError
from trimtab.evaluate.training import Training
from trimtab.formats.safetensors.whole_model import load_whole_model
from trimtab.layerwise.devices import compute_dtype
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import Model
from trimtab.system.machine import return_freed_memory
from trimtab.training import memory
from trimtab.training.examples import Example, batches_of
from trimtab.training.loop import Trainer
from trimtab.training.lora import add_lora, count_lora, merged_parameters, merged_rows
from trimtab.training.merging import write_merged
from trimtab.training.next_token import NextTokenLoss, NextTokens

Examples = Sequence[Example[NextTokens]]
NO_ROWS = memory.Lengths()


@dataclass(frozen=True)
class Hyperparameters:
    """Each field has the name and meaning of an option of `train`."""

    epochs: int
    batch_size: int
    rank: int
    learning_rate: float
    seed: int


class FineTuning:
    def __init__(
        self, model: Model, settings: Hyperparameters, longest: memory.Lengths = NO_ROWS, markers: Sequence[int] = ()
    ) -> None:
        """Refuse, from the config alone, a model that cannot be trained here. The `markers`' rows are trained too."""
        self._markers = markers
        checkpoint = model.checkpoint
        self._model = model
        self._settings = settings
        if checkpoint.quantization.method:
            raise InputError(f"{checkpoint.source.name} is quantized, which LoRA cannot merge into; name a 16-bit one.")
        # A token goes through several experts, which share the rank that a dense MLP would have.
        self._ranks = settings.rank, max(1, settings.rank // (checkpoint.active_experts or 1))
        self.trained = count_lora(checkpoint.skeleton, *self._ranks)
        dtype = compute_dtype(model.device, checkpoint.config.dtype)
        needs = memory.estimate(checkpoint, model.device, dtype, self.trained, longest)
        self._memory = needs
        if needs.least > needs.free:
            cure = "lower --rank or --sequence-length, shrink it first, or use a device with more"
            raise InputError(f"Training {checkpoint.source.name} needs {needs.describe()}; {cure}.")
        self._adapted: Any = None

    def fit(self, train: Examples, validation: Examples, journal: Journal | None) -> Training:
        settings = self._settings
        device = self._model.device
        dtype = self._model.layerwise.dtype
        rng = random.Random(settings.seed)
        hf_model = load_whole_model(self._model.checkpoint, dtype).requires_grad_(False)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)
            self._adapted = add_lora(hf_model, *self._ranks, self._markers).to(device)
        if not self._memory.keeps_activations:
            memory.recompute_layers(hf_model)
        batches = batches_of(train, settings.batch_size, rng, settings.epochs)
        return Trainer(NextTokenLoss(hf_model, device, dtype), validation, journal).fit(batches, settings.learning_rate)

    def save(self, merged: Path, adapter: Path | None) -> None:
        """Write the merged checkpoint and any adapter, and free the model."""
        checkpoint = self._model.checkpoint
        adapted = self._adapted.cpu()
        self._adapted = None
        if adapter:
            source = checkpoint.source
            config = adapted.peft_config["default"]
            config.base_model_name_or_path = source.name if source.revision else str(source.folder.resolve())
            config.revision = source.revision
            config.task_type = "CAUSAL_LM"
            adapted.save_pretrained(adapter, save_embedding_layers=False)
        hf_model = adapted.merge_and_unload()
        write_merged(
            checkpoint, merged_parameters(hf_model) | merged_rows(hf_model, self._markers), self._markers, merged
        )
        del adapted, hf_model
        gc.collect()  # peft leaves the model in reference cycles
        return_freed_memory()
