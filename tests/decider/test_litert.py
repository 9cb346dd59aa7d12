import functools
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from hypothesis import given
from hypothesis import strategies as st

import trimtab
from tests.support.deciders import every_kind, requests, with_head
from tests.support.oracles import vulkan
from tests.support.sweeps import sweep
from tests.support.tiny import load_stock, make_model, read_json, save_model, write_lines
from trimtab.decider.device.host import Accelerator, Host
from trimtab.decider.litert import ops
from trimtab.decider.litert.graph import EMBEDDING, write_graphs
from trimtab.decider.litert.tflite import FlatBufferFile, GraphBuilder
from trimtab.decider.litert.weights import round_to_nearest, values_of
from trimtab.decider.loading import open_bundle
from trimtab.errors import InputError

shares_bundle = pytest.mark.xdist_group("litert-bundle")
FAMILIES = ("llama", "llama-biased", "mistral", "qwen2", "qwen3", "qwen3_5_text", "qwen3_5")


def export(model, out, **options):
    return trimtab.export(
        trimtab.ExportOptions(**{"model": model, "to": "litert", "lengths": "32,64", "out": out} | options)
    )


def gate(original, candidate, data, **options):
    return trimtab.gate(trimtab.GateOptions(original=original, candidate=candidate, data=data, **options))


def ask(decider, request):
    return trimtab.open_decider(trimtab.DeciderOptions(decider=decider))(request)["answers"]


def two_layers(name):
    """Return the changes that leave a model two layers, one of each kind where it has two kinds."""
    return {"num_hidden_layers": 2} | ({"max_window_layers": 1} if name in ("qwen2", "qwen3") else {})


@pytest.fixture(scope="module")
def decider(tmp_path_factory):
    """`decider(name)` is shallower than other tests', because building a graph takes time by the layer."""

    @functools.cache
    def make(name, **changes):
        folder = save_model(name, tmp_path_factory.mktemp(name), changes=two_layers(name) | changes)
        return with_head(folder, tmp_path_factory.mktemp(name))

    return lambda name="llama", **changes: make(name, **changes)


@pytest.fixture(scope="module")
def bundle(decider, tmp_path_factory):
    return Path(export(decider(), tmp_path_factory.mktemp("bundle") / "out", lengths="32,128").out)


@pytest.mark.parametrize(
    ("name", "type"), [*((name, "float16") for name in FAMILIES), ("llama", "int8"), ("qwen3", "int4")]
)
def test_graphs_equal_stock_transformers_with_the_same_rounded_weights(tmp_path, name, type):
    decoder = make_model(name, **two_layers(name)).get_decoder()
    if name == "llama":
        decoder.config.sliding_window = 4  # a stray key, which Llama ignores
    matrices = round_to_nearest(decoder, type)
    write_graphs(decoder, matrices, [16, 192], tmp_path / "m.tflite")
    for key, stored in matrices.items():
        decoder.get_submodule(key).weight.data = values_of(stored)
    host = Host([tmp_path / "m.tflite"], 0, Accelerator())
    ids = np.random.default_rng(0).integers(300, size=192).tolist()
    for length in (1, 16, 17, 150, 192):
        expected = decoder(input_ids=torch.tensor([ids[:length]])).last_hidden_state[0]
        np.testing.assert_allclose(next(host.states([ids[:length]])), expected, atol=1e-3)
    assert (host.shortest(16).length, host.shortest(17).length) == (16, 192)


@given(st.floats(-6, 4.5), st.integers(0, 99))
def test_no_step_of_a_norm_leaves_half_precision(tmp_path_factory, exponent, seed):
    x = np.random.default_rng(seed).uniform(-1, 1, (1, 1, 2, 576)).astype(np.float32) * np.float32(10**exponent)
    file = FlatBufferFile()
    graph = GraphBuilder(file, "norm")
    given = graph.tensor(x.shape)
    file.add("norm", graph, {"x": given}, {"y": ops.rms_norm(given, np.ones(576), 1e-5)})
    path = tmp_path_factory.mktemp("norm") / "m.tflite"
    file.write(path)
    runtime = Interpreter(
        str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF, experimental_preserve_all_tensors=True
    )
    np.testing.assert_allclose(
        runtime.get_signature_runner()(x=x)["y"], torch.rms_norm(torch.tensor(x), [576], eps=1e-5), 1e-4
    )
    assert all(abs(runtime.get_tensor(index)).max() < 65504 for index in range(len(graph.tensors)))


