"""A LoRA adapter is read as the model that peft makes of it."""

import functools
import re
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import trimtab
from tests.support.ggufs import IDS, engine_logits, error, export, rewrite, stock_logits
from tests.support.tiny import (
    ROUTED_MODELS,
    UNLIKE,
    change_json,
    load_stock,
    read_json,
    read_tensors,
    same_bytes,
    save_model,
)
from trimtab import InputError
from trimtab.engine.exports import export_name
from trimtab.evaluate.predictor import Prompt
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.whole_model import load_whole_model
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.predictor import TransformersGenerator
from trimtab.models.source import find_model
from trimtab.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG = "adapter_config.json"
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.[13]\.self_attn\.q_proj": 3, "q_proj": 20}}


def train(base, out, tokens=None, **settings):
    """Save an adapter of random values, and return peft's model."""
    stock = (
        load_stock(base).requires_grad_(True)
        if "target_parameters" in settings
        else AutoModelForCausalLM.from_pretrained(base)
    )
    torch.manual_seed(0)
    if tokens:
        stock.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = peft.get_peft_model(stock, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for parameter in filter(lambda one: one.requires_grad, adapted.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(out)
    return adapted.eval().requires_grad_(False)


def logits_of(stock):
    return stock(torch.tensor([IDS]), use_cache=False).logits[0].numpy()


def merged_logits(adapter):
    checkpoint = Checkpoint(find_model(str(adapter)))
    checkpoint.check()
    return logits_of(load_whole_model(checkpoint, torch.float32).requires_grad_(False))


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """The tiny models at a third of their depth, because peft is slow."""
    changes = {"num_hidden_layers": 2}
    return functools.cache(lambda name: save_model(name, tmp_path_factory.mktemp(name), changes=changes))


@pytest.fixture(scope="module")
def trained(shallow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, logits_of(train(shallow("llama"), folder, modules_to_save=["lm_head"]))


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-biased", {"use_rslora": True, "bias": "all", **PATTERNS}),
        ("llama-biased", {"target_modules": [*TABLES, "down_proj"], "modules_to_save": ["norm"]}),
        ("llama-biased", {"target_modules": [*TABLES, "k_proj"], "use_dora": True}),
        ("llama-biased", {"modules_to_save": TABLES, "tokens": 328}),
        ("llama-biased", {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [4]}}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
    ],
)
def test_each_tensor_is_what_peft_merges(shallow, tmp_path, monkeypatch, name, settings):
    monkeypatch.setattr("trimtab.formats.safetensors.merging.SLAB_NUMBERS", 500)
    expected = train(shallow(name), tmp_path, **settings).merge_and_unload().state_dict()
    checkpoint = Checkpoint(find_model(str(tmp_path)))
    checkpoint.check()
    assert checkpoint.source.headers.keys() == read_tensors(shallow(name)).keys()
    for key, header in checkpoint.source.headers.items():
        torch.testing.assert_close(Stored.at(header).read(), expected[key], atol=1e-6, rtol=1e-5, msg=key)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"tokens": 328}, True),
        ({"target_modules": ["lm_head"], "trainable_token_indices": [IDS[0], 3]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [IDS[0], 3]}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_a_tied_base_gives_the_logits_that_were_trained(shallow, tmp_path, settings, stays_tied):
    """peft's merge is no oracle here: it adds one table's LoRA to both."""
    expected = logits_of(train(shallow("llama"), tmp_path, **settings))
    assert find_model(str(tmp_path)).config["tie_word_embeddings"] == stays_tied
    np.testing.assert_allclose(merged_logits(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "nemotron_h"])
def test_a_model_whose_names_differ_on_disk(shallow, tmp_path, name):
    expected = logits_of(train(shallow(name), tmp_path, target_modules=["q_proj", "down_proj"]))
    np.testing.assert_allclose(merged_logits(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in UNLIKE if name in ROUTED_MODELS])
def test_a_lora_on_every_mixtures_experts(model, tmp_path, name):
    layer = 3 if name.startswith("nemotron") else 5
    stacks = [
        key
        for key, _ in load_stock(model(name)).named_parameters()
        if re.search(rf"\.{layer}\..*experts\.\w+proj$", key)
    ]
    settings = {"target_modules": [], "target_parameters": stacks, "alpha_pattern": {"down_proj": 20}}
    expected = logits_of(train(model(name), tmp_path, **settings))
    assert error(logits_of(load_stock(model(name))), expected) > 1e-3
    np.testing.assert_allclose(merged_logits(tmp_path), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "modules"),
    [("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"]), ("mixtral", "all-linear"), ("olmoe", ["gate"])],
)
def test_the_usual_targets_on_a_mixture_reach_a_gguf(shallow, tmp_path, name, modules):
    expected = logits_of(train(shallow(name), tmp_path / "adapter", target_modules=modules))
    assert read_json(tmp_path / "adapter", CONFIG)["target_parameters"]
    np.testing.assert_allclose(merged_logits(tmp_path / "adapter"), expected, atol=2e-4)
    assert error(engine_logits(export(tmp_path / "adapter", tmp_path / "m.gguf")), expected) < 0.02


