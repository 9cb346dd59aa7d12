import itertools
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from datetime import date
from subprocess import PIPE

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.generation import chat, run
from tests.support.ggufs import export, rewrite
from tests.support.tiny import change_json, load_stock, save_model
from trimtab.engine import speeds
from trimtab.engine.costs import KERNEL_SHARE
from trimtab.engine.parts import Kernel
from trimtab.engine.sampling import SamplingParams
from trimtab.system import machine


@pytest.fixture(autouse=True)
def short_probe(monkeypatch):
    monkeypatch.setattr(speeds, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(speeds, "PANELS", 1)


def test_greedy_text_is_stock_transformers(model, exported):
    tokenizer = AutoTokenizer.from_pretrained(model("mixtral"))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "the river"}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = load_stock(model("mixtral")).generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    result = run(exported("mixtral"), temperature=0, max_tokens=12)
    assert (result.token_ids, result.text) == (expected.tolist(), tokenizer.decode(expected, skip_special_tokens=True))


def test_the_models_own_sampling_is_the_default(model, exported, tmp_path):
    plain = exported("llama")
    [likeliest] = run(plain, temperature=0, max_tokens=1).token_ids
    folder = shutil.copytree(model("llama"), tmp_path / "model")
    own = {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
    change_json(folder, own, "generation_config.json")
    file = export(folder, tmp_path / "m.gguf")
    assert run(file).token_ids == run(plain, **own).token_ids != run(plain).token_ids
    assert run(file, top_k=2).token_ids == run(plain, **own | {"top_k": 2}).token_ids
    assert run(file, temperature=0).token_ids == run(plain, temperature=0).token_ids
    assert chat(file, ["the"])[0].token_ids == chat(plain, ["the"], **own)[0].token_ids

    change_json(folder, {"suppress_tokens": [likeliest]}, "generation_config.json")
    assert likeliest not in run(export(folder, tmp_path / "suppressing.gguf"), temperature=0).token_ids


def test_yarn_that_is_added_to_a_config_lengthens_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
    file = export(save_model("llama", tmp_path / "model", changes={"rope_parameters": yarn}), tmp_path / "m.gguf")
    assert run(file, prompt="a river " * 150, context=1024, max_tokens=1).prompt_tokens > 256


def test_a_reasoning_effort_that_the_template_refuses_becomes_the_nearest(exported, tmp_path, capsys):
    template = (
        "{% if reasoning_effort | default('xhigh') not in ('xhigh', 'medium', 'low') %}{{ raise_exception('No.') }}"
        "{% endif %}{{ reasoning_effort }} {{ messages[0].content }}"
    )
    file = rewrite(exported("llama"), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    assert run(file, reasoning_effort="none").token_ids
    for asked, taken in (("minimal", "low"), ("high", "xhigh")):
        expected = run(file, prompt=f"{taken} the river", raw=True, temperature=0)
        assert run(file, reasoning_effort=asked, temperature=0).token_ids == expected.token_ids
        assert f"so {taken} is used" in capsys.readouterr().err


@given(
    st.integers(0, 99),
    st.floats(0.1, 2),
    st.sampled_from([0, 1, 7, 999]),
    st.sampled_from([1, 0.9, 0.3]),
    st.sampled_from([0, 0.1, 1]),
)
def test_the_sampler_keeps_what_transformers_keeps(seed, temperature, top_k, top_p, min_p):
    logits = scores = 3 * torch.randn(1, 200, generator=torch.manual_seed(seed))
    nucleus = [TopPLogitsWarper(top_p)] if top_p < 1 else []  # at 1 it drops what underflows
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 200),
        *nucleus,
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    ids = SamplingParams(temperature, top_k, top_p, min_p).candidates(logits[0].numpy())
    assert ids.tolist() == scores[0].isfinite().nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [(SamplingParams(1, seed=3), [0.6, 0.1, 0.3]), (SamplingParams(0.5, top_k=2, seed=-1), [0.8, 0, 0.2])],
)
def test_draws_follow_the_probabilities(sampler, expected):
    logits = np.log(np.array([0.6, 0.1, 0.3], np.float32))
    counts = Counter(sampler.sample(logits, position) for position in range(3000))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx(expected, abs=0.03)


def test_a_seed_repeats_an_answer_on_any_threads(exported):
    file = exported("granitemoe", "q4_0")
    first = run(file, seed=None)
    assert run(file, seed=first.seed, threads=3).token_ids == first.token_ids
    assert run(file, seed=1).token_ids != run(file, seed=2).token_ids


def test_a_stop_string_is_never_shown(exported):
    whole = run(exported("llama")).text
    for start, length in itertools.product([0, 4, 13, 20], [1, 2, 6]):
        stop = whole[start : start + length]
        result = run(exported("llama"), stop=[stop, whole[3:9] + "never said"])
        assert (result.text, result.ending) == (whole[: whole.index(stop)], "stop")
    assert run(exported("llama"), stop=["x" * 2000] * 40).text == whole  # a server's limits do not hold here


