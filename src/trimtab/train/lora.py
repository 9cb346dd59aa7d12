"""Fine-tunes a model with LoRA (Hu et al., 2021, arXiv:2106.09685). The caller supplies the batches and the loss."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trimtab.checkpoint.skeleton import path_of
from trimtab.errors import InputError
from trimtab.terminal import progress

Batch = TypeVar("Batch")
WARM_UP = 0.08  # the share of the steps over which the learning rate rises
ROUTERS = {"gate", "router"}


@contextmanager
def lora(model: Any, rank: int, trainable_tokens: Sequence[int] = ()) -> Iterator[list[nn.Parameter]]:
    """Adapt every linear layer but the routers, and yield the parameters to train. Merge them in on leaving.

    The embeddings of `trainable_tokens` are trained too, at full rank.
    """
    if model.device.type == "cpu":  # where the fused kernel's backward pass is slow
        model.set_attn_implementation("eager")
    linear = {name: type(one) for name, one in model.named_modules() if type(one) in (nn.Linear, Conv1D)}
    linear = {name: kind for name, kind in linear.items() if not name.endswith("mixer.out_proj")}  # Mamba fuses it
    embedding = path_of(model, model.get_input_embeddings())
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="|".join(name for name in linear if ROUTERS.isdisjoint(name.split("."))),
        fan_in_fan_out=Conv1D in linear.values(),
        trainable_token_indices={embedding: list(trainable_tokens)} if trainable_tokens else None,
    )
    adapted = peft.get_peft_model(model, config)
    for name in linear:  # peft would copy each input to float32, and autocast copy it back
        model.get_submodule(name).cast_input_dtype_enabled = False
    yield [one for one in adapted.parameters() if one.requires_grad]
    adapted.merge_and_unload().requires_grad_(False)


def optimize(
    parameters: list[nn.Parameter],
    batches: Sequence[Batch],
    losses: Callable[[Batch], Iterable[torch.Tensor]],
    learning_rate: float,
) -> None:
    """Take an AdamW step for each batch, with linear warm-up and decay, and the gradient's norm clipped to 1.

    `losses` yields a loss for each micro-batch, and their gradients are accumulated.
    """
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=0, fused=True)
    for step, batch in enumerate(progress(batches, "Training steps"), 1):
        done = step / (len(batches) + 1)
        optimizer.param_groups[0]["lr"] = learning_rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        for loss in losses(batch):
            loss.backward()
        if not nn.utils.clip_grad_norm_(parameters, 1).isfinite():
            raise InputError(f"Training diverged at step {step}; lower --learning-rate.")
        optimizer.step()
        optimizer.zero_grad()