def test_an_adapter_beside_whole_weights_is_applied_as_in_transformers(shallow, adapter, capsys):
    shutil.copytree(shallow("llama"), adapter, dirs_exist_ok=True)
    change_json(adapter, {"base_model_name_or_path": "/gone"}, CONFIG)
    expected = logits_of(AutoModelForCausalLM.from_pretrained(adapter).requires_grad_(False))
    assert error(stock_logits(shallow("llama")), expected) > 0.1
    np.testing.assert_allclose(merged_logits(adapter), expected, atol=1e-4)
    assert "adapter_model.safetensors, which is merged" in capsys.readouterr().err


def test_a_qlora_adapter_is_merged_into_the_base_that_is_named(shallow, trained, adapter, data, shrink, tmp_path):
    packed = shutil.copytree(shallow("llama"), tmp_path / "bnb-4bit")
    change_json(packed, {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}})
    change_json(adapter, {"base_model_name_or_path": str(packed)}, CONFIG)
    with pytest.raises(InputError, match=r"base, .*bnb-4bit, is quantized by bitsandbytes; name the 16-bit .* --base"):
        export(adapter, tmp_path / "m.gguf")

    base = shallow("llama")
    file = export(adapter, tmp_path / "m.gguf", base=base)
    assert error(engine_logits(file), trained[1]) < 0.01
    answers = [
        trimtab.run(trimtab.RunOptions(prompt="river", temperature=0, max_tokens=4, **named)).text
        for named in ({"model": adapter, "base": base, "quant": "f16"}, {"model": file})
    ]
    assert answers[0] == answers[1]
    assert trimtab.fit(trimtab.FitOptions(model=adapter, base=base))
    gate = trimtab.GateOptions(
        original=adapter, candidate=file, base=base, data=data, tokens=256, task="exact", problems=2, max_tokens=2
    )
    assert trimtab.gate(gate).kl < 1e-3
    cut = shrink(adapter, base=base, neurons=64, no_repair=True, tokens=256).out
    assert str(base.parent) not in Path(cut, "trimtab.json").read_text()
    with pytest.raises(InputError, match="--base is for a LoRA adapter"):
        trimtab.RunOptions(model=file, base=base, prompt="river")


def test_a_16_bit_base_keeps_its_type(tmp_path):
    base = save_model("llama-biased", tmp_path / "base", torch.bfloat16, {"num_hidden_layers": 1})
    expected = train(base, tmp_path / "adapter", modules_to_save=["norm"]).merge_and_unload().state_dict()
    for key, header in find_model(str(tmp_path / "adapter")).headers.items():
        assert same_bytes(Stored.at(header).read(), expected[key].bfloat16()), key


