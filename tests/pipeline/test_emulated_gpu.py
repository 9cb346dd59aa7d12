"""The main path on an emulated GPU, which raises where CUDA would, against the same commands on the CPU."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support.cli import run_cli
from tests.support.oracles import ROOT
from tests.support.quantizers import quantize_model
from tests.support.sweeps import sweep
from tests.support.tiny import two_layers

GATE = "--tokens 256 --force --task exact --max-tokens 3 --problems 4"
# Name: the model, its format, and the command.
JOBS = {
    "experts": ("qwen3_moe", "fp8-block", "shrink --size 1MB --experts 4 --neurons 32 --to gguf"),
    "checkpoint": ("llama", None, "shrink --neurons 64 --state-memory 100KB"),
    "mxfp4": ("gpt_oss", "mxfp4-gpt-oss", "export --quant q4_0"),
    "vocabulary": ("llama", None, "shrink --size 1MB --vocabulary 300 --no-prune --to gguf"),
    "recurrent": ("qwen3_5", None, "shrink --size 1MB --neurons 32 --to gguf"),
    "latent": ("deepseek_v3", None, "shrink --size 1MB --neurons 32 --to gguf"),
    "shared keys": ("gemma4", None, "export --bits 6"),
    "distilled": ("llama", None, "shrink --size 1MB --effort best --to gguf"),
    "mlx": ("qwen3_moe", None, "shrink --size 200KB --no-prune --to mlx"),
    "fp8": ("qwen3_moe", None, "shrink --scheme fp8 --to compressed-tensors"),
    "nvfp4": ("qwen3_moe", None, "shrink --scheme nvfp4 --to compressed-tensors"),
    "trained": ("llama", None, "train"),
}
BATCHES = {"main": list(JOBS)[:2], "the rest": list(JOBS)[2:]}


def on_emulated_gpu(gigabytes, *commands):
    """Return each command's result and counts, and all that they said."""
    command = [sys.executable, "-m", "tests.support.emulated_gpu", str(gigabytes), json.dumps(commands)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    lines = list(map(json.loads, done.stdout.splitlines()))
    return list(zip(lines[::2], lines[1::2], strict=True)), done.stderr


def command_for(name, data, folder):
    family, format, words = JOBS[name]
    source = two_layers(family, folder / name, torch.bfloat16)
    if format:
        quantize_model(source, format)
    command, *flags = words.split()
    return [command, str(source), *flags, *GATE.split(), "--data", str(data), "--json"]


@pytest.mark.parametrize("batch", sweep(BATCHES, exhaustive=["the rest"]))
def test_a_gpu_is_taken_by_default_and_loses_what_the_cpu_does(batch, data, tmp_path):
    commands = {name: command_for(name, data, tmp_path) for name in BATCHES[batch]}
    on_gpu = [[*command, "--out", str(tmp_path / name / "gpu")] for name, command in commands.items()]
    runs, said = on_emulated_gpu(80, *on_gpu)
    assert "on the CPU" not in said
    assert "slower" not in said.replace("much slower", "")  # transformers says that of its own fallbacks
    for (name, command), (result, counts) in zip(commands.items(), runs, strict=True):
        on_cpu = json.loads(run_cli(*command, "--out", tmp_path / name / "cpu").stdout)
        assert counts["launches"] > 1000, name
        assert result["kl"] == pytest.approx(on_cpu["kl"], rel=0.5, abs=2e-3), name
        assert result["task"]["precision"].endswith("in transformers"), name


@pytest.mark.exhaustive
def test_a_dense_model_waits_for_the_gpu_only_for_results(data, tmp_path):
    source = two_layers("llama", tmp_path / "model", torch.bfloat16)
    flags = ["--bits", "6", "--tokens", "256", "--task", "none", "--force", "--json", "--out", str(tmp_path / "o.gguf")]
    [(_, counts)], _ = on_emulated_gpu(80, ["export", str(source), "--data", str(data), *flags])
    assert counts["syncs"] < 110


@pytest.mark.exhaustive
def test_a_gpu_without_room_for_a_layer_is_left_alone(data, tmp_path):
    [(result, counts)], said = on_emulated_gpu(
        0.001, [*command_for("checkpoint", data, tmp_path), "--out", str(tmp_path / "small")]
    )
    assert "Using the CPU" in said
    assert result["kl"] > 0
    assert "launches" not in counts
