"""Trains a pointer head, a LoRA and the delimiters' embeddings together, by cross-entropy over the options."""

import gc
import math
import random
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import nn

from trimtab.decider.backbone import TransformersBackbone, check_loadable, load_unchecked, load_whole
from trimtab.decider.calibration import Quality, best_temperature, quality
from trimtab.decider.decider import Decider
from trimtab.decider.files import read_requests, set_aside, state_key
from trimtab.decider.head import HEAD, Head, HeadSettings, choose_delimiters, softmax
from trimtab.decider.layout import KEV_TOKENS, DecisionRow, Layout
from trimtab.decider.litert.gptq import lossless_int8
from trimtab.decider.schema import ChoiceQuestion, DecisionRequest, labels_of
from trimtab.errors import InputError
from trimtab.layerwise.loading import Model
from trimtab.models.card import card_metadata, markdown_text
from trimtab.models.source import COMPANIONS, Source
from trimtab.system.progress import progress
from trimtab.training.examples import Example, batches_of
from trimtab.training.loop import Trainer, suit_attention
from trimtab.training.lora import add_lora

HEAD_WIDTH = 256
BATCH = 8
VALIDATION_SHARE = 0.1
INITIAL_TOKENS = "#?():"  # for each delimiter, the token that a spare one's embedding starts as


def read_splits(
    data: Sequence[str], holdout: Sequence[str], encoding: str | None
) -> tuple[list[DecisionRequest], list[DecisionRequest]]:
    """Return the train and validation requests, which share no state. Without `holdout`, a tenth are set aside."""
    requests = read_requests(data, encoding, labelled=True)
    validation = read_requests(holdout, encoding, labelled=True)
    if not validation:
        return set_aside(requests, VALIDATION_SHARE, "validation")
    states = set(map(state_key, validation))
    requests = [request for request in requests if state_key(request) not in states]
    if not requests:
        raise InputError("Every state in --data is also in --holdout; give the two different requests.")
    return requests, validation


def untrained_decider(model: Model) -> Decider:
    """Load the model for training. `calibrate` will need it in float32, so it is refused now unless that fits too."""
    check_loadable(model.checkpoint, model.device)
    backbone = TransformersBackbone(load_whole(model.checkpoint, model.device, model.layerwise.dtype))
    head = _as_head(_new_head(backbone.hidden), choose_delimiters(model.tokenizer, backbone.vocabulary))
    return Decider(model.checkpoint.source.name, backbone, head, model.tokenizer.encode_piece)


class _OptionLoss(nn.Module):
    """Gives the cross-entropy over the options. An example's target is its row and its label."""

    def __init__(self, backbone: TransformersBackbone, head: nn.ModuleDict) -> None:
        super().__init__()
        self._backbone = backbone
        self.decoder = backbone.decoder
        self.head = head

    def forward(self, examples: Sequence[Example[tuple[DecisionRow, int]]]) -> torch.Tensor:
        with torch.autocast(self.decoder.device.type, torch.bfloat16, self.decoder.dtype == torch.bfloat16):
            states = self._backbone.forward([example.ids for example in examples])
        pairs = zip((example.target for example in examples), states, strict=True)
        log_probs = [_option_logits(self.head, row, own).log_softmax(0)[label] for (row, label), own in pairs]
        return -torch.stack(log_probs).sum()


