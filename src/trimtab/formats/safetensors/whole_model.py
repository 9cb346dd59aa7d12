"""Loads a checkpoint whole, in transformers."""

import copy
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.stored import Stored
from trimtab.models.source import INDEX, WEIGHTS


def load_whole_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    disable_progress_bar()
    source = checkpoint.source
    config = copy.deepcopy(checkpoint.skeleton.config)
    if source.has(WEIGHTS) or source.has(INDEX):
        return type(checkpoint.skeleton).from_pretrained(source.folder, config=config, dtype=dtype)
    tensors = {name: Stored.at(header).read().clone() for name, header in source.headers.items()}
    return type(checkpoint.skeleton).from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
