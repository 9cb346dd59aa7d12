"""`export` with every preset, with calibration, and to a size."""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import get_args

import gguf
import pytest
import torch

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import IDS, engine_logits, error, export, kl, rewrite, stock_logits, tensors_of
from tests.support.oracles import LLAMA_CPP, call
from tests.support.tiny import chats, read_tensors, save_model, write_lines, write_tensors
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.names import is_matrix
from trimtab.formats.gguf.presets import Preset, preset_types
from trimtab.layerwise.journal import LayerLoop
from trimtab.layerwise.model import LayerwiseModel
from trimtab.pipeline import measure
from trimtab.pipeline.compressor import Compressor
from trimtab.quantize.block_types import BLOCK_TYPES
from trimtab.quantize.quantizer import Quantizer

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.03}
pytestmark = pytest.mark.xdist_group("quantize")


def run(folder, out, **options):
    return trimtab.export(trimtab.ExportOptions(model=folder, out=out, **options))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose rows take blocks of 256."""
    return save_model("llama", tmp_path_factory.mktemp("wide"), changes=WIDE)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return save_model("granitemoe", tmp_path_factory.mktemp("shallow"), changes={"num_hidden_layers": 2})


@pytest.mark.parametrize("calibrated", [False, True])
def test_llama_cpp_runs_every_type_as_the_gguf_package_decodes_it(calibrated, data, tmp_path, monkeypatch, llama_cpp):
    folder = save_model("llama", tmp_path / "model", changes=WIDE | {"num_hidden_layers": 3})

    known = [type for type in BLOCK_TYPES if hasattr(gguf.quants, type)]

    def one_of_each(_, shapes, mxfp4):
        types = iter(["BF16", *["Q6_K"] * 4, *reversed(known)])
        return {name: next(types) if is_matrix(name, shape) else "F32" for name, shape in shapes.items()}

    monkeypatch.setattr("trimtab.formats.gguf.convert.conversion.preset_types", one_of_each)
    file = export(folder, tmp_path / "m.gguf", "q4_0", **{"data": data, "tokens": 1024} if calibrated else {})
    assert {one.type for one in read_gguf(file).tensors.values()} == {*known, "BF16", "F32"}
    logits = llama_cpp.logits(file, IDS)
    assert error(logits, engine_logits(rewrite(file, tmp_path / "floats.gguf", widen=True))) < 0.03
    assert error(logits, stock_logits(folder)) < 0.5


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"num_hidden_layers": 17, "intermediate_size": 96}),
        ("qwen3", {"num_hidden_layers": 9, "num_key_value_heads": 1, "head_dim": 64}),
        ("granitemoe", {"num_local_experts": 4}),
    ],
)
def test_presets_give_llama_quantizes_types(name, changes, tmp_path, llama_cpp):
    exact = export(save_model(name, tmp_path / "model", changes=WIDE | changes), tmp_path / "f16.gguf")
    shapes = {name: tensor.shape for name, tensor in read_gguf(exact).tensors.items()}
    for preset in get_args(Preset):
        said = call("sh", "-c", f"{LLAMA_CPP}/bin/llama-quantize --dry-run {exact} {preset} 2>&1").decode(
            errors="replace"
        )
        theirs = dict(re.findall(r"\] +(\S+) +- .*-> .*\((\w+)\)", said))
        ours = preset_types(preset, shapes)
        if preset in ("iq3_xxs", "iq4_nl", "iq4_xs"):  # ours are what it gives with an importance matrix
            theirs = {name: type for name, type in theirs.items() if not re.search("ffn_down|attn_v", name)}
        assert theirs or preset == "f16"
        assert {name: ours[name] for name in theirs} == {name: type.upper() for name, type in theirs.items()}, preset


def test_a_preset_is_named_in_any_case_and_fit_knows_its_size(wide, tmp_path):
    result = run(wide, tmp_path / "m.gguf", quant="Q4_K")
    file = read_gguf(Path(result.out))
    assert (result.quant, file.metadata["general.file_type"]) == ("q4_k_m", 15)
    assert (result.bytes, result.types) == (file.path.stat().st_size, {n: t.type for n, t in file.tensors.items()})
    estimate = trimtab.fit(trimtab.FitOptions(model=wide, quant="Q4_K_M"))
    assert estimate.file_bytes == sum(tensor.size for tensor in file.tensors.values())


def test_a_size_is_met_closely_and_loses_less_than_the_preset_of_that_size(wide, data, tmp_path):
    options = {"data": data, "tokens": 2048}
    preset = run(wide, tmp_path / "preset.gguf", quant="iq3_xxs", **options)
    mixed = run(wide, tmp_path / "mixed.gguf", size=f"{preset.bytes}B", **options)
    assert 0.98 * preset.bytes <= mixed.bytes == Path(mixed.out).stat().st_size <= preset.bytes
    assert mixed.kl < 0.9 * preset.kl
    assert mixed.estimated_kl < preset.estimated_kl
    assert 0.25 < mixed.estimated_kl / mixed.kl < 4
    assert f"<td>{mixed.types['blk.1.attn_v.weight']}</td>" in Path(mixed.report).read_text()


def test_a_dry_run_prints_the_plan_and_writes_nothing(wide, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("export", wide, "--data", data, "--tokens", 256, "--dry-run")
    plan = json.loads(run_cli(*flags, "--bits", 3.2, "--json").stdout)
    weights = sum(tensor.numel() for tensor in read_tensors(wide).values())
    assert 3.2 * 0.98 < 8 * (plan["bytes"] - 9000) / weights < 3.25
    assert re.search(r"\n +1( +I?Q\w+){7}", run_cli(*flags, "--bits", 3.2).stdout)
    roomy = json.loads(run_cli(*flags, "--size", "1GB", "--json").stdout)
    assert set(roomy["types"].values()) == {"F16", "F32"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quant iq2_m", "give --data"),
        ("--size 1MB", "--data is missing"),
        ("--quant q9_k", "--quant"),
        ("--data DATA --size 1MB --quant q4_0", "give one of them"),
        ("--data DATA --bits 1.9", "bits for each weight; ask for more"),
        ("--data DATA --quant bf16", "bf16 needs none"),
        ("--data DATA --quant f16 --task exact --tokens 999", "leave --tokens out"),
        ("--data DATA --dry-run --max-kl 1", "leave --max-kl out"),
        ("--to litert --size 1MB", "leave --size out"),
    ],
)
def test_what_cannot_be_made_is_refused_at_once(wide, data, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("long work began"))
    assert_refused(run_cli("export", wide, *flags.replace("DATA", str(data)).split(), "--out", tmp_path / "o"), message)
    assert not list(tmp_path.iterdir())


def test_the_smallest_size_that_a_refusal_names_can_be_reached(shallow, data, tmp_path):
    with pytest.raises(trimtab.InputError, match="out of reach") as refusal:
        run(shallow, tmp_path / "m.gguf", size="1KB", data=data, tokens=512)
    size = re.search(r"([\d.]+)MB", str(refusal.value))
    assert run(shallow, tmp_path / "m.gguf", size=size[0], data=data, tokens=512).bytes <= float(size[1]) * 1e6


def test_experts_that_no_token_reaches_are_rounded_to_the_nearest(tmp_path):
    folder = save_model("mixtral", tmp_path / "model", changes={"num_hidden_layers": 1, "num_local_experts": 256})
    few = write_lines(tmp_path / "few.jsonl", chats(9))
    file = export(folder, tmp_path / "m.gguf", "q8_0", data=few, tokens=128, force=True)
    assert kl(stock_logits(folder), engine_logits(file)) < 0.01


@pytest.mark.parametrize("value", [torch.nan, 1e6])
def test_weights_beyond_half_precision_never_reach_a_file(shallow, data, tmp_path, value):
    folder = shutil.copytree(shallow, tmp_path / "model")
    tensors = read_tensors(folder)
    tensors["model.layers.1.self_attn.v_proj.weight"][3, 3] = value
    write_tensors(folder, tensors)
    with pytest.raises(trimtab.InputError, match="not finite"):
        run(folder, tmp_path / "m.gguf", bits=5, data=data, tokens=256)
    assert not (tmp_path / "m.gguf").exists()


def test_a_run_that_is_stopped_at_every_step_or_spills_gives_the_same_bytes(
    shallow, data, tmp_path, monkeypatch, capsys
):
    options = {"bits": 6, "data": data, "tokens": 512}
    finish = LayerLoop.finish
    steps = []
    straight = run(shallow, tmp_path / "straight.gguf", **options)

    def stop_every_other(loop, *arguments, **carried):
        steps.append(loop)
        if len(steps) % 2 == 0:
            raise KeyboardInterrupt
        finish(loop, *arguments, **carried)

    monkeypatch.setattr(LayerLoop, "finish", stop_every_other)
    while not (tmp_path / "resumed.gguf").exists():
        try:
            run(shallow, tmp_path / "resumed.gguf", state_memory="0B", **options)
        except KeyboardInterrupt:
            assert len(steps) < 20
    assert len(steps) > 8
    assert "Backward pass of the head" not in capsys.readouterr().err.partition("Backward pass: resuming")[2]
    assert (tmp_path / "resumed.gguf").read_bytes() == Path(straight.out).read_bytes()
    assert not list(tmp_path.glob(".*"))


def test_states_that_are_computed_again_for_the_backward_pass_give_the_same_bytes(model, data, tmp_path, monkeypatch):
    options = {"bits": 6, "data": data, "tokens": 256, "force": True}
    kept = []
    keep = LayerLoop.keep
    expected = run(model("llama"), tmp_path / "all.gguf", **options)
    monkeypatch.setattr("trimtab.layerwise.saved_states.MOST_BYTES", 1)
    monkeypatch.setattr(LayerLoop, "keep", lambda *arguments: kept.append(keep(*arguments)))
    assert (
        Path(run(model("llama"), tmp_path / "some.gguf", **options).out).read_bytes() == Path(expected.out).read_bytes()
    )
    assert len(kept) == 3


@pytest.mark.exhaustive
def test_two_ranks_give_what_one_gives(shallow, data, tmp_path):
    one = run(shallow, tmp_path / "one.gguf", quant="q4_0", data=data, tokens=1024)
    flags = f"--quant q4_0 --data {data} --tokens 1024 --json --out {tmp_path / 'two.gguf'}".split()
    launch = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "trimtab")
    two = json.loads(call(*launch, "export", shallow, *flags))
    assert two["kl"] == pytest.approx(one.kl, rel=0.2)
    assert tensors_of(two["out"]).keys() == tensors_of(one.out).keys()
    assert not list(tmp_path.glob(".*"))


def test_the_layer_pass_makes_every_tensor_on_the_models_device(shallow, data, tmp_path, monkeypatch):
    """A tensor that is made with no device lands on the meta device here, as it would on the CPU beside a GPU."""

    def elsewhere_by_default(function):
        def wrapped(*arguments):
            with torch.device("meta"):
                return function(*arguments)

        return wrapped

    expected = run(shallow, tmp_path / "plain.gguf", bits=6, data=data, tokens=256)
    for kind, name in ((Compressor, "compress_layer"), (Quantizer, "quantize_tables"), (measure, "_backward_layer")):
        monkeypatch.setattr(kind, name, elsewhere_by_default(getattr(kind, name)))
    assert run(shallow, tmp_path / "placed.gguf", bits=6, data=data, tokens=256).kl == expected.kl


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_loses_what_the_cpu_does(shallow, data, tmp_path):
    on_cpu, on_gpu = (
        run(shallow, tmp_path / name, bits=5.5, data=data, tokens=2048, device=name) for name in ("cpu", "cuda")
    )
    assert on_gpu.kl == pytest.approx(on_cpu.kl, rel=0.3)


def test_q2_0_reaches_a_size_that_rows_of_64_cannot_without_it(data, tmp_path):
    narrow = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    folder = save_model("llama", tmp_path / "narrow", torch.float32, narrow)
    options = {"model": folder, "data": data, "tokens": 512, "bits": 3.5, "out": tmp_path / "m.gguf"}
    with pytest.raises(trimtab.InputError, match="out of reach"):
        trimtab.export(trimtab.ExportOptions(**options))
    result = trimtab.export(trimtab.ExportOptions(**options, q2_0=True))
    assert result.passed
    assert {tensor.type for tensor in read_gguf(Path(result.out)).tensors.values()} >= {"Q2_0", "F32"}
