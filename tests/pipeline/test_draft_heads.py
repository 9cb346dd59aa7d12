"""A multi-token prediction head stays in the GGUF. test_converter.py compares it with llama.cpp's converter's."""

import pytest

from tests.support.drafts import DRAFTING, save_drafting
from tests.support.ggufs import IDS, error, export, stock_logits
from tests.support.tiny import read_tensors, save_model, write_tensors
from trimtab import InputError
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.names import split_name


def roles(file, layer):
    return {
        split_name(name)[1:]: one for name, one in read_gguf(file).tensors.items() if split_name(name).layer == layer
    }


@pytest.mark.parametrize("name", DRAFTING)
def test_b9222_loads_the_file_or_the_user_is_told_how_it_would(name, model, llama_cpp, tmp_path, capsys):
    folder = save_drafting(name, tmp_path / "model")
    file = export(folder, tmp_path / "m.gguf")
    assert roles(file, 6)
    if "--drop-mtp makes one that b9222 loads" in capsys.readouterr().err:
        file = export(folder, tmp_path / "headless.gguf", drop_mtp=True)
        assert not roles(file, 6)
    assert error(llama_cpp.logits(file, IDS), stock_logits(model(name))) < 0.01


@pytest.mark.parametrize("name", DRAFTING)
def test_a_newer_llama_cpp_loads_it_with_the_head(name, model, newer_llama_cpp, tmp_path):
    file = export(save_drafting(name, tmp_path / "model"), tmp_path / "m.gguf")
    assert error(newer_llama_cpp.logits(file, IDS), stock_logits(model(name))) < 0.01


@pytest.mark.parametrize(
    ("name", "cut", "depth"),
    [("glm4_moe", {"experts": "4", "layers": "5"}, 5), ("qwen3_5", {"neurons": "64"}, 6)],
)
def test_the_head_follows_a_cut_and_is_quantized(name, cut, depth, shrink, llama_cpp, tmp_path):
    out = tmp_path / "small.gguf"
    shrink(save_drafting(name, tmp_path / "model"), size="200KB", out=out, tokens=512, effort="quick", **cut)
    last, head = roles(out, depth - 1), roles(out, depth)
    assert {role: head[role].shape for role in last} == {role: tensor.shape for role, tensor in last.items()}
    assert head["nextn.eh_proj", "weight"].type not in ("F16", "F32")
    assert out.stat().st_size <= 200_000
    assert llama_cpp.logits(out, IDS).std() > 0


def test_a_head_that_is_unlike_the_layers_is_refused_with_the_cure(tmp_path):
    folder = save_drafting("qwen3_5", tmp_path / "model")
    write_tensors(folder, {name: one for name, one in read_tensors(folder).items() if name != "mtp.norm.weight"})
    with pytest.raises(InputError, match=r"shared_head_norm.*--drop-mtp"):
        export(folder, tmp_path / "m.gguf")


def test_a_head_that_llama_cpp_could_not_use_is_announced_as_lost(tmp_path, capsys):
    folder = save_model("minimax_m2", tmp_path / "model")
    tensors = read_tensors(folder)
    write_tensors(folder, tensors | {"mtp.norm.weight": tensors["model.norm.weight"]})
    assert not roles(export(folder, tmp_path / "m.gguf"), 6)
    assert "head is left out" in capsys.readouterr().err