@shares_bundle
def test_the_mask_hides_pads_wherever_they_are(bundle):
    run = Interpreter(str(bundle / "model.tflite")).get_signature_runner("prefill_32")
    valid = np.ones((1, 32), np.float32)
    valid[0, 3] = 0
    first, second = (run(ids=np.where(valid, 7, pad).astype(np.int32), valid=valid)["hidden"] for pad in (8, 9))
    np.testing.assert_allclose(first[0, 4:], second[0, 4:], atol=1e-6)
    assert np.isfinite(run(ids=np.zeros((1, 32), np.int32), valid=0 * valid)["hidden"]).all()


@shares_bundle
def test_a_bundle_lists_its_files_and_types_and_stores_weights_once(decider, bundle, tmp_path):
    manifest = read_json(bundle, "manifest.json")
    assert {*manifest["files"], "manifest.json"} == {path.name for path in bundle.iterdir()}
    for name, listed in manifest["files"].items():
        content = (bundle / name).read_bytes()
        assert listed == {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    types = manifest["tensors"]
    assert (types[f"{EMBEDDING}.weight"], types["layers.0.mlp.up_proj.weight"]) == ("int8", "float16")
    one = export(decider(), tmp_path / "one", lengths=32)
    assert one.unquantized == [name for name in types if "norm" in name]
    assert list(Interpreter(str(tmp_path / "one/model.tflite")).get_signature_list()) == ["serving_default"]
    weight = load_stock(decider()).model.layers[0].mlp.up_proj.weight.half().numpy().tobytes()
    assert (bundle / "model.tflite").read_bytes().count(weight) == 1


@shares_bundle
def test_the_default_passes_the_gate_and_int4_fails(decider, bundle, asked, tmp_path):
    result = gate(decider(), bundle, asked, out=tmp_path / "report.html")
    assert (result.passed, result.red_arm.caught, result.rows) == (True, True, 84)
    assert "Passed" in (tmp_path / "report.html").read_text()
    assert gate(decider(), export(decider(), tmp_path / "int4", quant="int4").out, asked).passed is False
    with pytest.raises(InputError, match="leave --max-kl out"):
        gate(decider(), bundle, asked, max_kl=1)


@shares_bundle
def test_data_finds_a_smaller_bundle_that_passes(decider, bundle, asked, tmp_path):
    result = export(
        decider(), tmp_path / "small", lengths="32,128", data=write_lines(tmp_path / "d.jsonl", requests(80, 5))
    )
    assert result.gate.passed
    assert result.matrices["int8"] > 1
    assert gate(decider(), result.out, asked).passed


@shares_bundle
def test_kevs_bundle_layout_runs_without_torch(decider, bundle, tmp_path):
    for length in (32, 128):
        export(decider(), one := tmp_path / str(length), lengths=length)
        for name, place in {
            "model.tflite": f"kev_rowprefill_L{length}.tflite",
            "head.safetensors": "head/kev_head.safetensors",
            "head.json": "head/kev_head.json",
            "tokenizer.json": "tokenizer/tokenizer.json",
        }.items():
            target = tmp_path / "kev" / place
            target.parent.mkdir(exist_ok=True)
            shutil.copy(one / name, target)
    data = write_lines(tmp_path / "request.json", [every_kind()])
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "trimtab",
        "decide",
        "ask",
        tmp_path / "kev",
        "--data",
        data,
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(done.stdout)["answers"] == ask(bundle, every_kind())
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}


