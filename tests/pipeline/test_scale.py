"""Spilling, resuming and sharing rows. What they cost is measured in benchmarks/scale.py."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import trimtab
from tests.support.cli import run_cli
from tests.support.tiny import kept_of, read_tensors, same_bytes, save_model
from trimtab.formats.safetensors import spill, writer
from trimtab.formats.safetensors.stored import DTYPES, Stored
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal, LayerLoop
from trimtab.models.shards import read_headers
from trimtab.pipeline.compressor import Compressor


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """`shallow(name)` is a tiny model of three layers: the fewest of which one can be removed."""
    return functools.cache(
        lambda name: save_model(name, tmp_path_factory.mktemp(name), changes={"num_hidden_layers": 3})
    )


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_close_models(first, second):
    assert [(one["layer"], one["experts"], one["neurons"]) for one in kept_of(first)] == [
        (one["layer"], one["experts"], one["neurons"]) for one in kept_of(second)
    ]
    torch.testing.assert_close(read_tensors(first.out), read_tensors(second.out), atol=2e-3, rtol=0)
    assert first.kl == pytest.approx(second.kl, rel=1e-3)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_spilling_changes_no_byte_and_chunks_only_the_rounding(shallow, shrink, monkeypatch, name):
    target = {"neurons": 64, "layers": 2, "tokens": 512}
    whole = shrink(shallow(name), **target)
    monkeypatch.setattr("trimtab.layerwise.batches.CHUNK_TOKENS", 200)
    chunked = shrink(shallow(name), **target)
    mapped = spill.mapped
    spilled_files = set()
    monkeypatch.setattr(
        spill, "mapped", lambda path, *rest, **more: spilled_files.add(path) or mapped(path, *rest, **more)
    )
    spilled = shrink(shallow(name), state_memory="0B", **target)
    assert len(spilled_files) > 100
    assert files_of(spilled.out)["model.safetensors"] == files_of(chunked.out)["model.safetensors"]
    assert_close_models(whole, chunked)


def test_what_is_in_memory_stays_within_the_budget_and_is_given_back(tmp_path):
    with spill.spilling(tmp_path, spill.Budget(host=1000)):
        tensors = [spill.Spillable(torch.full((100,), float(number))) for number in range(5)]
        assert len(list(tmp_path.glob("*/*"))) == 3
        tensors[4].in_place().add_(1)
        assert [float(one.get()[0]) for one in tensors] == [0, 1, 2, 3, 5]
        tensors.clear()
        tensors.append(spill.Spillable(torch.zeros(250)))
        assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    ("name", "target"),
    [("deepseek_v3", {"experts": 4, "neurons": 32, "layers": 2}), ("llama", {"keep": "85%"})],
)
def test_a_run_stopped_at_every_few_layers_gives_the_same_bytes(shallow, shrink, monkeypatch, tmp_path, name, target):
    finish = LayerLoop.finish
    steps = []
    stopping = False

    def stop_or_finish(loop, *arguments, **carried):
        steps.append(loop)
        if stopping and len(steps) % 4 == 0:
            raise KeyboardInterrupt
        finish(loop, *arguments, **carried)

    monkeypatch.setattr(LayerLoop, "finish", stop_or_finish)
    straight = shrink(shallow(name), tokens=256, **target)
    needed = len(steps)
    stopping = True
    stops = 0
    steps.clear()
    shutil.rmtree(tmp_path / "cache")
    while not (tmp_path / "resumed").exists():
        try:
            shrink(shallow(name), tokens=256, out=tmp_path / "resumed", **target)
        except KeyboardInterrupt:
            stops += 1
    assert len(steps) == needed + stops  # only the layer that was under way is done again
    assert stops >= 5
    assert files_of(tmp_path / "resumed") == files_of(straight.out)
    assert not list(tmp_path.glob(".*"))


def test_a_killed_process_resumes(model, data, tmp_path):
    def command(out):
        flags = f"--data {data} --tokens 512 --experts 4 --out {tmp_path / out}"
        return ["shrink", str(model("mixtral")), *flags.split()]

    with subprocess.Popen(
        [sys.executable, "-m", "trimtab", *command("killed")],
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    ) as process:
        while process.poll() is None and not list(tmp_path.glob(".killed.*/model/1.states")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Pruning and repairing: resuming after" in run_cli(*command("killed")).stderr
    run_cli(*command("straight"))
    assert files_of(tmp_path / "killed") == files_of(tmp_path / "straight")


def test_other_settings_do_not_resume_and_two_runs_do_not_share_a_folder(
    shallow, shrink, monkeypatch, tmp_path, capsys
):
    def clash(*_, **__):
        with pytest.raises(trimtab.InputError, match="Another run is writing"):
            shrink(shallow("mixtral"), experts=4, tokens=256, out=tmp_path / "small")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.Shards, "finish", clash)
        shrink(shallow("mixtral"), experts=4, tokens=256, out=tmp_path / "small")
    shrink(shallow("mixtral"), experts=4, tokens=512, out=tmp_path / "small")
    notes = capsys.readouterr().err
    assert "resuming" not in notes
    assert "a run with other settings" in notes
    assert not list(tmp_path.glob(".*"))


def test_states_are_saved_at_times_and_when_the_loop_is_stopped(tmp_path):
    def states(step):
        return ChunkedTensor([spill.Spillable(torch.full((2, 2), step))], 1, shared=False)

    def saved():
        return sorted(path.name for path in tmp_path.glob("loop/*.states"))

    loop = Journal(tmp_path).loop("loop", range(6), "Looping")
    for step in loop:
        if step == 4:
            assert saved() in ([], ["1.states"])
            break
        loop.finish(step, states=states(step))
    assert saved() == ["1.states", "4.states"]
    resumed = Journal(tmp_path).loop("loop", range(6), "Looping")
    assert list(resumed.remaining) == [4, 5]
    assert next(iter(resumed.carried("states", states(0)))).tolist() == [[3, 3], [3, 3]]
    assert [resumed.result(step) for step in range(4)] == [0, 1, 2, 3]


def test_full_memory_is_a_clear_error_and_loses_nothing(shallow, shrink, monkeypatch, tmp_path, capsys):
    target = {"experts": 4, "tokens": 256, "out": tmp_path / "small"}
    compress_layer = Compressor.compress_layer

    def greedy(compressor, index):
        return torch.empty(1 << 50) if index == 2 else compress_layer(compressor, index)

    with monkeypatch.context() as patch, pytest.raises(trimtab.InputError, match=r"memory is full.*same command"):
        patch.setattr(Compressor, "compress_layer", greedy)
        shrink(shallow("mixtral"), **target)
    shrink(shallow("mixtral"), **target)
    assert "Pruning and repairing: resuming after 2 of 3" in capsys.readouterr().err


def test_too_little_disk_is_refused_first(shallow, shrink, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(trimtab.InputError, match="make room"):
        shrink(shallow("mixtral"), experts=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "file", ["model-00002-of-00004.safetensors", "compressed.1", "40"], ids=["shard", "journal", "spill"]
)
def test_a_full_disk_is_a_clear_error_and_loses_nothing(shallow, shrink, monkeypatch, tmp_path, capsys, file):
    target = {"experts": 4, "tokens": 256, "state_memory": "0B"}
    open_path = Path.open
    with monkeypatch.context() as patch, pytest.raises(trimtab.InputError, match=r"disk is full.*same command"):
        patch.setattr(
            Path,
            "open",
            lambda path, *rest, **more: open_path(Path("/dev/full") if path.name == file else path, *rest, **more),
        )
        shrink(shallow("mixtral"), out=tmp_path / "small", **target)
    resumed = shrink(shallow("mixtral"), out=tmp_path / "small", **target)
    assert "resuming" in capsys.readouterr().err
    assert files_of(resumed.out) == files_of(shrink(shallow("mixtral"), **target).out)


# Starting a rank takes far longer than a job, so each runs several commands, in the group that the first one joined.
RANK = """
import json, sys, torch.distributed
from trimtab.cli.app import app
from trimtab.pipeline import refine
refine.RATE_PER_KL = 10
leave, torch.distributed.destroy_process_group = torch.distributed.destroy_process_group, lambda: None
for command in json.loads(sys.argv[1]):
    assert not app(command, standalone_mode=False)
