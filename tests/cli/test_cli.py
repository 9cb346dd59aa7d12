import json
import re
import shutil
import signal
import subprocess
import sys
from typing import get_args

import pytest
import torch

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.tiny import chats, write_lines
from trimtab.cli.sections import COMMANDS
from trimtab.evaluate.tasks import TaskName
from trimtab.layerwise.model import LayerwiseModel
from trimtab.prune.scores import AXIS_OF


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("long work began"))


def test_run_imports_no_other_command():
    program = "import sys, trimtab.cli.commands as cli; cli.make_app('run'); print(*sys.modules)"
    imported = set(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split())
    assert "trimtab.commands.run" in imported
    assert not imported & {"trimtab.commands.shrink", "trimtab.decider", "trimtab.sae", "rich", "gguf"}


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trimtab", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "shrink" in run.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


def test_help_opens_with_what_everyone_needs_and_lists_choices():
    text = run_cli("shrink", "--help").stdout
    flags = re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)
    assert flags[:4] == ["--data", "--size", "--out", "--effort"]
    assert flags[-3:] == ["--score", "--no-repair", "--protect"]
    assert all(choice in text for choice in ("quick|normal|best", *get_args(TaskName)))
    assert all(score in re.sub(r"-\n +", "-", text) for score in AXIS_OF)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_command_and_each_of_its_flags_once(command):
    assert f"  {command}  " in run_cli("--help").stdout
    options = getattr(trimtab, f"{command.title().replace(' ', '')}Options")
    listed = re.findall(r"^  (?:--([\w-]+)|([A-Z]+) )", run_cli(*command.split(), "--help").stdout, re.MULTILINE)
    names = [(flag or argument).lower().replace("-", "_") for flag, argument in listed]
    assert sorted(name for name in names if name not in ("details", "json", "help")) == sorted(options.model_fields)


@pytest.mark.parametrize("flags", ["shrink m --size 1GB --out m.gguf", "shrink m", "export m --size 1GB"])
def test_with_no_data_one_line_says_what_to_give(flags):
    result = run_cli(*flags.split())
    assert_refused(result, "sample:python")
    assert "export --quant" in result.stderr


def test_json_is_one_object_with_the_promised_keys(model, data, tmp_path):
    shared = ("--data", data, "--tokens", 512, "--json")
    observed = run_cli("observe", model("llama"), "--out", tmp_path / "seen", *shared)
    shrunk = run_cli("shrink", model("llama"), "--neurons", "50%", "--out", tmp_path / "small", *shared)
    gated = run_cli("gate", model("llama"), tmp_path / "small", "--max-kl", 1e-6, *shared)
    assert [result.exit_code for result in (observed, shrunk, gated)] == [0, 0, 1]
    observed, shrunk, gated = (json.loads(result.stdout) for result in (observed, shrunk, gated))
    assert observed["calibration_tokens"] == shrunk["calibration_tokens"] == 512
    assert {"kl", "top1", "tokens", "parameters_kept"} <= shrunk.keys()
    assert (shrunk["verdict"], shrunk["passed"], gated["verdict"], gated["passed"]) == ("passed", True, "failed", False)


def test_a_failed_gate_keeps_the_report_and_publishes_no_model(model, data, tmp_path):
    flags = ("--data", data, "--tokens", 512, "--neurons", 32, "--max-kl", 1e-6, "--out", tmp_path / "small")
    results = [run_cli("shrink", model("llama"), *flags) for _ in range(2)]
    assert [result.exit_code for result in results] == [1, 1]
    assert "over the limit" in results[0].stdout
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["cache", "small-report-2.html", "small-report.html"]
    assert "resuming after 6 of 6 layers" in results[1].stderr


@pytest.mark.usefixtures("no_long_work")
def test_a_dry_run_of_named_widths_prints_the_plan_at_once(model, data):
    result = run_cli("shrink", model("granitemoe"), "--data", data, "--experts", "50%", "--dry-run")
    assert result.exit_code == 0
    assert "4 of 8 experts" in result.stdout


