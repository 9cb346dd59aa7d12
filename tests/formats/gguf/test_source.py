"""A GGUF as the source of `export` and `shrink`. test_converter.py does the same with llama.cpp's own files."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import trimtab
from tests.support.ggufs import engine_logits, error, export, rewrite, same_tensors, stock_logits, tensors_of
from tests.support.sweeps import sweep
from tests.support.tiny import TEMPLATE, YARN, change_json, save_model
from trimtab.errors import InputError
from trimtab.formats.gguf.header import read_gguf

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLOWER = ["qwen3_next", "granitemoehybrid-routed", "gemma4_text", "olmoe"]
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1, 1.5, 2, 3], "long_factor": [2, 3, 5, 9]}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "head_dim": 64, "max_position_embeddings": 131072}),
        ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 128}),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}),
        ("nemotron_h", {}),
        ("deepseek_v2", {}),
    ],
)
def test_a_file_comes_back_as_it_was(name, changes, tmp_path):
    first = export(save_model(name, tmp_path / "model", changes=changes), tmp_path / "tiny-F16.gguf")
    keys, again = (read_gguf(file).metadata for file in (first, export(first, tmp_path / "again.gguf")))
    differing = {key for key in keys.keys() | again.keys() if keys.get(key) != again.get(key)}
    assert {key for key in differing if not key.startswith("trimtab.")} == {"general.name"}
    assert again["general.name"] == "tiny"
    assert same_tensors(first, tmp_path / "again.gguf")


@pytest.mark.parametrize("quant", ["bf16", "q8_0"])
def test_bf16_and_q8_0_are_sources(quant, exported, tmp_path):
    source = exported("qwen3_moe", quant)
    again = tensors_of(export(source, tmp_path / "again.gguf"))
    for name, tensor in tensors_of(source).items():
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(again[name].data, expected, rtol=4e-3, atol=1e-7)


@pytest.mark.parametrize("name", sweep(["llama", "gpt_oss", *SLOWER], exhaustive=SLOWER))
def test_a_pruned_checkpoint_of_it_is_that_of_its_own_checkpoint(name, shrink, tmp_path):
    folder = save_model(name, tmp_path / "model", torch.float16)
    change_json(folder, {"bos_token": "<|end|>"}, "tokenizer_config.json")
    source = export(folder, tmp_path / "m.gguf")
    options = {"neurons": "32", "tokens": 512, "no_repair": True, "task": "none"}
    ours, theirs = (shrink(model, **options) for model in (source, folder))
    assert error(stock_logits(ours.out), stock_logits(theirs.out)) < 0.01
    assert ours.bytes_original == source.stat().st_size
    tokenizer = AutoTokenizer.from_pretrained(ours.out)
    assert tokenizer.chat_template == TEMPLATE
    text = "a <|turn|> stone, né 12"
    assert tokenizer.encode(text, add_special_tokens=False) == AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize(("name", "options"), [("granitemoe", {"experts": "6"}), ("llama", {"vocabulary": "290"})])
def test_shrink_makes_a_gguf_of_a_gguf(name, options, exported, shrink, llama_cpp, tmp_path):
    out = tmp_path / "small.gguf"
    size = exported(name, "q8_0").stat().st_size * 7 // 10
    result = shrink(
        exported(name, "q8_0"),
        size=f"{size // 1000}KB",
        out=out,
        tokens=1024,
        task="exact",
        problems=4,
        max_tokens=8,
        **options,
    )
    ids = list(range(2, 60))
    assert result.bytes <= size
    assert not list((tmp_path / "cache").glob("*.gguf"))  # the original answers from its own file
    assert error(llama_cpp.logits(out, ids), engine_logits(out, ids)) < 0.05
    assert read_gguf(out).metadata["tokenizer.chat_template"] == TEMPLATE


def test_fewer_bits_are_refused_with_the_name_of_a_better_file(exported, tmp_path):
    coarse = shutil.copy(exported("llama", "q4_0"), tmp_path / "tiny-Q4_0.gguf")
    shutil.copy(exported("qwen2"), tmp_path / "tiny-Instruct-F16.gguf")
    with pytest.raises(InputError, match=r"quantized to Q4_0 already.* a BF16, F16 or Q8_0 file of it"):
        export(coarse, tmp_path / "out.gguf")
    shutil.copy(exported("llama", "q8_0"), tmp_path / "tiny-Q8_0.gguf")
    with pytest.raises(InputError, match=r"name \S*tiny-Q8_0.gguf"):
        trimtab.shrink(trimtab.ShrinkOptions(model=coarse, neurons="32", data="sample:python", out=tmp_path / "out"))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "no setting for its attention.max_alibi_bias"),
        ({"llama.attention.causal": False}, {}, "no setting for its attention.causal"),
        ({}, {"blk.0.attn_q_norm.weight": torch.ones(8).numpy()}, "no place for its blk.0.attn_q_norm"),
        ({}, {"blk.2.ffn_up.weight": None}, "no blk.2.ffn_up.weight"),
        ({}, {"rope_freqs.weight": torch.tensor([3.0, 1, 2, 1]).numpy()}, "no known kind of rotary scaling"),
        ({"llama.attention.head_count": "four"}, {}, "cannot be a source"),
        ({"llama.block_count": 4_000_000_000}, {}, "damaged"),
        ({"general.architecture": "falcon"}, {}, "'falcon', which is not read from a GGUF"),
    ],
)
def test_a_file_that_transformers_would_run_otherwise_is_refused(keys, tensors, cause, exported, tmp_path):
    changed = rewrite(exported("llama"), tmp_path / "changed.gguf", keys, tensors)
    with pytest.raises(InputError, match=cause):
        export(changed, tmp_path / "out.gguf")