leave()
"""


def on_two_ranks(*commands):
    """Return each command's result, and all that they said. A command is its name, its model and its options."""
    lines = []
    for name, model, options in commands:
        flags = [f"--{flag.replace('_', '-')}={value}" for flag, value in options.items()]
        lines.append([name, str(model), *flags, "--force", "--json"])
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 --no-python"
    command = [sys.executable, *torchrun.split(), sys.executable, "-c", RANK, json.dumps(lines)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines())), done.stderr


def test_two_ranks_prune_as_one_does(shallow, shrink, data, tmp_path):
    """With 160 tokens there is one validation row, so a rank has none."""
    jobs = {"gpt_oss": {"experts": 4, "neurons": 64, "tokens": 2048}, "llama": {"keep": "85%", "tokens": 160}}
    commands = [("shrink", shallow(name), jobs[name] | {"data": data, "out": tmp_path / name}) for name in jobs]
    results, _ = on_two_ranks(*commands)
    for (name, target), result in zip(jobs.items(), results, strict=True):
        assert_close_models(trimtab.ShrinkResult(**result), shrink(shallow(name), **target))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.exhaustive
def test_two_ranks_distil_and_train_as_one_does(shallow, shrink, data, tmp_path, capsys, monkeypatch):
    best = {"size": "45KB", "neurons": "100%", "layers": "100%", "effort": "best", "tokens": 400, "task": "none"}
    training = {"data": data, "teacher": shallow("llama"), "tokens": 400, "batch_size": 5, "learning_rate": 0.01}
    (distilled, trained), said_by_two = on_two_ranks(
        ("shrink", shallow("llama"), best | {"data": data, "out": tmp_path / "best.gguf"}),
        ("train", shallow("gpt_oss"), training | {"out": tmp_path / "trained"}),
    )
    monkeypatch.setattr("trimtab.pipeline.refine.RATE_PER_KL", 10)  # since random weights lose so little
    shrink(shallow("llama"), **best, out=tmp_path / "alone.gguf")
    assert distilled["bytes"] <= 45_000
    together, by_one = (
        re.findall(r"loss after (\d+) steps: (\S+)", said) for said in (said_by_two, capsys.readouterr().err)
    )
    assert len({loss for _, loss in by_one}) > 1
    assert len(together) > len(by_one)  # and then come those of `train`
    for (step, loss), (own_step, own_loss) in zip(together, by_one, strict=False):
        assert (step, float(loss)) == (own_step, pytest.approx(float(own_loss), rel=0.5))
    alone = trimtab.train(
        trimtab.TrainOptions(model=shallow("gpt_oss"), **training, force=True, out=tmp_path / "alone")
    )
    assert trained["training"]["train_loss"] == pytest.approx(alone.training.train_loss, rel=1e-3)
    assert trained["kl"] == pytest.approx(alone.kl, rel=1e-2)
    assert not list(tmp_path.glob(".*"))


@given(
    st.lists(
        st.tuples(st.sampled_from(list(DTYPES.values())), st.lists(st.integers(0, 3), max_size=3)),
        min_size=1,
        max_size=5,
    ),
)
def test_safetensors_reads_what_the_writer_wrote_and_copied(tmp_path_factory, kinds):
    folder = tmp_path_factory.mktemp("shards")
    tensors = {str(number): torch.rand(shape).to(dtype) for number, (dtype, shape) in enumerate(kinds)}
    writer.write_shard({name: Stored.of(tensor) for name, tensor in tensors.items()}, folder / "first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trimtab.system.paths.COPIED_BYTES", 7)
        stored = {name: Stored.at(one) for name, one in read_headers(folder / "first").items()}
        writer.write_shard(stored, folder / "copy")
    assert all(same_bytes(tensors[name], tensor) for name, tensor in load_file(folder / "copy").items())
    assert (folder / "copy").read_bytes() == (folder / "first").read_bytes()
