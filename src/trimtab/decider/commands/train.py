"""`trimtab decide train`."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import torch

from trimtab.decider.calibration import best_temperature, quality
from trimtab.decider.decider import Decider
from trimtab.decider.delimiters import choose_delimiters
from trimtab.decider.files import read_requests, set_aside, state_key
from trimtab.decider.head import HEAD, Head, softmax
from trimtab.decider.options import DecideTrainOptions
from trimtab.decider.results import DecideTrainResult
from trimtab.decider.stock import StockBackbone, load_whole
from trimtab.decider.training import Training, new_head, train
from trimtab.errors import InputError
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import scratch_beside
from trimtab.models.card import card_metadata
from trimtab.models.source import COMPANIONS, Source
from trimtab.outputs import check_free, publish
from trimtab.quantize.gptq import lossless_int8
from trimtab.terminal import progress

HELD_SHARE = 0.1


def run(options: DecideTrainOptions) -> DecideTrainResult:
    started = time.monotonic()
    check_free(options.out)
    fit, held = (read_requests(names, labelled=True) for names in (options.data, options.holdout))
    fit, held = (fit, held) if held else set_aside(fit, HELD_SHARE)
    held_keys = set(map(state_key, held))
    if not (fit := [one for one in fit if state_key(one) not in held_keys]):
        raise InputError("Every state in --data is also in --holdout; give the two different requests.")
    model = open_model(options.model, options.device)
    checkpoint, source = model.checkpoint, model.checkpoint.source
    check_free(options.out, source.folder)
    backbone = StockBackbone(load_whole(checkpoint, model.device, model.layerwise.dtype))
    settings = choose_delimiters(model.tokenizer, backbone.vocabulary)
    untrained = Head.of(
        "", {name: one.numpy() for name, one in new_head(backbone.hidden).state_dict().items()}, settings
    )
    decider = Decider(options.model, backbone, untrained, model.tokenizer.encode_piece)
    trained, rows = (decider.checked(decider.layout.all_rows(part)) for part in (fit, held))

    with scratch_beside(options.out, 0, checkpoint.parameters * checkpoint.dtype.itemsize) as work:
        with torch.random.fork_rng():
            training = Training(options.epochs, options.rank, options.learning_rate, options.seed)
            head = train(backbone, decider.layout, settings, fit, training)
        # A phone's embedding is int8. Rounding it here leaves the decider that is measured the one that ships.
        table = backbone.decoder.get_input_embeddings().weight
        table.copy_(torch.mul(*lossless_int8(table)))
        backbone.model.to(checkpoint.dtype).save_pretrained(folder := work / "unfinished")
        # The temperature is for the weights as they were saved, run as `decide ask` runs them.
        del backbone, decider, table
        saved = StockBackbone(load_whole(open_model(str(folder), options.device).checkpoint, model.device))
        states = zip(progress(rows, "Fitting the temperature"), saved.states([row.ids for row in rows]), strict=True)
        logits = [head.logits(row, own) for row, own in states]
        rights = [question.right or 0 for request in held for question in request.questions.values()]
        temperature = best_temperature(logits, rights)
        replace(head, settings=settings.model_copy(update={"temperature": temperature})).write(folder)
        result = DecideTrainResult(
            **dict(quality([softmax(one / temperature) for one in logits], rights)),
            trained_questions=len(trained),
            temperature=temperature,
            seconds=time.monotonic() - started,
        )
        _write_companions(source, folder, result)
        result.out = str(publish(folder, options.out))
    return result


def _write_companions(source: Source, folder: Path, result: DecideTrainResult) -> None:
    for path in (path for pattern in COMPANIONS for path in source.folder.glob(pattern) if path.is_file()):
        (copy := folder / path.relative_to(source.folder)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    card = f"""{card_metadata(source, "transformers", "text-classification", "decider")}

# A decider made from {source.public_name} with trimtab

It scores the options of a question, and is no longer meant to write text. The original's licence applies.
{result.describe()}

`{HEAD}` is its pointer head, and the JSON beside that has the temperature and the delimiter tokens. Run it with
`trimtab decide ask`.
"""
    (folder / "README.md").write_text(card, encoding="utf-8")
