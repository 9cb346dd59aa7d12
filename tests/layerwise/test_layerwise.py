import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny import MODELS, load_stock, random_rows, save_model, stock_log_probs
from trimtab.formats.safetensors.weight import Weight
from trimtab.layerwise.batches import BATCH_TOKENS, CHUNK_TOKENS, chunk_rows
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.predictor import CheckpointPredictor

ROWS = random_rows([40, 2, 38, 100, 37, 95, 11])


def layerwise_log_probs(folder, device="cpu"):
    with tempfile.TemporaryDirectory() as work:
        predictor = CheckpointPredictor(open_model(str(folder), device), None)
        return torch.from_numpy(
            np.concatenate([block.log_probs for block in predictor.predict(ROWS, "it", Path(work))])
        )


@pytest.mark.parametrize("name", MODELS)
def test_layerwise_logits_equal_stock_logits(model, name):
    torch.testing.assert_close(
        layerwise_log_probs(model(name)), stock_log_probs(load_stock(model(name)), ROWS), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"])
def test_sharded_and_fused_layouts_read_alike(tmp_path, name):
    layouts = {"usual": {}, "sharded": {"max_shard_size": "50KB"}, "fused": {"save_original_format": False}}
    folders = (
        save_model(name, tmp_path / key, changes={"num_hidden_layers": 2}, **one) for key, one in layouts.items()
    )
    usual, *others = map(layerwise_log_probs, folders)
    assert all(torch.equal(usual, other) for other in others)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_cuda_agrees_with_the_cpu(model, shrink, name):
    torch.testing.assert_close(
        layerwise_log_probs(model(name), "cuda"), layerwise_log_probs(model(name)), atol=1e-3, rtol=0
    )
    on_cpu, on_gpu = (shrink(model(name), neurons=64, layers=5, device=device) for device in ("cpu", "cuda"))
    assert on_gpu.kl == pytest.approx(on_cpu.kl, rel=0.1)


def test_a_layer_is_released_before_the_next_is_loaded_and_an_expert_before_the_one_after_next(
    model, monkeypatch, tmp_path
):
    layerwise = open_model(str(model("granitemoe")), "cpu").layerwise
    decode = Weight.decode
    alive = weakref.WeakValueDictionary()
    counts = []

    def watched(*arguments):
        tensor = alive[len(counts)] = decode(*arguments)
        counts.append(sum(one.numel() for one in alive.values()))
        return tensor

    load = layerwise.load
    layers = []

    def watched_load(index):
        assert all(weight() is None for weight in layers)
        layer = load(index)
        layers.extend(map(weakref.ref, layer.module.parameters()))
        return layer

    monkeypatch.setattr(Weight, "decode", watched)
    layerwise.load = watched_load
    layerwise.over(ROWS).final_states(Journal(tmp_path), "run", "Running")
    assert layers
    assert max(counts) <= 2 * 3 * 32 * 96
    assert all(weight.is_meta for weight in layerwise.checkpoint.skeleton.parameters())


def test_backward_equals_stock_autograd(model):
    layerwise = open_model(str(model("granitemoe")), "cpu").layerwise
    stock = load_stock(model("granitemoe"))
    forward = layerwise.over(ROWS)
    gradients = forward.embed().map(torch.randn_like)
    [gradient] = gradients
    [ours] = forward.backward(layerwise.load(0), forward.embed(), gradients)

    seen = []
    stock.model.layers[0].register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))
    stock.requires_grad_(True)(torch.tensor([ROWS[0].ids]))
    [expected] = torch.autograd.grad(seen[1], seen[0], gradient[None, :40])
    torch.testing.assert_close(ours[:40], expected[0], atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(1, BATCH_TOKENS), min_size=1, max_size=20))
def test_batches_hold_each_token_once_with_little_padding(lengths):
    rows = random_rows(lengths)
    chunks = chunk_rows(rows, torch.device("cpu"), packs=False)
    batches = [batch for chunk in chunks for batch in chunk.batches]
    assert [row for chunk in chunks for row in chunk.rows] == rows
    for chunk in chunks:
        assert chunk.size <= CHUNK_TOKENS
        assert sorted(torch.cat([batch.tokens for batch in chunk.batches]).tolist()) == list(range(chunk.size))
    assert all(batch.own.numel() <= BATCH_TOKENS and batch.own.float().mean() >= 0.89 for batch in batches)
