"""Generating a layer at a time, and experts in grouped products, against transformers' whole model."""

import pytest
import torch
from transformers import GenerationConfig

from tests.support.quantizers import decode_model, quantize_model
from tests.support.sweeps import sweep
from tests.support.tiny import UNLIKE, load_stock, random_rows, two_layers
from trimtab.layerwise import streamed
from trimtab.layerwise.experts import run_mlps
from trimtab.layerwise.grouped import run_grouped
from trimtab.layerwise.loading import open_model

ONE_OF_EACH_KIND = ["llama", "gpt_oss", "qwen3_5", "deepseek_v3"]
PROMPTS = torch.tensor([[0, 0, 0, 7, 80, 9], [5, 6, 70, 8, 90, 10]])


def logits_of(model):
    model.generation_config = GenerationConfig(pad_token_id=0, output_logits=True, return_dict_in_generate=True)
    return torch.stack(model.generate(PROMPTS, attention_mask=(PROMPTS > 0).long(), max_new_tokens=4).logits)


@pytest.mark.parametrize("name", sweep(UNLIKE, exhaustive=set(UNLIKE) - set(ONE_OF_EACH_KIND)))
def test_a_streamed_model_generates_as_a_whole_one(name, tmp_path, monkeypatch):
    folder = two_layers(name, tmp_path)
    layerwise = open_model(str(folder), "cpu").layerwise
    one_layer = layerwise.checkpoint.layer(0).nbytes / streamed.RESIDENT_SHARE
    monkeypatch.setattr(streamed, "free_bytes", lambda _: one_layer + 1)
    found = logits_of(streamed.streamed_model(layerwise))
    whole = load_stock(folder)
    whole.config.output_router_logits = False  # with which transformers cannot generate
    torch.testing.assert_close(found, logits_of(whole), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "format"), [("qwen3_moe", "fp8-block"), ("gpt_oss", "mxfp4-gpt-oss")])
def test_a_quantized_checkpoint_generates_as_its_decoded_weights(name, format, tmp_path):
    folder = quantize_model(two_layers(name, tmp_path), format)
    found = logits_of(streamed.streamed_model(open_model(str(folder), "cpu").layerwise))
    expected = logits_of(load_stock(decode_model(folder, format, tmp_path / "decoded")))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "nemotron_h-routed"])
def test_grouped_products_give_what_one_expert_after_another_does(name, model):
    layerwise = open_model(str(model(name)), "cpu").layerwise
    checkpoint = layerwise.checkpoint
    layer = layerwise.load(next(index for index in range(6) if checkpoint.layer(index).experts))
    forward = layerwise.over(random_rows([3, 30]), [])
    attention = forward.attend(layer, forward.embed())
    found = list(run_grouped(layer, attention.inputs, attention.routing))
    torch.testing.assert_close(found, list(run_mlps(layer, attention)))
