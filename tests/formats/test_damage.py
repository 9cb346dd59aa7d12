"""Files of the right length with the wrong bytes: a tail of zeros, or tensors that differ from their digest."""

import hashlib
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import trimtab
from tests.support.ggufs import export, rewrite, split
from tests.support.oracles import LLAMA_CPP, call, require
from tests.support.saes import random_tensors
from tests.support.tiny import change_json, read_tensors, save_model, write_tensors
from trimtab import InputError
from trimtab.formats.gguf.copy import copy_with_text
from trimtab.formats.gguf.digest import KEY, seal
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.gguf_source import find_gguf
from trimtab.models.shards import read_headers
from trimtab.models.source import find_model
from trimtab.pipeline.predictors import open_gguf_predictor


def zero_tail(path, count):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))
    return path


def flip(tensor):
    content = bytearray(tensor.path.read_bytes())
    content[tensor.start + tensor.size // 2] ^= 1
    tensor.path.write_bytes(content)


def check(folder):
    Checkpoint(find_model(str(folder))).check()


@pytest.fixture
def file(exported, tmp_path):
    return shutil.copy(exported("llama", "q8_0"), tmp_path / "m.gguf")


@pytest.mark.parametrize("count", [100, 4096, 30_001])
@pytest.mark.parametrize(("name", "quant"), [("llama", "f16"), ("llama", "q4_0"), ("granitemoe", "q4_0")])
def test_a_gguf_that_ends_in_zeros_is_not_run(exported, tmp_path, name, quant, count):
    path = zero_tail(shutil.copy(exported(name, quant), tmp_path / "m.gguf"), count)
    with pytest.raises(InputError, match=f"ends in zeros.* of {list(read_gguf(path).tensors)[-1]}; .*download"):
        trimtab.run(trimtab.RunOptions(model=path, prompt="the"))


def test_the_hubs_checksum_or_the_user_has_the_last_word_on_zeros(file, monkeypatch):
    zero_tail(file, 4096)
    with pytest.raises(InputError, match="set TRIMTAB_ALLOW_ZEROS=1"):
        find_gguf(str(file))
    noted = file.parent / ".cache/huggingface/download/m.gguf.metadata"
    noted.parent.mkdir(parents=True)
    noted.write_text(f"{'1' * 40}\n{hashlib.sha256(file.read_bytes()).hexdigest()}\n")
    assert find_gguf(str(file)).tensors
    noted.write_text(f"{'1' * 40}\n{'2' * 64}\n")
    with pytest.raises(InputError, match=r"download it again\.$"):
        find_gguf(str(file))
    monkeypatch.setenv("TRIMTAB_ALLOW_ZEROS", "1")
    assert find_gguf(str(file)).tensors


def test_mlxs_models_and_adapters_are_named_as_such(model, tmp_path):
    swapped = shutil.copytree(model("qwen3_5_text"), tmp_path / "swapped")
    write_tensors(swapped, {name: one.mT if "conv1d" in name else one for name, one in read_tensors(swapped).items()})
    quantized = shutil.copytree(model("llama"), tmp_path / "quantized")
    settings = {"bits": 4, "group_size": 64}
    change_json(quantized, {"quantization": settings, "quantization_config": settings})
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"fine_tune_type": "lora", "model": "x"}')
    for folder, said in ((swapped, "MLX's layout"), (quantized, "4 bits by MLX"), (adapter, "mlx_lm.fuse")):
        with pytest.raises(InputError, match=said):
            export(folder, tmp_path / "m.gguf")


def test_each_part_of_a_split_gguf_is_checked(file, tmp_path):
    parts = split(file, tmp_path)
    zero_tail(parts[1], 1000)
    with pytest.raises(InputError, match=f"{parts[1].name} is damaged: it ends in zeros"):
        find_gguf(str(parts[0]))


def test_each_shard_is_checked(tmp_path):
    folder = save_model("llama", tmp_path / "model", max_shard_size="100KB")
    for shard in folder.glob("*.safetensors"):
        content = shard.read_bytes()
        zero_tail(shard, 1000)
        with pytest.raises(InputError, match=f"{shard.name} is damaged: it ends in zeros.* of model"):
            export(folder, tmp_path / "m.gguf")
        shard.write_bytes(content)