def test_a_template_gets_todays_date(exported, tmp_path):
    def first_ids(template):
        file = rewrite(exported("llama"), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
        return run(file, max_tokens=4).token_ids, chat(file, ["a"])[0].token_ids

    before = date.today()
    dated = first_ids("{{ strftime_now('%Y-%m-%d') }}")
    assert dated in [first_ids(str(day)) for day in {before, date.today()}]


def test_an_answer_ends_with_the_context_or_an_end_token(exported, tmp_path):
    full = run(exported("llama"), raw=True, context=12)
    assert (full.ending, full.prompt_tokens + len(full.token_ids)) == ("context", 13)
    ended = run(
        rewrite(exported("llama"), tmp_path / "m.gguf", {"tokenizer.ggml.eot_token_id": full.token_ids[0]}), raw=True
    )
    assert (ended.ending, ended.text, ended.token_ids, ended.decode_tokens_per_second) == (
        "end",
        "",
        full.token_ids[:1],
        None,
    )


def test_chat_reuses_its_cache_and_trims_old_turns(exported, capsys):
    answers = chat(exported("llama"), ["a river"] * 12 + ["stone " * 300, "a lamp"], context=128, system="seven old")
    assert len(answers) == 13
    assert answers[1].cached_tokens >= answers[0].prompt_tokens
    assert 100 < max(answer.prompt_tokens for answer in answers) <= 124
    assert {answer.ending for answer in answers} <= {"max_tokens", "end"}
    notes = capsys.readouterr().err
    assert "forgotten" in notes
    assert "That message is left out" in notes


def test_a_turn_that_the_template_fails_on_is_left_out(exported, tmp_path):
    picky = {"tokenizer.chat_template": "{{ messages[-1].content.index('river') }}"}
    assert len(chat(rewrite(exported("llama"), tmp_path / "m.gguf", picky), ["a lamp", "a river"])) == 1


def test_an_interrupted_answer_is_kept_and_the_chat_goes_on(exported):
    def interrupt(text):
        raise KeyboardInterrupt

    first, second = chat(exported("llama"), ["a river", "a lamp"], interrupt)
    assert first.ending == second.ending == "interrupted"
    assert first.text
    assert second.cached_tokens >= first.prompt_tokens


def test_the_chat_command_survives_a_real_ctrl_c(exported):
    command = [sys.executable, "-m", "trimtab", "chat", exported("llama"), "--max-tokens", "1", "--seed", "1"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdin.write(b"a river\n")
        assert process.stdout.readline()
        time.sleep(0.5)  # until it waits for the next line
        process.send_signal(signal.SIGINT)
        assert b"Ctrl-D leaves" in process.stderr.readline() + process.stderr.readline()
        assert process.communicate(b"a lamp \xff\n", timeout=60)[0].strip()
    assert process.returncode == 0


def test_running_imports_no_torch_even_when_it_exports(model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "model")
    flags = "run", folder, "--prompt", "a", "--max-tokens", "3", "--json"
    first = subprocess.run([sys.executable, "-Ximporttime", "-m", "trimtab", *flags], capture_output=True, text=True)
    assert not {line.split("|")[-1].strip() for line in first.stderr.splitlines()} & {"torch", "transformers"}
    assert ("Exporting" in first.stderr, "Exporting" in run_cli(*flags).stderr) == (True, False)
    assert {"text", "token_ids", "prefill_tokens_per_second", "decode_tokens_per_second"} <= set(
        json.loads(first.stdout)
    )
    change_json(folder, {"hidden_act": "relu"})
    with pytest.raises(trimtab.InputError, match="hidden_act = relu"):
        run(folder)
    assert len(list((tmp_path / "cache").glob("*.gguf*"))) == 1


def test_control_characters_do_not_reach_the_terminal(exported):
    flags = "run", exported("llama"), "--prompt", "a", "--temperature", 9, "--seed", 0, "--max-tokens", 200
    assert any(character < "\t" for character in json.loads(run_cli(*flags, "--json").stdout)["text"])
    assert all(character >= " " or character in "\n\t" for character in run_cli(*flags).stdout)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "a " * 300], "the context holds 256; shorten it."),
        (["--prompt", "a " * 30, "--context", 16], "raise --context"),
        (["--prompt", "a", "--context", 999], "give at most 256"),
        (["--prompt", "", "--raw"], "no tokens"),
        (["--prompt", "a", "--top-p", 0], "--top-p"),
        (["--prompt", "a", "--stop", ""], "--stop"),
        (["--prompt", "a", "--quant", "q4_0"], "leave --quant out"),
    ],
)
def test_bad_flags_get_one_line(flags, message, exported):
    assert_refused(run_cli("run", exported("llama"), *flags), message)


@pytest.mark.parametrize("command", ["chat", "bench", "fit"])
def test_a_foreign_file_gets_one_line(command, data, tmp_path):
    assert_refused(run_cli(command, data), "is not a GGUF")
    assert_refused(run_cli(command, "~nobody-at-all/absent.gguf"), "is not a file")


