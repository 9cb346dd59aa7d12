"""A checkpoint as three parts that are loaded only while they run: the embedding, one layer, and the head.

No architecture's forward pass is written here. The stock model runs with stand-ins for its layers, which
catch what it would have passed to each (masks, rotary angles), or hand it finished states for its head.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trimtab.checkpoint.layout import Tensors
from trimtab.checkpoint.reader import Checkpoint
from trimtab.corpus.rows import Row
from trimtab.stream.batches import Batch, batch_rows
from trimtab.stream.devices import compute_dtype
from trimtab.terminal import progress

Call = tuple[tuple[Any, ...], dict[str, Any]]  # a layer's arguments after the states
Head = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Pass:
    """What any layer needs, besides the states, to run over some rows."""

    batches: list[Batch]
    calls: list[list[Call]]  # [batch][layer]
    mlp: str

    def run(
        self,
        layer: nn.Module,
        index: int,
        states: torch.Tensor,
        mlp_inputs: torch.Tensor | None = None,
        without_mlp: bool = False,
    ) -> torch.Tensor:
        """The states after `layer`, which stands where the original's layer `index` did.

        The layer's MLP, and so any tap inside it, sees real tokens only. What it is given is copied into
        `mlp_inputs`. With `without_mlp`, it adds nothing to the states.
        """
        result = torch.empty_like(states)
        for batch, calls in zip(self.batches, self.calls, strict=True):
            with _unpadded_mlp(layer, self.mlp, batch, without_mlp) as mlp:
                result[batch.tokens] = _call(layer, states[batch.tokens], batch, calls[index])
            if mlp_inputs is not None:
                mlp_inputs[batch.tokens] = mlp.received
        return result

    def backward(self, layer: nn.Module, index: int, states: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient at the `states` that enter the layer, given the gradient at its output."""
        result = torch.empty_like(gradient)
        for batch, calls in zip(self.batches, self.calls, strict=True):
            inputs = states[batch.tokens].requires_grad_()
            with torch.enable_grad(), _unpadded_mlp(layer, self.mlp, batch, silent=False):
                outputs = _call(layer, inputs, batch, calls[index])
            result[batch.tokens] = torch.autograd.grad(outputs, inputs, gradient[batch.tokens])[0]
        return result


class Stream:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.dtype = compute_dtype(device, checkpoint.dtype)

    def embed(self, rows: Sequence[Row]) -> tuple[torch.Tensor, Pass]:
        """The states that enter the first layer, and the means to take them further."""
        model, stand_ins = self._outer_model(with_head=False)
        ids = torch.tensor([token for row in rows for token in row.ids], device=self.device)
        states = torch.empty(len(ids), model.config.hidden_size, dtype=self.dtype, device=self.device)
        batches, calls = batch_rows(rows, self.device), []
        for batch in batches:
            model.base_model(input_ids=batch.pad(ids[batch.tokens]), use_cache=False)
            states[batch.tokens] = stand_ins[0].received[batch.real]
            calls.append([stand_in.call for stand_in in stand_ins])
        return states, Pass(batches, calls, self.checkpoint.family.mlp)

    def final_states(self, rows: Sequence[Row], label: str) -> torch.Tensor:
        states, forward = self.embed(rows)
        for index in progress(range(len(self.checkpoint.layers)), label):
            states = forward.run(self.load_layer(index), index, states)
        return states

    def load_layer(self, index: int) -> nn.Module:
        return self.fill(self.checkpoint.layers[index], self.checkpoint.read_layer(index))

    def fill(self, skeleton: nn.Module, tensors: Tensors) -> nn.Module:
        """A working copy of a skeleton's layer, holding copies of the tensors."""
        layer = copy.deepcopy(skeleton)
        weights = {name: tensors[name].to(self.device, self.dtype, copy=True) for name in layer.state_dict()}
        layer.load_state_dict(weights, assign=True)
        return layer.requires_grad_(False)

    def load_head(self) -> Head:
        """A function from the last layer's states, [n, hidden], to logits. It is float32: bfloat16 logits tie."""
        model, stand_ins = self._outer_model(with_head=True)

        def head(states: torch.Tensor) -> torch.Tensor:
            stand_ins[-1].reply = states[:, None].float()
            return model(inputs_embeds=stand_ins[-1].reply, use_cache=False).logits[:, 0]

        return head

    def _outer_model(self, *, with_head: bool) -> tuple[Any, list["_StandIn"]]:
        """The stock model with stand-ins for layers, and with either its token embedding or its head."""
        checkpoint = self.checkpoint
        stand_ins = [_StandIn() for _ in checkpoint.layers]
        model = copy.deepcopy(checkpoint.skeleton, memo={id(checkpoint.layers): nn.ModuleList(stand_ins)})
        unused = model.get_input_embeddings() if with_head else model.get_output_embeddings()
        dtype = torch.float32 if with_head else self.dtype
        for path, module in model.named_modules():
            if next(module.buffers(recurse=False), None) is not None:  # rotary frequencies are computed, not stored
                model._init_weights(module.to_empty(device=self.device, recurse=False))
            for name, _ in [] if module is unused else list(module.named_parameters(recurse=False)):
                tensor = checkpoint.read(checkpoint.stored_name(f"{path}.{name}")).to(self.device, dtype)
                setattr(module, name, nn.Parameter(tensor, requires_grad=False))
        return model, stand_ins


class _StandIn(nn.Module):
    reply: torch.Tensor | None = None

    def forward(self, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.received, self.call = states, (args, kwargs)
        return states if self.reply is None else self.reply


class _Unpadded(nn.Module):
    def __init__(self, mlp: nn.Module, batch: Batch, silent: bool) -> None:
        super().__init__()
        self.mlp, self.batch, self.silent = mlp, batch, silent

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        self.received = inputs[self.batch.real]
        return torch.zeros_like(inputs) if self.silent else self.batch.pad(self.mlp(self.received[None])[0])


@contextmanager
def _unpadded_mlp(layer: nn.Module, path: str, batch: Batch, silent: bool) -> Iterator[_Unpadded]:
    wrapper = _Unpadded(layer.get_submodule(path), batch, silent)
    layer.set_submodule(path, wrapper)
    try:
        yield wrapper
    finally:
        layer.set_submodule(path, wrapper.mlp)


def _call(layer: nn.Module, states: torch.Tensor, batch: Batch, call: Call) -> torch.Tensor:
    args, kwargs = call
    return layer(batch.pad(states), *args, **kwargs)[batch.real]
