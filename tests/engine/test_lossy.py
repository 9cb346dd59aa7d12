"""The lossy techniques, against stock transformers with the same parts masked."""

import functools
import itertools
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ggufs import IDS, engine_logits, error, load, rewrite, tensors_of
from tests.support.oracles import LLAMA_CPP, call, require
from tests.support.tiny import load_stock
from tests.support.tunings import EVERYTHING, SPARSE, thresholds_of
from trimtab.engine.lossy import Tally
from trimtab.engine.lossy_config import PROJECTIONS

PROMPT = IDS[:10]
GENERATED = IDS[10:]


def run_lossy(file, lossy, cuts=(), threads=1, **options):
    engine = load(file, threads, shortlists=True, **options)
    tally = Tally(len(lossy.layers))
    engine.feed(PROMPT)
    parts = [GENERATED[first:stop] for first, stop in itertools.pairwise(sorted({0, *cuts, len(GENERATED)}))]
    logits = [engine.logits(engine.feed(part, lossy, tally), lossy) for part in parts]
    return np.concatenate(logits), tally.work()


@functools.cache
def token_by_token(file):
    return run_lossy(file, thresholds_of(file, **EVERYTHING), range(60), sparse=True)


def stock(model):
    return model(torch.tensor([IDS]), use_cache=False).logits[0, len(PROMPT) :].numpy()


def generated_only(changed, original):
    return torch.cat([original[..., : len(PROMPT), :], changed[..., len(PROMPT) :, :]], -2)


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_a_threshold_of_zero_and_an_empty_skip_set_give_the_dense_bits(name, exported):
    file = exported(name, "q4_0")
    lossy = thresholds_of(file, skip_layers="calibrated", most_skipped=0, shortlist=999, head_sparsity=0.9)
    for threshold in 0, 1e-30:  # the second takes the sparse kernels
        for layer in lossy.layers:
            layer.thresholds = [threshold] * 4
        assert np.array_equal(run_lossy(file, lossy, range(60))[0], engine_logits(file)[len(PROMPT) :])


@pytest.mark.parametrize(("name", "quant"), [("llama", "q4_0"), ("gemma3_text", "q8_0"), ("granitemoe", "q4_0")])
@settings(max_examples=12)
@given(cuts=st.sets(st.integers(1, 59), max_size=9), threads=st.integers(1, 3))
def test_lossy_techniques_give_the_same_bits_in_any_batch(name, quant, exported, cuts, threads):
    file = exported(name, quant)
    alone, work = token_by_token(file)
    batched, batched_work = run_lossy(file, thresholds_of(file, **EVERYTHING), cuts, threads)
    assert np.array_equal(alone, batched)
    assert work == batched_work
    assert any(0 < layer.skipped < 1 for layer in work)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_moe_text", "gemma4", "gemma4_text", "glm4_moe"])
def test_they_do_so_with_recurrent_layers_shared_keys_and_shared_experts_too(name, exported):
    file = exported(name, "q4_0")
    alone, work = token_by_token(file)
    batched, batched_work = run_lossy(file, thresholds_of(file, **EVERYTHING), [7, 30], threads=2)
    assert np.array_equal(alone, batched)
    assert work == batched_work
    assert any(0 < layer.skipped < 1 for layer in work)
    assert work[0].sparsity == pytest.approx(dict.fromkeys(PROJECTIONS, 0.4), abs=0.15)


@pytest.mark.parametrize(("kind", "name"), list(enumerate(PROJECTIONS)))
def test_sparsity_is_stock_with_small_inputs_zeroed(kind, name, model, exported):
    """In one layer, since each one's rounding moves some of the next one's inputs across their threshold."""
    file = exported("llama", "q8_0")
    reference = load_stock(model("llama"))
    lossy = thresholds_of(file, **{f"{name}_sparsity": 0.7})
    dense = stock(reference)
    for index in range(1, 6):
        lossy.layers[index].thresholds[kind] = 0
    logits, work = run_lossy(file, lossy, range(60))
    least = lossy.layers[0].thresholds[kind]
    for path, module in reference.model.layers[0].named_modules():
        if re.search(rf"\.({('[qkv]', 'o', 'gate|up', 'down')[kind]})_proj$", path):
            module.register_forward_pre_hook(lambda _, x: generated_only(x[0] * (x[0].abs() >= least), x[0]))
    assert error(logits, stock(reference)) < 0.3 * error(logits, dense)
    assert work[0].sparsity == pytest.approx(dict.fromkeys(PROJECTIONS, 0) | {name: 0.7}, abs=0.07)


