"""Chats with images, through the original's vision tower. The oracle is transformers' whole model."""

import functools
import inspect
import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import trimtab
from tests.support.ggufs import export
from tests.support.seeing import SEEING, image_chat, picture, save_seeing
from tests.support.tiny import change_json, load_stock, sentence, write_lines
from trimtab.data.files import DataFormat, read_data
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Prompt
from trimtab.formats.gguf.header import read_gguf
from trimtab.layerwise.loading import open_model
from trimtab.pipeline.predictors import checkpoint_predictor, open_gguf_predictor

NAMES = [name for name in SEEING if name != "gemma4_unified"]  # whose image processor needs torchvision
SHOWN = [[picture(0)], [picture(1, (40, 90)), picture(2)], []]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda name: save_seeing(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    rng = random.Random(0)
    chats = [image_chat([picture(seed)], "what stone?", sentence(rng, 12)) for seed in range(40)]
    return write_lines(tmp_path_factory.mktemp("pictured") / "chats.jsonl", chats)


def opened(folder, path, shown=SHOWN):
    chats = [image_chat(images, "a river " * (1 + len(images)), "the old lamp finds a stone.") for images in shown]
    [dataset] = read_data([str(write_lines(path, chats))], DataFormat(reads_images=True))
    return open_model(str(folder), "cpu").for_images_in([dataset]), dataset.records


def stock_inputs(stock, folder, ids, images):
    ids = torch.tensor([ids])
    inputs = {
        "input_ids": ids.masked_fill(ids < 0, stock.config.image_token_id),
        "attention_mask": torch.ones_like(ids),
    }
    if images:
        options = {"patch_size": 8} if stock.config.model_type == "mistral3" else {}
        pictures = [[Image.open(io.BytesIO(image)) for image in images]]
        inputs |= AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt", **options)
        inputs |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), (ids < 0).long())
    return {name: value for name, value in inputs.items() if name in inspect.signature(stock.forward).parameters}


@pytest.mark.parametrize("name", NAMES)
def test_the_checkpoint_and_its_gguf_predict_and_answer_as_the_whole_model_does(name, seeing, tmp_path):
    folder = seeing(name)
    model, records = opened(folder, tmp_path / "chats.jsonl")
    stock = load_stock(folder, AutoModelForImageTextToText)
    rows = list(model.row_maker.each_row(records))
    prompts = [Prompt(model.row_maker.prompt_ids(record, record.prompt), 6) for record in records]
    expected = []
    answers = {}
    for row, prompt, images in zip(rows, prompts, SHOWN, strict=True):
        logits = stock(**stock_inputs(stock, folder, row.ids, images)).logits[0]
        expected.append(logits[list(row.predicting)].log_softmax(-1))
        answer = stock.generate(**stock_inputs(stock, folder, prompt.ids, images), max_new_tokens=6)
        answers[prompt] = [token for token in answer[0, len(prompt.ids) :].tolist() if token]

    original = checkpoint_predictor(model)
    file = open_gguf_predictor(export(folder, tmp_path / "m.gguf"), original=model)
    for predictor, tolerance in ((original, 1e-4), (file, 2e-2)):
        found = np.concatenate([block.log_probs for block in predictor.predict(rows, "rows", tmp_path)])
        assert found == pytest.approx(torch.cat(expected).numpy(), abs=tolerance)
        assert {prompt: answer for prompt, answer, _ in predictor.generator.generate(prompts)} == answers


def test_tiles_are_laid_out_as_by_transformers_processor(tmp_path):
    folder = save_seeing("idefics3", tmp_path / "model")
    change_json(folder, {"size": {"longest_edge": 48}}, "preprocessor_config.json")
    model, [record] = opened(folder, tmp_path / "chats.jsonl", SHOWN[:1])
    [text] = model.sight.texts(record.images.values()).by_key.values()
    parts = AutoImageProcessor.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(*parts, image_seq_len=4)
    [ids] = processor(text="<image>", images=[Image.open(io.BytesIO(picture(0)))])["input_ids"]
    assert "<row_2_col_3>" in text
    assert text == processor.decode(ids)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("idefics3", {"size": "80KB", "vocabulary": "300", "effort": "best"}, marks=pytest.mark.exhaustive),
        ("qwen3_vl", {"size": "90KB", "layers": "5"}),
        ("gemma3", {"neurons": "64"}),
    ],
)
def test_images_calibrate_and_gate(name, options, seeing, pictured, shrink, tmp_path):
    out = tmp_path / ("small.gguf" if "size" in options else "small")
    result = shrink(seeing(name), data=pictured, out=out, tokens=512, max_tokens=8, task="exact", problems=4, **options)
    again = trimtab.gate(trimtab.GateOptions(original=seeing(name), candidate=out, data=pictured, task="none"))
    assert result.red_arm.caught
    assert 0 < again.kl == pytest.approx(result.kl, rel=0.5)
    assert (tmp_path / "mmproj-small.gguf").exists() == ("size" in options)
    is_whole = result.bytes_original == (seeing(name) / "model.safetensors").stat().st_size
    assert is_whole != ("size" in options)  # a GGUF's size is compared with that of the language model alone
    if "vocabulary" in options:
        assert {"<image>", "<global-img>"} <= set(read_gguf(out).metadata["tokenizer.ggml.tokens"])
    if "layers" in options:
        assert result.plan.removed_layers[0] > 2  # which the tower adds to


def test_a_file_that_is_no_picture_is_refused_by_its_record(seeing, shrink, tmp_path):
    chats = [image_chat([b"text %d" % number], "what?", "a stone.") for number in range(30)]
    with pytest.raises(InputError, match=r"line \d+: an image cannot be read .* save it as PNG"):
        shrink(seeing("idefics3"), data=write_lines(tmp_path / "chats.jsonl", chats), neurons="64")


@pytest.mark.parametrize("mode", ["RGBA", "L", "P"])
def test_a_picture_may_be_in_any_mode(mode, tmp_path):
    folder = save_seeing("gemma3", tmp_path / "model")
    change_json(folder, {"do_convert_rgb": None}, "preprocessor_config.json")
    saved = io.BytesIO()
    Image.open(io.BytesIO(picture(0))).convert(mode).save(saved, "PNG")
    model, records = opened(folder, tmp_path / "chats.jsonl", [[saved.getvalue()]])
    [row] = model.row_maker.each_row(records)
    assert sum(token < 0 for token in row.ids) == 4


def test_companions_of_the_same_model_are_kept_and_those_of_another_are_refused(seeing, tmp_path):
    out = tmp_path / "m.gguf"
    export(seeing("idefics3"), out).unlink()
    export(seeing("idefics3"), out, "q8_0").unlink()
    assert {path.name for path in tmp_path.glob("m*")} == {"m.Modelfile", "mmproj-m.gguf"}
    with pytest.raises(InputError, match=r"mmproj-m\.gguf already exists"):
        export(seeing("gemma3"), out)
    with pytest.raises(InputError, match=r"m\.Modelfile already exists"):
        export(seeing("gemma3"), out, drop_vision=True)
