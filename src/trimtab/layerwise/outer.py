"""The parts of a model around its layers: the embedding, masks and rotary angles, and the head.

The model runs with stand-ins for its layers, which catch what it would have passed to one, or hand it finished
states for its head.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import compute_buffers, decoder_of, path_of
from trimtab.formats.safetensors.spill import Spillable
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.transfers import upload
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise.packed_attention import PackedMask, Packing, with_packed_attention
from trimtab.layerwise.products import linear
from trimtab.layerwise.vision.showing import Shown

Head = Callable[[torch.Tensor], torch.Tensor]  # it takes the last layer's states, [n, features]


class Entrance:
    """Works out what transformers' model gives a layer, anew for each call, because masks grow with the tokens."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, packs: bool) -> None:
        model, self._stand_ins = _outer_model(checkpoint, device, dtype)
        self._decoder = decoder_of(model)
        self._implementation = self._decoder.config._attn_implementation
        if packs:
            self._decoder.config = with_packed_attention(self._decoder.config)

    def call(
        self, ids: torch.Tensor, index: int, packing: Packing | None = None, shown: Shown | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return layer `index`'s arguments for ids on the host. The first is the input of the model's first layer."""

        def completed(argument: Any) -> Any:
            is_mask = isinstance(argument, PackedMask)
            return PackedMask(argument.allows, packing, self._implementation) if is_mask else argument

        # With a mask of ones, transformers does not look for packed rows of its own kind in the positions.
        packed = {}
        if packing:
            positions = packing.positions[None]
            packed = {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
        self._stand_ins[index].stops = True
        try:
            with shown.to(self._decoder) if shown else nullcontext():
                self._decoder(input_ids=ids, use_cache=False, **packed)
        except _Reached as reached:
            arguments, named = reached.args
            return tuple(map(completed, arguments)), {name: completed(value) for name, value in named.items()}
        finally:
            self._stand_ins[index].stops = False
        raise RuntimeError(f"The model never called layer {index}")


def load_head(checkpoint: Checkpoint, device: torch.device, state_shape: tuple[int, ...], dtype: torch.dtype) -> Head:
    """Return a function from final states to float32 logits, whose matrix product is in `dtype`."""
    model, stand_ins = model_without_layers(checkpoint, device, torch.float32, dtype, embeds=False)
    return lambda states: _finish(model, stand_ins[-1], states, state_shape).logits[:, 0]


def model_without_layers(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, head_dtype: torch.dtype, embeds: bool = True
) -> tuple[Any, list["_StandIn"]]:
    """Return the model with its head, and the stand-ins for its layers."""
    model, stand_ins = _outer_model(checkpoint, device, dtype, embeds)
    path = path_of(model, model.get_output_embeddings())
    model.set_submodule(path, _Slabs(checkpoint.outer_weight(f"{path}.weight"), device, head_dtype))
    return model, stand_ins


def load_final_norm(checkpoint: Checkpoint, device: torch.device, state_shape: tuple[int, ...]) -> Head:
    """Return a function from final states to what the head's matrix takes."""
    model, stand_ins = _outer_model(checkpoint, device, torch.float32, embeds=False)
    return lambda states: _finish(decoder_of(model), stand_ins[-1], states, state_shape).last_hidden_state[:, 0]


def _finish(model: Any, last: "_StandIn", states: torch.Tensor, state_shape: tuple[int, ...]) -> Any:
    config = model.config.get_text_config()
    decoder = decoder_of(model)
    config.hidden_size_per_layer_input = decoder.hidden_size_per_layer_input = 0  # no layer runs to use Gemma 4's
    last.reply = states.float().view(len(states), 1, *state_shape)[..., : config.hidden_size]
    ids = torch.zeros(len(states), 1, dtype=torch.long, device=states.device)
    # Eager attention's mask, when it is given one, is made without waiting for a GPU.
    config._attn_implementation_internal = "eager"
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)


def _outer_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, embeds: bool = True
) -> tuple[Any, list["_StandIn"]]:
    """Return the model with only its decoder's small weights, and its stand-ins. A vision tower stays empty.

    Unless it `embeds`, it takes only token 0, whose embedding is zeros.
    """
    stand_ins = list(map(_StandIn, checkpoint.layers))
    model = copy.deepcopy(checkpoint.skeleton, memo={id(checkpoint.layers): nn.ModuleList(stand_ins)})
    decoder = decoder_of(model)
    tables = checkpoint.token_parameters
    compute_buffers(decoder, decoder, device)
    for path, module in decoder.named_modules(prefix=path_of(model, decoder)):
        if f"{path}.weight" in tables:
            zeros = torch.zeros(1, module.embedding_dim, device=device, dtype=dtype)
            module.weight = nn.Parameter(zeros, requires_grad=False)
            module.padding_idx = None
            if embeds:
                module.register_forward_pre_hook(partial(_look_up, checkpoint.outer_weight(f"{path}.weight").codes))
            continue
        for name, _ in list(module.named_parameters(recurse=False)):
            tensor = checkpoint.outer_weight(f"{path}.{name}").decode(dtype, device)
            setattr(module, name, nn.Parameter(tensor, requires_grad=False))
    return model, stand_ins


def _look_up(stored: Stored, embedding: nn.Embedding, arguments: tuple[torch.Tensor]) -> torch.Tensor:
    """Give an embedding only the rows that these ids need, and return the ids' places among those."""
    [ids] = arguments
    used, places = ids.cpu().unique(return_inverse=True)
    device = embedding.weight.device
    rows = upload(stored.read()[used], device).to(embedding.weight.dtype)
    embedding.weight = nn.Parameter(rows, requires_grad=False)
    return upload(places, device)


class _Reached(Exception):
    """Stops transformers' model at a stand-in, and carries the arguments that it was called with."""


class _StandIn(nn.Module):
    stops = False
    reply: torch.Tensor | None = None

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.block_type = getattr(layer, "block_type", None)  # by which Nemotron-H chooses a mask

    def forward(self, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.stops:
            raise _Reached((states, *args), kwargs)
        return states if self.reply is None else self.reply


class _Slabs(nn.Module):
    """A linear map whose matrix is in pieces that can spill."""

    def __init__(self, weight: Weight, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.slabs = [Spillable(slab.to(dtype)) for _, slab in weight.slabs(device)]

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        rows = states.flatten(0, -2).to(self.slabs[0].dtype)
        logits = torch.cat([linear(rows, slab.get()) for slab in self.slabs], -1)
        return logits.float().unflatten(0, states.shape[:-1])
