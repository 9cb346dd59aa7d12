"""Tries what distillation leaves out: training a GGUF's integer codes, a block of layers at a time. Prints JSON lines.

    python benchmarks/codes.py MODEL MODEL-q4_0.gguf --data data/gsm8k-calibration.jsonl

The scales are distilled first. Each code then gets a latent shift, whose gradient passes straight through the rounding.
The losses are the validation rows' KL, by step.
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from runs import report
from torch.nn.utils import parametrize
from trimtab.compress.distill import RATE_PER_KL

from trimtab.data.calibration import training_rows
from trimtab.data.files import read_data
from trimtab.data.splits import split_records
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.safetensors.skeleton import layers_of
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.models.provenance import seen_records
from trimtab.training.examples import batches_of
from trimtab.training.loop import Trainer
from trimtab.training.next_token import NextTokenLoss
from trimtab.training.student import Student
from trimtab.training.teacher import StudentVocabulary, teach

BATCH = 5


class Codes(torch.nn.Module):
    def __init__(self, module, file):
        super().__init__()
        gains = module.parametrizations.weight[0]
        weight = module.parametrizations.weight.original
        tensors = [file.tensors[name] for name in gains.spans]
        scales = np.concatenate([np.fromfile(one.path, np.float16, one.size // 2, offset=one.start) for one in tensors])
        self.step = torch.from_numpy(scales[::9].astype(np.float32))[gains.blocks.long()]  # a block has 9 such words
        self.codes = (weight.view(*self.step.shape[:2], 32) / self.step).nan_to_num().round()
        self.shift = torch.nn.Parameter(torch.zeros_like(self.codes))

    def forward(self, weight):
        moved = (self.codes + self.shift).round().clamp(-8, 7) - self.codes
        return weight + (self.step * (self.shift + (moved - self.shift).detach())).view_as(weight)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--block", type=int, default=10, help="layers, from the last ones back")
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.05, 0.1], help="in steps of the grid")
    args = parser.parse_args()
    model = open_model(args.model, "cpu")
    file = read_gguf(args.gguf)
    rows = training_rows(split_records(read_data([args.data]), []), model.row_maker, args.tokens, seen_records(file))
    with tempfile.TemporaryDirectory() as work:
        vocabulary = StudentVocabulary(range(model.row_maker.vocabulary))
        journal = Journal(Path(work))
        train, validation = (teach(model.layerwise, one, vocabulary, journal) for one in (rows.train, rows.validation))
    stock = Student(Conversion(model.checkpoint), file, model.device, torch.float32).model
    loss = NextTokenLoss(stock, model.device, torch.float32)
    batches = batches_of(train, BATCH, random.Random(0))
    with torch.no_grad():
        start = float(loss(validation)) / sum(one.terms for one in validation)
    report(trained="scales", losses=Trainer(loss, validation).fit(batches, RATE_PER_KL * start).validation_loss)
    for block in range(args.blocks):
        stock.requires_grad_(False)
        layers = layers_of(stock)[::-1][block * args.block :][: args.block]
        for module in [one for one in layers.modules() if isinstance(one, torch.nn.Linear)]:
            parametrize.register_parametrization(module, "weight", Codes(module, file), unsafe=True)
        for rate in args.rates:
            losses = Trainer(loss, validation).fit(batches, rate).validation_loss
            report(trained="codes", block=block, rate=rate, losses=losses)


if __name__ == "__main__":
    main()
