import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ggufs import IDS, engine_logits, error, export, load, rewrite, split, stock_logits, tensors_of
from tests.support.oracles import LLAMA_CPP, call
from tests.support.tiny import load_stock, save_model
from tests.support.tunings import EVERYTHING, thresholds_of
from trimtab import InputError
from trimtab.engine.codebooks import COMPACT, INTERLEAVED, LATTICES
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.memory import compacted
from trimtab.engine.model import Engine, kernel_sets
from trimtab.engine.packing import packed_bytes
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.types import HEAD, NATIVE

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.03}
WIDE |= {"head_dim": 64, "num_local_experts": 2}  # every token takes both, so rounding cannot reroute one
QUANTIZED = [type for type, block in NATIVE.items() if block.weights > 1]
PRESETS = ["BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0", "Q3_K_M", "Q2_K"]
PRESETS += ["IQ4_NL", "IQ4_XS", "IQ3_S", "MXFP4_MOE", "TQ2_0"]  # the last is widened
# llama-quantize takes seconds to set up each lattice, so they share IQ3_S's file.
OTHER_LATTICES = {"attn_q": "IQ2_XXS", "attn_k": "IQ2_XS", "attn_v": "IQ2_S", "attn_output": "IQ3_XXS"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of 256, as the K types need."""
    folder = tmp_path_factory.mktemp("wide")
    return export(save_model("mixtral", folder / "model", changes=WIDE), folder / "f16.gguf")


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    """`long_rows(size)` has a head of its own, with that many inputs."""

    @functools.cache
    def make(size):
        folder = tmp_path_factory.mktemp("long")
        changes = {"hidden_size": size, "head_dim": 8, "num_hidden_layers": 1, "tie_word_embeddings": False}
        return export(save_model("llama", folder / "model", changes=changes), folder / "f16.gguf")

    return make


@pytest.fixture(scope="module")
def imatrix(wide):
    """llama-quantize wants one for its lowest types. This weighs all inputs alike."""
    path = wide.with_name("imatrix.gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["flat"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, tensor in tensors_of(wide).items():
        experts = len(tensor.data) if tensor.data.ndim == 3 else 1
        writer.add_tensor(f"{name}.in_sum2", np.ones((experts, tensor.data.shape[-1]), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((experts, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_rows(type, outputs, inputs):
    """Return rows of random bytes, [outputs, bytes], without the blocks whose scales are extreme or not finite."""
    block = NATIVE[type]
    kind = gguf.GGMLQuantizationType[type]
    count = outputs * inputs // block.weights
    blocks = np.random.default_rng(0).integers(0, 256, ((32 if type == "MXFP4" else 8) * count, block.size), np.uint8)
    with np.errstate(all="ignore"):
        largest = abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(largest > 0.01) & (largest < 1000)][:count].reshape(outputs, -1)


@pytest.mark.parametrize("type", QUANTIZED)
def test_random_blocks_are_the_libraries_weights_and_take_about_their_own_size(type, long_rows, tmp_path, monkeypatch):
    """A state with one 1 in it reads a column of the head."""
    monkeypatch.setattr("trimtab.engine.memory.LEAST_ALLOWED", 0)  # so that it is expanded only when asked
    file = read_gguf(long_rows(288 if NATIVE[type].weights == 32 else 512))
    head = file.tensors[HEAD]
    rows = random_rows(type, *head.shape)
    path = tmp_path / "head"
    path.write_bytes(rows.tobytes())
    head = replace(head, type=type, start=0, path=path)
    model = GgufModel(replace(file, tensors={**file.tensors, HEAD: head}))
    assert rows.nbytes <= packed_bytes(model.head) <= (1.07 if type in INTERLEAVED else 1.12) * rows.nbytes

    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[type]).reshape(len(rows), -1, NATIVE[type].weights)
    slack = (1e-6 if type in INTERLEAVED else 2e-3) * abs(expected).max(-1, keepdims=True)  # planes round scales
    for kernels in kernel_sets()[:-1] or ["plain"]:
        found = Engine(model, 1, kernels=kernels, sparse=True).logits(np.eye(head.shape[1]))
        assert (abs(found.T.reshape(expected.shape) - expected) <= slack).all()
        if type in LATTICES or type in COMPACT:
            other = Engine(model.in_layout("compact" if type in COMPACT else "expanded", {HEAD}), 1, kernels=kernels)
            growth = packed_bytes(other.model.head) - packed_bytes(model.head)
            assert growth < 0 if type in COMPACT else growth > 0
            assert np.array_equal(other.logits(np.eye(head.shape[1])), found)
            assert np.array_equal(other.logits(np.eye(head.shape[1])[37:38]), found[37:38])


@pytest.mark.parametrize("preset", PRESETS)
def test_llama_quantizes_files_run_as_their_float32_weights_do(preset, wide, imatrix, tmp_path, llama_cpp):
    file = tmp_path / "quantized.gguf"
    mixed = OTHER_LATTICES if preset == "IQ3_S" else {}
    flags = [flag for name, type in mixed.items() for flag in ("--tensor-type", f"{name}={type}")]
    call(LLAMA_CPP / "bin/llama-quantize", "--imatrix", imatrix, *flags, wide, file, preset, 1)
    exact = llama_cpp.logits(rewrite(file, tmp_path / "exact.gguf", widen=True), IDS)
    ours = engine_logits(file)
    usual = preset.removesuffix("_M").removesuffix("_MOE")
    assert {usual, *mixed.values()} <= {one.tensor_type.name for one in tensors_of(file).values()}
    assert error(ours, exact) < 0.025  # rounding the activations to int8 gives about 0.01
    assert np.array_equal(ours[:3], engine_logits(file, IDS[:3], kernels="plain"))


def test_compact_panels_lose_just_what_planar_ones_do_under_every_lossy_technique(wide, tmp_path, llama_cpp):
    file = tmp_path / "quantized.gguf"
    call(LLAMA_CPP / "bin/llama-quantize", "--tensor-type", "attn_q=Q5_K", wide, file, "Q4_K_M", 1)
    lossy = thresholds_of(file, **EVERYTHING)
    planar = load(file, shortlists=True, sparse=True)
    compact = Engine(compacted(planar.model, "avx512"), 1, shortlists=True)
    layouts = {part.kernel for fused in compact.model.matrices() for part in fused}
    assert {(type, "compact") for type in COMPACT} <= layouts
    for token in IDS[:8]:
        expected, found = (engine.logits(engine.feed([token], lossy), lossy) for engine in (planar, compact))
        assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "quant"), [("llama", "q4_0"), ("gemma3_text", "q8_0"), ("granitemoe", "q4_0"), ("olmoe", "f16")]
)
@settings(max_examples=12)
@given(cuts=st.sets(st.integers(1, 69), max_size=9), threads=st.integers(1, 5))
def test_logits_have_the_same_bits_in_any_batch_on_any_threads(name, quant, exported, cuts, threads):
    file = exported(name, quant)
    engine = load(file, threads)
    bounds = sorted({0, *cuts, len(IDS)})
    parts = [engine.logits(engine.feed(IDS[first:stop])) for first, stop in itertools.pairwise(bounds)]
    assert np.array_equal(np.concatenate(parts), engine_logits(file))


def test_a_prompt_longer_than_a_batch_equals_one_token_at_a_time(exported, tmp_path):
    file = rewrite(exported("granitemoe", "q4_0"), tmp_path / "long.gguf", {"granitemoe.context_length": 600})
    ids = (IDS * 9)[:600]
    engine = load(file, 2)
    alone = [engine.logits(engine.feed([token])) for token in ids]
    assert np.array_equal(np.concatenate(alone), engine_logits(file, ids))


@pytest.mark.parametrize("name", ["granitemoe", "gemma3_text"])
def test_sequences_in_one_batch_and_copied_prefixes_give_the_bits_of_each_alone(name, exported):
    file = exported(name, "q8_0")
    engine = load(file, threads=2)
    first, second, third = (engine.new_cache(keeps_states=True) for _ in range(3))
    engine.feed_each({first: IDS[:45], third: IDS[::-1]})
    branch = IDS[:37] + IDS[:9]
    assert third.rewind_for(branch, first) == IDS[:9]
    engine.feed_each({second: IDS[::-1], first: IDS[45:], third: IDS[:9]})
    for cache, ids in ((first, IDS), (second, IDS[::-1]), (third, branch)):
        assert np.array_equal(engine.logits(cache.states), engine_logits(file, ids))


@pytest.mark.parametrize("kernels", kernel_sets())
def test_rewinding_forgets(kernels, exported):
    file = exported("gemma3_text", "q4_0")
    engine = load(file, kernels=kernels)
    engine.feed(IDS[:20] + IDS[::-1])
    assert engine.cache.rewind_for(IDS) == IDS[20:]
    assert np.array_equal(engine.logits(engine.feed(IDS[20:])), engine_logits(file)[20:])
    assert engine.cache.rewind_for(IDS) == IDS[-1:]


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_an_int8_kv_cache_is_near_stock_transformers_and_keeps_its_bits_when_copied(name, model, exported):
    file = exported(name)
    engine = load(file, threads=2, kv_cache="int8")
    logits = engine.logits(engine.feed(IDS))
    assert error(logits, stock_logits(model(name))) < 0.03
    assert not np.array_equal(logits, engine_logits(file))
    copy = engine.new_cache()
    rest = copy.rewind_for(IDS[:40], engine.cache)
    alone = [engine.logits(engine.feed_each({copy: [token]})) for token in rest + IDS[40:]]
    assert np.array_equal(np.concatenate(alone), logits[39:])


def test_fused_q_k_and_v_are_the_same_model(exported, tmp_path):
    file = exported("llama-biased")
    changes = {}
    for kind in "weight", "bias":
        parts = {name: tensors_of(file)[name].data for name in (f"blk.2.attn_{x}.{kind}" for x in "qkv")}
        changes |= dict.fromkeys(parts) | {f"blk.2.attn_qkv.{kind}": np.concatenate(list(parts.values()))}
    assert np.array_equal(engine_logits(rewrite(file, tmp_path / "m.gguf", tensors=changes)), engine_logits(file))


def test_a_split_file_is_the_same_model(exported, tmp_path):
    file = exported("granitemoe", "q4_0")
    parts = split(file, tmp_path, "--no-tensor-first-split")
    assert np.array_equal(engine_logits(parts[-1]), engine_logits(file))


def test_ollamas_own_gemma_is_refused(exported, tmp_path):
    with pytest.raises(InputError, match="Ollama's own layout"):
        load(rewrite(exported("gemma3_text"), tmp_path / "m.gguf", {"gemma3.rope.global.freq_base": 1e6}))


def test_states_are_stock_final_hidden_states(model, exported):
    expected = load_stock(model("granitemoe")).model(torch.tensor([IDS])).last_hidden_state[0].numpy()
    assert error(load(exported("granitemoe")).feed(IDS), expected) < 0.01


def test_bad_calls_never_reach_the_core(exported):
    engine = load(exported("llama"), context=10)
    for ids, message in ([-1], "outside"), ([320], "outside"), ([1] * 11, "11 tokens, and the context holds 10"):
        with pytest.raises(InputError, match=message):
            engine.feed(ids)
    with pytest.raises(ValueError, match="do not fit"):
        engine.logits(np.zeros((1, 31)))
    assert len(engine.cache) == len(engine.feed([])) == 0


def test_python_threads_take_turns(exported):
    engine = load(exported("llama", "q4_0"), 2)
    states = engine.feed(IDS)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(engine.logits, states[:, None].repeat(50, 1)))
    assert np.array_equal(np.stack(found)[:, -1], engine.logits(states))


@pytest.mark.parametrize("tensor", ["blk.1.attn_norm.weight", "blk.1.ffn_gate_inp.weight"])
def test_a_nan_reaches_the_logits(tensor, exported, tmp_path):
    file = exported("granitemoe", "q4_0")
    broken = rewrite(file, tmp_path / "nan.gguf", tensors={tensor: tensors_of(file)[tensor].data * np.nan})
    assert np.isnan(engine_logits(broken)).all()