@shares_bundle
def test_the_host_checks_what_the_runtime_does_not(bundle, tmp_path):
    graph = open_bundle(str(bundle)).host.graphs[32]
    for ids in ([], [1] * 33, [320], [-1]):
        with pytest.raises(InputError, match="do not fit"):
            graph.states(ids, 0)
    file = FlatBufferFile()
    wrong = GraphBuilder(file, "g")
    ids = wrong.tensor((1, 16))  # the ids are floats
    valid = wrong.tensor((1, 16))
    file.add("serving_default", wrong, {"ids": ids, "valid": valid}, {"hidden": (ids + valid).reshape(1, 16, 1)})
    file.write(tmp_path / "wrong.tflite")
    with pytest.raises(InputError, match="`ids` int32"):
        Host([tmp_path / "wrong.tflite"], 0, Accelerator())


@pytest.mark.parametrize("kept", [0, 100, 0.9])
@shares_bundle
def test_a_cut_off_file_is_refused_with_or_without_a_manifest(bundle, tmp_path, kept):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    content = (copy / "model.tflite").read_bytes()
    (copy / "model.tflite").write_bytes(content[: int(kept * len(content)) if kept < 1 else kept])
    with pytest.raises(InputError, match="does not match manifest"):
        ask(copy, every_kind())
    (copy / "manifest.json").unlink()
    with pytest.raises(InputError, match="export it again"):
        ask(copy, every_kind())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": "100"}, "not a multiple of 16"),
        ({"lengths": "512"}, "up to 256"),
        ({"quant": "q4_0"}, "has no q4_0"),
        ({"quant": "int8", "data": "x"}, "leave --quant out"),
    ],
)
def test_an_impossible_export_is_refused(decider, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export(decider(), tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [("gemma2", {}, "type 'gemma2'"), ("llama", {"hidden_act": "relu"}, "activation, relu")],
)
def test_a_model_with_no_graph_is_given_a_cure_that_works(decider, tmp_path, name, changes, cause):
    with pytest.raises(InputError, match=f"{cause}.*no LiteRT graph.*checkpoint itself to `trimtab decide ask`"):
        folder = decider(name, **changes)
        export(folder, tmp_path / "out")
    assert not any(tmp_path.iterdir())
    assert ask(folder, every_kind()).keys() == every_kind()["questions"].keys()


def on_gpu(decider, folder):
    """The runtime finds its driver when a process starts."""
    bundle = export(decider, folder / "bundle", lengths=32).out
    rows = folder / "rows"
    out = folder / "results.json"
    data = write_lines(folder / "few.jsonl", requests(2))
    trimtab.device_rows(trimtab.DeviceRowsOptions(bundle=bundle, data=data, out=rows))
    flags = "--data", rows / "rows_L32.json", "--accelerator", "gpu", "--out", out
    done = subprocess.run(
        [sys.executable, "-m", "trimtab", "device", "run", bundle, *flags], env=vulkan(), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return gate(decider, out, rows)


@pytest.mark.parametrize("name", sweep(["qwen3_5_text", "qwen3"], exhaustive=["qwen3"]))
def test_the_gpu_takes_the_whole_graph(decider, tmp_path, name):
    assert on_gpu(decider(name), tmp_path).max_error < 0.02


def test_on_the_gpu_the_gate_catches_the_zeros_of_unprotected_norms(decider, tmp_path, monkeypatch):
    folder = shutil.copytree(decider(), tmp_path / "loud")
    loud = load_stock(folder)
    loud.model.layers[0].mlp.down_proj.weight *= 1000
    loud.save_pretrained(folder)
    for name in ("ours", "plain"):
        (tmp_path / name).mkdir()
    assert not on_gpu(folder, tmp_path / "ours").broken
    monkeypatch.setattr(ops, "l2_norm", lambda x, epsilon: x * ((x * x).reduce("SUM") + epsilon).apply("RSQRT"))
    assert "all zero" in on_gpu(folder, tmp_path / "plain").describe_verdict()