def test_bench_reports_what_it_ran(exported):
    result = json.loads(
        run_cli("bench", exported("granitemoe", "q4_0"), "--repeats", 1, "--threads", 1, "--json").stdout
    )
    assert (result["prompt_tokens"], result["decoded_tokens"], result["threads"]) == (128, 64, 1)
    assert result["bandwidth_share"] == result["decode_bytes_per_second"] / result["bandwidth_bytes_per_second"]
    assert "GB/s" in run_cli("bench", exported("llama"), "--repeats", 1).stdout


def test_the_engine_can_be_held_to_slower_kernels(exported, monkeypatch):
    bench = ("bench", exported("llama"), "--repeats", 1, "--json")
    monkeypatch.setenv("TRIMTAB_KERNELS", "plain")
    assert json.loads(run_cli(*bench).stdout)["kernels"] == "plain"
    monkeypatch.setenv("TRIMTAB_KERNELS", "mmx")
    assert_refused(run_cli(*bench), "TRIMTAB_KERNELS is 'mmx'")


def fit(model, **options):
    return trimtab.fit(trimtab.FitOptions(model=model, **options))


def test_fit_needs_no_weights_and_counts_every_expert_for_memory_only(model, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "measure_kernels", lambda types, _: dict.fromkeys(types, 1e9))
    folder = shutil.copytree(
        model("mixtral"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "tokenizer*")
    )
    few = fit(folder, quant="q4_0")
    assert few.bytes_needed == fit(exported("mixtral", "q4_0")).bytes_needed
    change_json(folder, {"num_local_experts": 64})
    many = fit(folder, quant="q4_0")
    assert many.bytes_needed - few.bytes_needed == pytest.approx(6 * 56 * (2 * 128 * 32 + 64 * 96) * 18 / 32, rel=0.01)
    routers = 6 * 56 * 32 / 1e9
    assert 1 / many.decode_tokens_per_second - 1 / few.decode_tokens_per_second == pytest.approx(routers / KERNEL_SHARE)


def test_fit_counts_each_types_speed_and_the_kv_caches_type(exported, monkeypatch):
    file = exported("llama")
    assert fit(file, kv_cache="int8").bytes_needed < fit(file).bytes_needed
    slow = {Kernel("F16"): 1e9}
    monkeypatch.setattr(speeds, "measure_kernels", lambda types, _: dict.fromkeys(types, 3e9) | slow)
    found = {name: one.decode_tokens_per_second for name, one in fit(file).quants.items()}
    assert found["bf16"] == pytest.approx(3 * found["f16"])


def test_fits_advice_makes_it_fit(data, tmp_path):
    folder = save_model(
        "mixtral", tmp_path / "model", changes={"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 2}
    )
    needed = fit(folder).quants["q4_0"].bytes_needed
    assert fit(folder, memory=f"{needed}B").advice[-1].endswith("--quant q4_0")
    assert "Nothing would" in fit(folder, memory="1MB").advice[0]
    assert "would ruin the model" in fit(folder, memory=f"{needed - 800_000}B").advice[0]
    memory = f"{needed - 300_000}B"
    command = (
        fit(folder, memory=memory).advice[1].replace("YOUR_TEXT", str(data)).replace("small", str(tmp_path / "small"))
    )
    assert run_cli(*shlex.split(command)[1:], "--tokens", 512).exit_code == 0
    assert fit(tmp_path / "small.gguf", memory=memory).fits


def test_container_limits_count(tmp_path, monkeypatch):
    (tmp_path / "pod/box").mkdir(parents=True)
    for name, text in {
        "self": "0::/pod/box",
        "pod/cpu.max": "50000 100000",
        "pod/box/cpu.max": "max 100000",
        "pod/memory.max": "12345",
        "pod/memory.stat": "anon 345\nfile 9000",
    }.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    assert (machine.cores(), machine.free_memory()) == (1, 12000)


def test_the_gate_takes_a_gguf_and_leaves_out_its_calibration(model, exported, data, tmp_path, capsys):
    def gate(file, **options):
        return trimtab.gate(
            trimtab.GateOptions(original=model("granitemoe"), candidate=file, data=data, tokens=500, **options)
        )

    exact = gate(exported("granitemoe"), generate=1, max_kl=1e-4, out=tmp_path / "report.html")
    assert exact.passed
    assert exact.generation.answers[0].original.text[:20] == exact.generation.answers[0].candidate.text[:20]
    rounded = gate(export(model("granitemoe"), tmp_path / "m.gguf", "q4_0", data=data, tokens=512))
    assert rounded.kl > 10 * exact.kl
    assert "records that a model was calibrated on" in capsys.readouterr().err
    with pytest.raises(trimtab.InputError, match="different vocabularies"):
        gate(
            rewrite(
                exported("granitemoe"), tmp_path / "other.gguf", {"tokenizer.ggml.tokens": list(map(str, range(320)))}
            )
        )