def test_only_a_norm_that_is_stored_as_an_offset_may_be_zero(model, tmp_path):
    gemma, llama = (shutil.copytree(model(name), tmp_path / name) for name in ("gemma3_text", "llama"))
    for folder in (gemma, llama):
        zero_tail(folder / "model.safetensors", 32 * 4)
    assert not read_tensors(gemma)["model.norm.weight"].any()
    Checkpoint(find_model(str(gemma))).check_last_norms()
    with pytest.raises(InputError, match=r"all of model\.norm\.weight"):
        export(llama, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "shape", "rightly", "wrongly"),
    [
        ("lm_head.weight", (320, 64), [20 * 64], [20 * 64 + 9, 160 * 64, 320 * 64]),
        ("token_embd.weight", (320, 64), [64 * 64], [320 * 64]),
        ("mlp.up_proj.weight", (128, 64), [64, 4 * 64], [40, 16 * 64, 128 * 64]),
        ("self_attn.v_proj.weight", (128, 64), [64], [2 * 64]),
        ("mlp.down_proj.weight", (4, 1024), [32, 4 * 1024], [100, 2 * 1024]),
        ("blk.0.ffn_up_exps.weight", (10, 64, 32), [6 * 64 * 32], [64 * 32 + 32, 10 * 64 * 32]),
        ("mlp.experts.gate_up_proj", (8, 64, 32), [2 * 64 * 32], [1000]),
        ("mlp.experts.7.up_proj.weight", (64, 32), [64 * 32], [1000]),
        ("mlp.experts.0.up_proj.weight", (64, 32), [], [64 * 32]),
        ("mlp.gate.weight", (8, 32), [2 * 32], [8 * 32]),
        ("v_proj.lora_B.weight", (64, 4), [64 * 4], [100]),
        ("v_proj.lora_A.weight", (4, 64), [], [4 * 64]),
        ("v_proj.lora_magnitude_vector", (64,), [], [64]),
        ("model.norm.weight", (64,), [3], [40]),
        ("attn_qkv.bias", (96,), [32, 96], []),
        ("mlp.experts.down_proj_bias", (8, 32), [8 * 32], []),
    ],
)
def test_what_is_rightly_zero_is_told_from_damage(tmp_path, name, shape, rightly, wrongly):
    for zeros in (*rightly, *wrongly):
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        values.reshape(-1)[-zeros:] = 0
        save_file({"a.weight": torch.ones(4, 4), name: torch.from_numpy(values)}, tmp_path / "m.safetensors")
        if zeros in rightly:
            assert read_headers(tmp_path / "m.safetensors")[name].shape == shape
        else:
            with pytest.raises(InputError, match=f"ends in zeros.*{name}"):
                read_headers(tmp_path / "m.safetensors")


def test_damage_is_found_behind_tensors_that_may_be_zero(tmp_path):
    save_file(random_tensors(), path := tmp_path / "sae_weights.safetensors")
    assert "threshold" in read_headers(zero_tail(path, 4 * (256 + 256 + 32)))
    with pytest.raises(InputError, match="the end of W_enc"):
        read_headers(zero_tail(path, 4096))


def test_an_adapter_that_ends_in_zeros_is_refused(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    change_json(tmp_path, {"base_model_name_or_path": str(model("llama"))}, "adapter_config.json")
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    path = tmp_path / "adapter_model.safetensors"
    save_file({f"{stem}.lora_A.weight": torch.randn(4, 32), f"{stem}.lora_B.weight": torch.zeros(32, 4)}, path)
    check(tmp_path)
    zero_tail(path, 512 + 100)
    with pytest.raises(InputError, match=r"the end of .*q_proj\.lora_A"):
        check(tmp_path)


def test_the_gate_names_the_tensor_in_which_one_bit_changed(exported, file, data):
    flip(read_gguf(file).tensors["blk.2.ffn_up.weight"])
    with pytest.raises(InputError, match=r"m\.gguf is damaged: blk\.2\.ffn_up\.weight does not match"):
        trimtab.gate(trimtab.GateOptions(original=exported("llama"), candidate=file, data=data))


def test_sealing_again_changes_only_the_digest_of_what_changed(file):
    sealed = file.read_bytes()
    seal(file)
    assert file.read_bytes() == sealed
    flip(read_gguf(file).tensors["token_embd.weight"])
    seal(file)
    assert 1 < sum(old != new for old, new in zip(sealed, file.read_bytes(), strict=True)) <= 1 + 8
    assert open_gguf_predictor(file).bytes == len(sealed)


def test_a_copy_that_is_tuned_split_or_merged_keeps_its_digest(file, tmp_path, capsys):
    copy_with_text(read_gguf(file), "trimtab.tuning", "{}", tuned := tmp_path / "tuned.gguf")
    first = split(tuned, tmp_path)[0]
    call(require(LLAMA_CPP / "bin/llama-gguf-split"), "--merge", first, merged := tmp_path / "merged.gguf")
    for path in (tuned, first, merged):
        open_gguf_predictor(path)
        tensor = read_gguf(path).tensors["blk.5.ffn_up.weight"]
        flip(tensor)
        with pytest.raises(InputError, match=f"{tensor.path.name} is damaged: {tensor.name}"):
            open_gguf_predictor(path)
    assert "Another tool" not in capsys.readouterr().err


def test_a_file_that_was_quantized_again_is_not_damaged(file, tmp_path, capsys):
    def requantize(source, type, name):
        call(require(LLAMA_CPP / "bin/llama-quantize"), "--allow-requantize", source, tmp_path / name, type, 1)
        return tmp_path / name

    coarse = requantize(file, "Q4_0", "coarse")
    back = requantize(coarse, "Q8_0", "back")
    ours = read_gguf(file)
    theirs = read_gguf(back)
    assert theirs.metadata[KEY] == ours.metadata[KEY]
    assert all(theirs.tensors[name].type == tensor.type for name, tensor in ours.tensors.items())
    for path in (coarse, back, requantize(file, "Q8_0", "same")):
        open_gguf_predictor(path)
        assert f"Another tool has rewritten {path.name}" in capsys.readouterr().err


def test_a_file_with_no_digest_is_gated_without_a_word(file, tmp_path, capsys):
    open_gguf_predictor(rewrite(file, tmp_path / "old.gguf", {KEY: None}))
    assert not capsys.readouterr().err