def test_export_and_shrink_take_an_adapter(shallow, trained, shrink, tmp_path):
    adapter, expected = trained
    assert error(stock_logits(shallow("llama")), expected) > 0.1
    assert error(engine_logits(export(adapter, tmp_path / "m.gguf")), expected) < 0.01
    result = shrink(adapter, neurons=64, no_repair=True, tokens=256)
    assert load_stock(result.out).config.intermediate_size == 64 and not read_json(result.out)["tie_word_embeddings"]
    name = "model.layers.0.self_attn.q_proj.weight"
    assert same_bytes(read_tensors(result.out)[name], Stored.at(find_model(str(adapter)).headers[name]).read())


def test_caches_tell_an_adapter_from_its_base_and_from_itself_changed(shallow, adapter):
    def keys(name):
        return export_name(find_model(str(name)), "f16").split("-")[-1], find_model(str(name)).fingerprint

    seen = [keys(shallow("llama")), keys(adapter)]
    assert keys(adapter) == seen[1]
    change_json(adapter, {"lora_alpha": 9}, CONFIG)
    seen.append(keys(adapter))
    train(shallow("llama"), adapter, lora_alpha=9, modules_to_save=["lm_head"], r=2)
    seen.append(keys(adapter))
    assert len({key for pair in seen for key in pair}) == 8


def test_an_adapter_and_its_base_come_from_the_hub(hub, shallow, trained, adapter):
    hub.publish("owner/base", shallow("qwen2"))
    hub.publish("owner/base", shallow("llama"), "first")
    change_json(adapter, {"base_model_name_or_path": "owner/base", "revision": "first"}, CONFIG)
    hub.publish("owner/adapter", adapter)
    np.testing.assert_allclose(merged_logits("owner/adapter"), trained[1], atol=1e-4)
    assert find_model("owner/adapter").public_name == "owner/adapter"


def test_an_adapters_own_chat_template_wins(shallow, adapter):
    shutil.copy(shallow("llama") / "tokenizer_config.json", adapter)
    change_json(adapter, {"chat_template": "a river"}, "tokenizer_config.json")
    source = find_model(str(adapter))
    tokenizer = Tokenizer(source)
    assert tokenizer.decode(tokenizer.encode_prompt([{"role": "user", "content": "x"}])) == "a river"
    assert (source.folder / "LICENSE").read_text() == "A licence.\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "/no/base"}, "is a LoRA adapter, and its base /no/base was not found"),
        ({"base_model_name_or_path": "owner/gone"}, "is a LoRA adapter, and its base owner/gone .* not on the hub"),
        ({"base_model_name_or_path": None}, "is a LoRA adapter that names no base"),
        ({"peft_type": "IA3"}, "of the kind IA3"),
        ({"init_lora_weights": "pissa"}, "started from pissa"),
        ({"lora_bias": True}, "with lora_bias"),
        ({"lora_alpha": "many"}, "damaged"),
        ({"alpha_pattern": {"(": 1}}, "damaged"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(hub, adapter, changes, message):
    change_json(adapter, changes, CONFIG)
    with pytest.raises(InputError, match=message):
        find_model(str(adapter))


@pytest.mark.parametrize(("base", "message"), [("qwen3", "its LoRA is for"), ("gpt2", "the base has no layers.0")])
def test_another_base_is_refused(shallow, adapter, base, message):
    change_json(adapter, {"base_model_name_or_path": str(shallow(base))}, CONFIG)
    with pytest.raises(InputError, match=f"does not fit .*{message}"):
        assert find_model(str(adapter)).headers


def test_an_adapters_gguf_is_named_as_one(exported, tmp_path):
    with pytest.raises(InputError, match="is a LoRA adapter, and not a model"):
        read_gguf(rewrite(exported("llama"), tmp_path / "m.gguf", {"general.type": "adapter"}))


def test_an_adapter_answers_in_stock_transformers(trained):
    adapter, expected = trained
    [(_, answer, _)] = TransformersGenerator(open_model(str(adapter), "cpu")).generate([Prompt(tuple(IDS), 1)])
    assert answer == [expected[-1].argmax()]
