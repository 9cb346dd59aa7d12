"""Each format against the library that owns it, and each site against stock transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import trimtab
from tests.support.saes import dense, random_tensors, save_saelens, tagged
from tests.support.tiny import load_stock, random_rows, write_lines
from trimtab.layerwise.loading import open_model
from trimtab.sae.finding import find_saes
from trimtab.sae.manifest import SaeSelection
from trimtab.sae.sae import Firings, above, topk_indices
from trimtab.sae.sites import Site, activations
from trimtab.sae.training import gradients

pytestmark = pytest.mark.xdist_group("saes")  # the libraries are slow to import
X = torch.randn(600, 32, generator=torch.Generator().manual_seed(1)) * 2 + 0.5


@pytest.fixture
def find(model):
    checkpoint = open_model(str(model("llama")), "cpu").checkpoint
    return lambda *names, **choice: find_saes(SaeSelection(sae=list(map(str, names)), **choice), checkpoint)


def publish(hub, parent, repository):
    folder = parent / repository
    hub.publish(repository, {str(path.relative_to(folder)): path for path in folder.rglob("*.*") if path.is_file()})


def assert_same(file, features, decoded, inputs=X):
    sae = file.load(torch.device("cpu"))
    fired = sae.encode(X)
    assert 0 < len(fired.value) < features.numel()
    torch.testing.assert_close(dense(fired, *features.shape), features, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(sae.errors(X, fired), (decoded - inputs).square().sum(1), rtol=1e-3, atol=1e-3)


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    return module


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Standard", {"normalize_activations": "layer_norm"}),
        ("Standard", {"apply_b_dec_to_input": False}),
        ("JumpReLU", {"normalize_activations": "constant_norm_rescale"}),
        ("TopK", {"k": 7}),
        ("TopK", {"k": 100, "rescale_acts_by_decoder_norm": True}),
        ("Gated", {}),
    ],
)
def test_saelens_architectures(kind, settings, find, tmp_path):
    import sae_lens

    config = getattr(sae_lens, f"{kind}SAEConfig")(32, 256, **settings)
    config.metadata.hook_name = "blocks.2.hook_resid_post"
    theirs = randomized(getattr(sae_lens, f"{kind}SAE")(config))
    theirs.save_model(tmp_path)
    [file] = find(tmp_path)
    assert file.spec.site == Site(2)
    features = theirs.encode(X)
    assert_same(file, features, theirs.decode(features))


def test_an_early_saelens_config_of_a_centred_release(find, tmp_path):
    from sae_lens import SAE

    tensors = {name: one for name, one in random_tensors().items() if name != "threshold"}
    folder = save_saelens(tmp_path / "GPT2-Small-SAEs-Reformatted", "", tensors | {"scaling_factor": torch.ones(256)})
    flat = {"hook_point": "blocks.3.hook_resid_pre", "d_in": 32, "d_sae": 256, "dtype": "torch.float32"}
    flat |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}, "normalize_activations": False}
    (folder / "cfg.json").write_text(json.dumps(flat | {"model_name": "gpt2-small", "device": "cpu"}))
    theirs = SAE.load_from_disk(folder).requires_grad_(False)
    centred = X - X.mean(1, keepdim=True)
    [file] = find(folder)
    assert file.spec.site == Site(3, "input")
    features = theirs.encode(centred)
    assert_same(file, features, theirs.decode(features), centred)


@pytest.mark.parametrize("activation", ["topk", "groupmax"])
def test_sparsify(activation, find, tmp_path):
    from sparsify import SparseCoder, SparseCoderConfig
    from sparsify.utils import eager_decode

    theirs = randomized(SparseCoder(32, SparseCoderConfig(expansion_factor=8, k=8, activation=activation)))
    theirs.save_to_disk(tmp_path / "layers.4.mlp")
    values, places, _ = theirs.encode(X)
    [file] = find(tmp_path)
    assert file.spec.site == Site(4, "mlp")
    decoded = eager_decode(places, values, theirs.W_dec.mT) + theirs.b_dec
    assert_same(file, torch.zeros(len(X), 256).scatter(1, places, values), decoded)


def scope_by_saelens(loader, repository, folder, monkeypatch):
    from sae_lens import SAE
    from sae_lens.loading import pretrained_sae_loaders as loaders

    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": [32, 256]})
    config, tensors, _ = getattr(loaders, loader)(repository, folder, cfg_overrides={"d_in": 32, "d_sae": 256})
    theirs = SAE.from_dict(loaders.handle_config_defaulting(config)).requires_grad_(False)
    theirs.load_state_dict(tensors)
    return theirs


def test_gemma_scope_1(hub, find, tmp_path, monkeypatch):
    repository = "google/gemma-scope-2b-pt-res"
    for seed, (width, l0) in enumerate([("16k", 22), ("16k", 71), ("16k", 294), ("65k", 20)]):
        folder = tmp_path / repository / f"layer_3/width_{width}/average_l0_{l0}"
        folder.mkdir(parents=True)
        np.savez(folder / "params.npz", **random_tensors(seed=seed))
    publish(hub, tmp_path, repository)
    choices = {}, {"l0": "big"}, {"l0": "60"}, {"width": "65k"}
    assert [find("gemma-scope-2b-pt-res", **choice)[0].spec.l0 for choice in choices] == [22, 294, 71, 20]
    [file] = find("gemma-scope-2b-pt-res-canonical")
    theirs = scope_by_saelens(
        "gemma_2_sae_huggingface_loader", repository, "layer_3/width_16k/average_l0_71", monkeypatch
    )
    assert file.spec.site == Site(3)
    features = theirs.encode(X)
    assert_same(file, features, theirs.decode(features))


def test_gemma_scope_2_downloads_only_the_chosen_folders(hub, find, tmp_path, monkeypatch):
    repository = "google/gemma-scope-2-1b-it"
    for site in ("resid_post", "resid_post_all", "mlp_out_all"):
        for seed, (layer, rest) in enumerate(
            (n, r) for n in (1, 2, 3) for r in ("16k_l0_big", "16k_l0_small", "1m_l0_small")
        ):
            folder = tmp_path / repository / site / f"layer_{layer}_width_{rest}"
            folder.mkdir(parents=True)
            save_file(
                {name.lower(): one for name, one in random_tensors(seed=seed).items()}, folder / "params.safetensors"
            )
            hook = f"model.layers.{layer}.{'post_feedforward_layernorm.' * ('mlp' in site)}output"
            config = {"architecture": "jump_relu", "model_name": "google/gemma-3-1b-it", "l0": 20}
            (folder / "config.json").write_text(
                json.dumps(config | {"hf_hook_point_in": hook, "hf_hook_point_out": hook})
            )
    publish(hub, tmp_path, repository)
    _, file = find("gemma-scope-2-1b-it-res-all", layers=[2, 3])
    folders = [f"resid_post_all/layer_{layer}_width_16k_l0_small" for layer in (2, 3)]
    assert sorted(hub.downloads) == [
        f"{one}/{name}" for one in folders for name in ("config.json", "params.safetensors")
    ]
    theirs = scope_by_saelens("gemma_3_sae_huggingface_loader", repository, folders[1], monkeypatch)
    features = theirs.encode(X)
    assert_same(file, features, theirs.decode(features))
    assert find("gemma-scope-2-1b-it-mlp-all", layers=[1], l0="big")[0].spec.site == Site(1, "mlp_out")
    with pytest.raises(trimtab.InputError, match="no such SAE for layer 4"):
        find("gemma-scope-2-1b-it-res", layers=[3, 4])


def test_saelens_reads_what_train_wrote_and_agrees_on_its_fit(model, find, tmp_path):
    from sae_lens import SAE

    data = write_lines(tmp_path / "d.jsonl", tagged(100))
    options = trimtab.FeaturesTrainOptions(model=model("llama"), data=data, layers="1,5", top_k=8, out=tmp_path / "s")
    result = trimtab.features_train(options)
    assert [(fit.layer, fit.features, fit.warning) for fit in result.layers] == [(1, 256, None), (5, 256, None)]
    theirs = SAE.load_from_disk(tmp_path / "s/layer_5").requires_grad_(False)
    assert theirs.cfg.metadata.hf_hook_name == "model.layers.5"
    assert_same(find(result.out)[1], features := theirs.encode(X), theirs.decode(features))


@pytest.mark.parametrize(
    ("hook", "change", "config", "message"),
    [
        ("blocks.9.hook_resid_post", {}, {}, "no layer 9"),
        ("blocks.1.attn.hook_q", {}, {}, "hook_q"),
        ("blocks.1.hook_resid_post", {}, {"architecture": "transcoder"}, "'transcoder'"),
        ("blocks.1.hook_resid_post", {}, {"architecture": "topk", "k": 999}, "k of 999"),
        ("blocks.1.hook_resid_post", {}, {"architecture": "gated"}, "lacks r_mag"),
        ("blocks.1.hook_resid_post", {}, {"metadata": [1]}, "cannot be used"),
        ("blocks.1.hook_resid_post", random_tensors(inputs=16), {}, "takes 16 inputs"),
        ("blocks.1.hook_resid_post", {"b_enc": torch.zeros(1)}, {}, "shapes disagree"),
        ("blocks.1.hook_resid_post", {"b_dec": torch.full((32,), torch.nan)}, {}, "not finite"),
    ],
)
def test_an_unusable_sae_is_refused(hook, change, config, message, find, tmp_path):
    with pytest.raises(trimtab.InputError, match=message):
        find(save_saelens(tmp_path / "s", hook, random_tensors() | change, **config))


def test_two_saes_for_one_layer_are_refused(find, tmp_path):
    shutil.copytree(save_saelens(tmp_path / "a", "blocks.1.hook_resid_post"), tmp_path / "b")
    with pytest.raises(trimtab.InputError, match="Layer 1 has two"):
        find(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2"])
def test_each_site_is_what_a_hook_sees_in_the_last_block(name, model):
    stock = load_stock(model(name))
    rows = random_rows([9, 30, 29, 4])
    seen = {}
    block = stock.transformer.h[5] if name == "gpt2" else stock.model.layers[5]
    last, second = ("attn.c_proj", "ln_2") if name == "gpt2" else ("self_attn.o_proj", "post_attention_layernorm")
    outputs = {"output": "", "attention": last, "attn_out": last, "mlp": "mlp", "mlp_out": "mlp"}
    inputs = {"input": "", "heads": last, "middle": second}
    if name == "gemma3_text":
        outputs |= {"attn_out": second, "mlp_out": "post_feedforward_layernorm"}
        inputs["middle"] = "pre_feedforward_layernorm"
    for kind, path in (inputs | outputs).items():
        block.get_submodule(path).register_forward_hook(
            lambda _, given, made, kind=kind: seen.setdefault(kind, []).append(
                (given[0] if kind in inputs else made)[0, 1:]
            )
        )
    for row in rows:
        stock(torch.tensor([row.ids]))
    found = activations(open_model(str(model(name)), "cpu").layerwise, rows, [Site(5, kind) for kind in seen])
    for (_, ours), theirs in zip(found, seen.values(), strict=True):
        torch.testing.assert_close(ours, torch.cat(theirs), rtol=1e-4, atol=1e-4)


def test_the_trainers_gradients_are_autograds():
    tensors = random_tensors()
    weights = [
        one.clone().requires_grad_() for one in (tensors["W_enc"].T, *map(tensors.get, ("b_enc", "W_dec", "b_dec")))
    ]
    w_enc, b_enc, w_dec, b_dec = weights
    best = ((X - b_dec) @ w_enc.T + b_enc).topk(5)
    loss = (torch.zeros(len(X), 256).scatter(1, best.indices, best.values.relu()) @ w_dec + b_dec - X).square().mean()
    ours = gradients(*(one.detach().contiguous() for one in (X - b_dec, w_enc, b_enc, w_dec)), 5)
    torch.testing.assert_close(ours, torch.autograd.grad(loss, weights))


@given(st.integers(1, 40), st.sampled_from([40, 41, 160, 1600]), st.integers(0, 99))
def test_the_quick_selections_equal_topk(k, width, seed):
    values = torch.rand(5, width, generator=torch.Generator().manual_seed(seed))
    best = values.topk(k).indices
    assert torch.equal(topk_indices(values, k).sort().values, best.sort().values)
    assert torch.equal(torch.stack(above(values, values[0])), torch.stack(torch.where(values > values[0])))
    sparse = values * (values > torch.tensor([0, 0.5, 0.9, 0.99, 1])[:, None])
    fired = Firings(*torch.where(sparse > 0), sparse[sparse > 0]).strongest(k)
    assert torch.equal(dense(fired, 5, width), torch.zeros_like(values).scatter(1, best, sparse.gather(1, best)))