@pytest.mark.parametrize(
    ("name", "strategy", "skipped"),
    [("llama", "static", [2, 4]), ("llama", "calibrated", [3, 4]), ("qwen3_5_text", "calibrated", [3, 4])],
)
def test_a_skipped_layer_passes_its_input_on_and_leaves_its_keys_or_state(name, strategy, skipped, model, exported):
    file = exported(name)
    reference = load_stock(model(name))
    lossy = thresholds_of(file, skip_layers=strategy, most_skipped=2)
    assert [layer.skipped for layer in run_lossy(file, lossy)[1]] == [index in skipped for index in range(6)]
    positions = torch.arange(len(IDS))[:, None]
    for index in skipped:  # tokens 10 to 39 skip, and those after them attend to all
        reference.model.layers[index].register_forward_hook(
            lambda _, inputs, output: torch.where((positions >= 10) & (positions < 40), inputs[0], output)
        )
    engine = load(file)
    engine.feed(PROMPT)
    states = [engine.feed([token], lossy) for token in IDS[10:40]] + [engine.feed(IDS[40:])]
    assert error(engine.logits(np.concatenate(states)), stock(reference)) < 0.01


@pytest.mark.parametrize("strategy", ["static", "calibrated", "adaptive"])
@pytest.mark.parametrize("most", [1, 99])
def test_the_ends_always_run_and_the_cap_is_hard(strategy, most, exported):
    file = exported("llama")
    engine = load(file)
    lossy = thresholds_of(file, skip_layers=strategy, most_skipped=most)
    counts = []
    for token in IDS:
        tally = Tally(6)
        engine.feed([token], lossy, tally)
        first, *middle, last = (layer.skipped for layer in tally.work())
        assert first == last == 0
        counts.append(sum(middle))
    assert 0 < max(counts) <= most


def test_skipped_experts_are_stock_with_weak_gates_zeroed(model, exported):
    file = exported("mixtral")
    reference = load_stock(model("mixtral"))
    logits, work = run_lossy(file, thresholds_of(file, skip_experts=0.45))
    assert error(logits, stock(reference)) > 0.05
    for layer in reference.model.layers:
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, inputs: (*inputs[:2], generated_only(inputs[2] * (inputs[2] >= 0.45), inputs[2]))
        )
    assert error(logits, stock(reference)) < 0.005
    assert all(1 <= layer.experts < 2 for layer in work)
    assert {layer.experts for layer in run_lossy(file, thresholds_of(file, skip_experts=1))[1]} == {1}


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_a_shortlist_is_exact_for_the_tokens_that_score_best_cheaply(name, exported):
    file = exported(name, "q8_0")
    engine = load(file, shortlists=True)
    lossy = thresholds_of(file, shortlist=20, head_sparsity=0.5)
    states = engine.feed(IDS)
    cheap = engine.logits(np.where(abs(states) > np.median(abs(states), 1, keepdims=True), states, 0))
    listed = cheap >= np.sort(cheap)[:, [-20]]
    assert np.array_equal(engine.logits(states, lossy), np.where(listed, engine.logits(states), cheap))


def test_matrices_that_cannot_skip_stay_exact_beside_those_that_can(exported, tmp_path):
    def quantized(name, *flags):
        call(require(LLAMA_CPP / "bin/llama-quantize"), *flags, exported("llama"), tmp_path / name, "IQ4_NL", 1)
        return tmp_path / name

    file = quantized("pure.gguf", "--pure")
    logits, _ = run_lossy(file, thresholds_of(file, **SPARSE, shortlist=20, head_sparsity=0.5), range(60))
    assert np.array_equal(logits, engine_logits(file)[len(PROMPT) :])

    file = quantized("mixed.gguf", "--tensor-type", "attn_v=q4_1", "--tensor-type", "ffn_down=q5_1")
    lossy = thresholds_of(file, **SPARSE)
    alone, work = run_lossy(file, lossy, range(60))
    assert np.array_equal(alone, run_lossy(file, lossy)[0])
    assert work[0].sparsity == pytest.approx(dict.fromkeys(PROJECTIONS, 0) | {"down": 0.4}, abs=0.07)


def test_a_cached_prefix_is_kept_only_up_to_where_lossy_decoding_began(exported):
    file = exported("llama", "q4_0")
    engine = load(file)
    engine.feed(PROMPT)
    engine.feed(IDS[10:20], thresholds_of(file, shortlist=5))  # which leaves the cache exact
    engine.feed(IDS[20:30], thresholds_of(file, **SPARSE))
    engine.feed(IDS[30:40])
    assert engine.cache.rewind_for(IDS) == IDS[20:]
    assert np.array_equal(engine.logits(engine.feed(IDS[20:])), engine_logits(file)[20:])
    assert engine.cache.rewind_for(IDS) == IDS[-1:]


@pytest.mark.parametrize("tensor", ["blk.1.attn_norm.weight", "blk.0.ffn_gate_inp.weight"])
def test_no_lossy_technique_hides_a_nan(tensor, exported, tmp_path):
    file = exported("granitemoe", "q4_0")
    broken = rewrite(file, tmp_path / "nan.gguf", tensors={tensor: tensors_of(file)[tensor].data * np.nan})
    assert np.isnan(run_lossy(broken, thresholds_of(file, **EVERYTHING | {"most_skipped": 0}), range(60))[0]).all()
