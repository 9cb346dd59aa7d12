"""Loads a checkpoint whole, in stock transformers."""

import copy
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from trimtab.checkpoint.reader import Checkpoint
from trimtab.checkpoint.skeleton import auto_class
from trimtab.checkpoint.stored import Stored
from trimtab.models.source import AdaptedSource


def load_stock(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    disable_progress_bar()
    source = checkpoint.source
    if not isinstance(source, AdaptedSource):
        return auto_class(checkpoint.skeleton.config).from_pretrained(source.folder, dtype=dtype)
    tensors = {name: Stored.at(header).read().clone() for name, header in source.headers.items()}
    config = copy.deepcopy(checkpoint.skeleton.config)
    return type(checkpoint.skeleton).from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