@pytest.mark.usefixtures("no_long_work")
@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("granitemoe", "--experts 1", "each token uses 2"),
        ("granitemoe", "--experts 9", "only 8"),
        ("granitemoe", "--experts 0.5", "ambiguous"),
        ("llama", "--experts 2", "dense"),
        ("deepseek_v3", "--experts 5", "keep 4 or 6"),
        ("deepseek_v3", "--experts 2", "groups need 4"),
        ("deepseek_v3", "--experts 4 --pad-to 7", "multiple of the 2 routing groups"),
        ("deepseek_v3", "--experts 6 --pad-to 4", "at least the 6"),
        ("deepseek_v3", "--keep 80% --pad-to 8", "fixed shape"),
        ("deepseek_v3", "--experts 4 --keep-mtp", "no multi-token"),
        ("deepseek_v3", "--experts 4 --balance-groups", "REAP's observations"),
        ("deepseek_v3", "--experts 4 --score ean_ca", "only in REAP"),
        ("qwen3_moe", "--experts 4 --pad-to 8", "no selection bias"),
        ("ernie4_5_moe", "--experts 4 --pad-to 8", "no selection bias"),
        ("llama", "--layers 1", "--protect"),
        ("llama", "--neurons 0", "nothing would be left"),
        ("granitemoe", "--neurons 44", "keep 40"),
        ("llama", "--keep 70", "out of reach"),
        ("llama", "--keep 120%", "up to 100%"),
        ("llama", "--size 1KB", "out of reach"),
        ("llama", "--size 1.5", "with a unit"),
        ("llama", "--keep 70% --size 1GB", "one of them"),
        ("llama", "", "no target"),
        ("llama", "--max-kl nan", "--max-kl"),
        ("llama", "--max-kl 0.1 --tokens 256", "several records to choose on"),
        ("llama", "--layers 5 --tokens 3", "--tokens"),
        ("llama", "--layers 5 --score best", "unknown"),
        ("llama", "--layers 5 --score reap", "ranks experts"),
        ("llama", "--neurons 5 --score refit --no-repair", "while repairing"),
        ("llama", "--layers 5 --device cuda:99", "no such GPU"),
        ("llama", "--layers 5 --data nowhere.txt", "does not exist"),
    ],
)
def test_an_impossible_request_is_refused_in_one_line(model, data, tmp_path, name, flags, message):
    assert_refused(run_cli("shrink", model(name), "--data", data, "--out", tmp_path / "out", *flags.split()), message)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("no_long_work")
def test_too_little_text_and_unusable_outputs_are_refused(model, data, tmp_path):
    few = write_lines(tmp_path / "few.jsonl", chats(3) * 50)
    cases = [
        (few, tmp_path / "out", "Too little text"),
        (data, tmp_path, "already exists"),
        (data, model("llama") / "out", "never written to"),
        (data, few / "out", "not a folder"),
    ]
    for text, out, message in cases:
        assert_refused(run_cli("shrink", model("llama"), "--layers", 5, "--data", text, "--out", out), message)


@pytest.mark.usefixtures("no_long_work")
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "mamba"}, "'mamba', which is not supported"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "quantized by 'awq'"),
        ("config.json", {"intermediate_size": 64}, "config.json implies"),
        ("config.json", {"num_hidden_layers": 5}, "more layers"),
        ("config.json", {"hidden_size": "wide"}, "transformers refuses"),
        ("config.json", None, "not valid JSON"),
        ("model.safetensors", None, "damaged"),
        ("tokenizer.json", None, "no usable tokenizer.json"),
    ],
)
def test_a_damaged_or_foreign_model_is_refused(model, data, tmp_path, file, change, message):
    path = shutil.copytree(model("llama"), tmp_path / "model") / file
    content = path.read_bytes()
    path.write_bytes(json.dumps(json.loads(content) | change).encode() if change else content[:-100])
    assert_refused(run_cli("observe", path.parent, "--data", data, "--out", tmp_path / "out"), message)


def test_users_text_cannot_steer_the_terminal(model, tmp_path):
    records = [chat | {"domain": ["\x1b[2J", "[/b]"][number % 2]} for number, chat in enumerate(chats(6))]
    result = run_cli(
        "gate", model("llama"), model("llama"), "--data", write_lines(tmp_path / "a.jsonl", records), "--details"
    )
    assert "\x1b" not in result.stdout
    assert "[/b]" in result.stdout
    assert "passed" not in result.stdout.lower()


def test_running_out_of_memory_is_one_line(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert_refused(
        run_cli("observe", model("llama"), "--data", data, "--tokens", 512, "--out", tmp_path / "o"), "--state-memory"
    )


@pytest.mark.parametrize(
    ("function", "command", "cure"),
    [
        ("run", "run m --prompt a", "--context"),
        ("decide_train", "decide train m --data d --out o", "smaller model"),
        ("export", "export m --to litert", "smaller model"),
    ],
)
def test_running_out_of_memory_advises_only_flags_that_the_command_takes(monkeypatch, function, command, cure):
    monkeypatch.setattr(f"trimtab.{function}", lambda *_: bytearray(2**60))
    result = run_cli(*command.split())
    assert_refused(result, cure)
    assert "--state-memory" not in result.stderr


def test_a_hub_models_weights_are_not_fetched_for_an_impossible_target(model, data, hub):
    hub.publish("some/model", model("llama"))
    assert_refused(run_cli("shrink", "some/model", "--data", data, "--experts", 2, "--dry-run"), "dense")
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_like_a_model(model, data, tmp_path, stop):
    command = ["-m", "trimtab", "shrink", model("llama"), "--data", data, "--layers", "5", "--out", tmp_path / "small"]
    command += ["--tokens", "512"]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Scoring the original"))
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    left = [path.name for path in tmp_path.iterdir() if path.name != "cache"]
    assert all(name.startswith(".") and name.endswith(".partial") for name in left)
    assert len(left) == 1
