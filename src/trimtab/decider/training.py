"""Trains a pointer head, a LoRA and the delimiters' embeddings together, by cross-entropy over the options."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trimtab.checkpoint.skeleton import path_of
from trimtab.decider.delimiters import LIKENESSES
from trimtab.decider.head import Head, Settings
from trimtab.decider.layout import KEV_TOKENS, Layout, Row
from trimtab.decider.schema import Choice, Request
from trimtab.decider.stock import StockBackbone
from trimtab.errors import InputError
from trimtab.terminal import progress

HEAD_WIDTH = 256
BATCH, SORTED_BATCHES = 8, 16  # rows are batched by length among this many batches
PASS_TOKENS = 2048  # a larger batch takes several passes
WARM_UP = 0.08
ROUTERS = ("gate", "router")


@dataclass(frozen=True)
class Training:
    epochs: int
    rank: int
    learning_rate: float
    seed: int


def option_logits(head: nn.ModuleDict, row: Row, states: torch.Tensor) -> torch.Tensor:
    query = head["q"](states[row.decide].float())
    return head["k"](states[row.opts].float()) @ query / math.sqrt(len(query))


def new_head(hidden: int, width: int = HEAD_WIDTH) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(hidden, width) for name in "qk"})


def train(
    backbone: StockBackbone, layout: Layout, settings: Settings, requests: Sequence[Request], training: Training
) -> Head:
    """The model is left with the LoRA merged in."""
    device, dtype, draw = backbone.model.device, backbone.model.dtype, random.Random(training.seed)
    torch.manual_seed(training.seed)
    if device.type == "cpu":  # where the fused kernel's backward pass is slow
        backbone.model.set_attn_implementation("eager")
    adapted, head = _adapted(backbone, layout, training.rank), new_head(backbone.hidden).to(device)
    weights = [one for one in (*adapted.parameters(), *head.parameters()) if one.requires_grad]
    optimizer = torch.optim.AdamW(weights, training.learning_rate, weight_decay=0, fused=True)
    batches = [batch for _ in range(training.epochs) for batch in _epoch(layout, requests, draw)]
    for step, batch in enumerate(progress(batches, "Training steps"), 1):
        done = step / (len(batches) + 1)
        optimizer.param_groups[0]["lr"] = training.learning_rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        size = max(1, PASS_TOKENS // max(len(row.ids) for row, _ in batch))
        for part in (batch[first : first + size] for first in range(0, len(batch), size)):
            with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16):
                states = backbone.forward([row.ids for row, _ in part])
            pairs = zip(part, states, strict=True)
            chances = [option_logits(head, row, own).log_softmax(0)[right] for (row, right), own in pairs]
            (-torch.stack(chances).sum() / BATCH).backward()
        if not nn.utils.clip_grad_norm_(weights, 1).isfinite():
            raise InputError(f"Training diverged at step {step}; lower --learning-rate.")
        optimizer.step()
        optimizer.zero_grad()
    adapted.merge_and_unload().requires_grad_(False)
    return Head.of("The new head", {name: one.cpu().numpy() for name, one in head.state_dict().items()}, settings)


def _adapted(backbone: StockBackbone, layout: Layout, rank: int) -> peft.PeftModel:
    decoder, embedding = backbone.decoder, backbone.decoder.get_input_embeddings()
    if layout.spellings != KEV_TOKENS:  # spare tokens were seldom or never trained, and can be all alike
        embedding.weight[layout.ids.values] = embedding.weight[[layout.text(one)[-1] for one in LIKENESSES.values]]
    linear = {name: type(one) for name, one in decoder.named_modules() if type(one) in (nn.Linear, Conv1D)}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="|".join(name for name in linear if not set(name.split(".")) & set(ROUTERS)),
        fan_in_fan_out=Conv1D in linear.values(),
        trainable_token_indices={path_of(decoder, embedding): layout.ids.values},
    )
    adapted = peft.get_peft_model(decoder, config)
    for name in linear:  # peft would copy each input to float32, and autocast copy it back
        decoder.get_submodule(name).cast_input_dtype_enabled = False
    return adapted


def _epoch(layout: Layout, requests: Sequence[Request], draw: random.Random) -> Iterator[list[tuple[Row, int]]]:
    """A choice's options come in a new order each time, so that their places teach nothing."""
    labelled = []
    for request in requests:
        request = request.model_copy(deep=True)
        for question in request.questions.values():
            if isinstance(question, Choice):
                question.criteria = dict(draw.sample(list(question.criteria.items()), len(question.criteria)))
        labelled += list(zip(layout.rows(request), (one.right or 0 for one in request.questions.values()), strict=True))
    draw.shuffle(labelled)
    for first in range(0, len(labelled), span := BATCH * SORTED_BATCHES):
        some = sorted(labelled[first : first + span], key=lambda pair: len(pair[0].ids))
        batches = [some[start : start + BATCH] for start in range(0, len(some), BATCH)]
        yield from draw.sample(batches, len(batches))
