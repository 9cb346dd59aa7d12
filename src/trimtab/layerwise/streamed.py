"""Lets transformers generate with a model that it cannot load: one that is too large for the GPU, or quantized.

Each step of all the sequences goes through the layers once. Those that do not fit are uploaded anew for every step.
"""

from functools import partial
from itertools import accumulate
from typing import Any

import torch

from trimtab.layerwise.devices import free_bytes
from trimtab.layerwise.experts import run_mlps_on
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.outer import model_without_layers

RESIDENT_SHARE = 1 / 3  # of the free memory, for the layers that stay. The keys and values need the rest


def streamed_model(layerwise: LayerwiseModel) -> Any:
    checkpoint = layerwise.checkpoint
    model, stand_ins = model_without_layers(checkpoint, layerwise.device, layerwise.dtype, torch.float32)
    model.config.get_text_config().output_router_logits = False  # which would want a loss for training
    room = RESIDENT_SHARE * free_bytes(layerwise.device)
    sizes = accumulate(checkpoint.layer(index).nbytes for index in range(len(stand_ins)))
    resident = {index: layerwise.load(index, packs=False) for index, size in enumerate(sizes) if size <= room}

    def run_layer(index: int, *arguments: Any, **named: Any) -> Any:
        layer: LoadedLayer = resident.get(index) or layerwise.load(index, packs=False)
        layer.stub.mlp = partial(run_mlps_on, layer, ())
        try:
            return layer.module(*arguments, **named)
        finally:
            del layer.stub.mlp  # which would hold the layer in a cycle

    for index, stand_in in enumerate(stand_ins):
        stand_in.forward = partial(run_layer, index)  # type: ignore[method-assign]
    return model