def train(
    decider: Decider, requests: list[DecisionRequest], epochs: int, rank: int, learning_rate: float, seed: int
) -> Head:
    """Return a new head, and leave the decider's model with the LoRA merged in."""
    backbone = cast(TransformersBackbone, decider.backbone)
    layout = decider.layout
    rng = random.Random(seed)
    device = backbone.model.device
    embedding = backbone.decoder.get_input_embeddings()
    if layout.spellings != KEV_TOKENS:  # spare tokens were seldom or never trained, and can be all alike
        embedding.weight[layout.ids.values] = embedding.weight[[layout.text(text)[-1] for text in INITIAL_TOKENS]]
    suit_attention(backbone.decoder, device)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        adapted = add_lora(backbone.decoder, rank, trainable_tokens=layout.ids.values)
        head = _new_head(backbone.hidden).to(device)
    batches = [batch for _ in range(epochs) for batch in batches_of(_examples(layout, requests, rng), BATCH, rng)]
    training = Trainer(_OptionLoss(backbone, head)).fit(batches, learning_rate)
    if training.diverged:  # with no validation loss, nothing says which earlier state was still good
        raise InputError(f"Training diverged at step {len(training.train_loss) + 1}; lower --learning-rate.")
    adapted.merge_and_unload().requires_grad_(False)
    return _as_head(head, decider.head.settings)


def save_backbone(decider: Decider, dtype: torch.dtype, folder: Path) -> None:
    """Save the model with its embedding rounded to int8, as a phone's is, so that what is measured is what ships."""
    backbone = cast(TransformersBackbone, decider.backbone)
    table = backbone.decoder.get_input_embeddings().weight
    table.copy_(torch.mul(*lossless_int8(table)))
    backbone.model.to(dtype).save_pretrained(folder)


def calibrate(
    folder: Path, device: torch.device, head: Head, rows: Sequence[DecisionRow], labels: Sequence[int]
) -> tuple[float, Quality]:
    """Fit the temperature to the weights saved in `folder`, run as `decide ask` runs them, and write the head there."""
    gc.collect()  # peft leaves the trained model in reference cycles
    states = TransformersBackbone(load_unchecked(folder, device)).states([row.ids for row in rows])
    logits = [head.logits(row, own) for row, own in zip(progress(rows, "Fitting the temperature"), states, strict=True)]
    temperature = best_temperature(logits, labels)
    replace(head, settings=head.settings.model_copy(update={"temperature": temperature})).write(folder)
    return temperature, quality([softmax(question_logits / temperature) for question_logits in logits], labels)


def write_companions(source: Source, folder: Path, figures: str) -> None:
    """Copy the tokenizer and the licence, and write the model card."""
    for path in (path for pattern in COMPANIONS for path in source.folder.glob(pattern) if path.is_file()):
        copy = folder / path.relative_to(source.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    card = f"""{card_metadata(source, "transformers", "text-classification", "decider")}

# A decider made from {markdown_text(source.public_name)} with trimtab

It scores the options of a question, and is no longer meant to write text. The original's licence applies.
{figures}

`{HEAD}` is its pointer head, and the JSON beside that has the temperature and the delimiter tokens. Run it with
`trimtab decide ask`.
"""
    (folder / "README.md").write_text(card, encoding="utf-8")


def _new_head(hidden: int) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(hidden, HEAD_WIDTH) for name in "qk"})


def _as_head(head: nn.ModuleDict, settings: HeadSettings) -> Head:
    return Head.of("The new head", {name: tensor.cpu().numpy() for name, tensor in head.state_dict().items()}, settings)


def _option_logits(head: nn.ModuleDict, row: DecisionRow, states: torch.Tensor) -> torch.Tensor:
    query = head["q"](states[row.decide].float())
    return head["k"](states[row.opts].float()) @ query / math.sqrt(len(query))


def _examples(
    layout: Layout, requests: Sequence[DecisionRequest], rng: random.Random
) -> list[Example[tuple[DecisionRow, int]]]:
    """Return one epoch's examples. A choice's options are shuffled, so their places teach nothing."""
    labelled = list[tuple[DecisionRow, int]]()
    for request in requests:
        request = request.model_copy(deep=True)
        for question in request.questions.values():
            if isinstance(question, ChoiceQuestion):
                question.criteria = dict(rng.sample(list(question.criteria.items()), len(question.criteria)))
        labelled += zip(layout.rows(request), labels_of([request]), strict=True)
    return [Example(row.ids, (row, label)) for row, label in labelled]
