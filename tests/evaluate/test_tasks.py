"""The gate's task accuracy, prompts with no answers, and rivals."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import export, rewrite, same_tensors
from tests.support.scripted import script_answers
from tests.support.tiny import chats, load_stock, read_json, write_lines
from trimtab.data.columns import Columns
from trimtab.data.files import DataFormat, read_data
from trimtab.engine.model import Engine
from trimtab.engine.predictor import EngineGenerator
from trimtab.formats.gguf.header import read_gguf
from trimtab.layerwise.model import LayerwiseModel

SHORT = {"max_tokens": 6, "tokens": 64}


def gate(original, candidate, data, **options):
    return trimtab.gate(trimtab.GateOptions(original=original, candidate=candidate, data=data, **SHORT | options))


def alone(file, question, max_tokens=6):
    options = trimtab.RunOptions(model=file, prompt=question, temperature=0, max_tokens=max_tokens, draft="off")
    return trimtab.run(options).text.strip()


@pytest.fixture(scope="module")
def files(exported):
    return exported("llama"), exported("llama", "q4_0"), exported("llama", "q8_0")


@pytest.fixture(scope="module")
def questions():
    return list(dict.fromkeys(chat["question"] for chat in chats(40, seed=3)))


@pytest.fixture
def prompts(questions, tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", [{"prompt": question} for question in questions])


@pytest.fixture
def answered(monkeypatch):
    """The prompts that any engine has answered."""
    seen = []
    generate = EngineGenerator.generate
    monkeypatch.setattr(EngineGenerator, "generate", lambda self, some: seen.extend(some) or generate(self, some))
    return seen


@pytest.fixture
def no_model_runs(monkeypatch):
    for kind, name in (LayerwiseModel, "over"), (Engine, "__init__"):
        monkeypatch.setattr(kind, name, lambda *_, **__: pytest.fail("a model ran"))


def test_the_counts_are_those_of_answering_one_at_a_time(files, questions, tmp_path):
    before, after = ([alone(file, question) for question in questions] for file in files[:2])
    references = [pair[number % 3 == 0] or "x" for number, pair in enumerate(zip(before, after, strict=True))]
    records = [{"question": one, "answer": other} for one, other in zip(questions, references, strict=True)]
    was, now = (
        [a.lower().removesuffix(".") == r.lower().removesuffix(".") for a, r in zip(one, references, strict=True)]
        for one in (before, after)
    )
    lost, gained = (sum(a and not b for a, b in zip(*pair, strict=True)) for pair in ((was, now), (now, was)))
    assert lost > gained > 0

    data = write_lines(tmp_path / "d.jsonl", records)
    result = gate(*files[:2], data, task="exact", max_drop=lost - gained, examples=True, out=tmp_path / "report.html")
    task = result.task
    assert (task.measure, task.problems, task.lost, task.gained) == ("accuracy", len(records), lost, gained)
    assert (task.original, task.candidate) == (sum(was) / len(was), sum(now) / len(now))
    assert task.drop_low < task.original - task.candidate < task.drop_high
    assert result.passed is True
    assert "too wide to tell" in task.describe()[-1]
    assert Path(result.report).read_text().count("<details") == lost

    failed = run_cli("gate", *files[:2], "--data", data, "--task", "exact", "--max-tokens", 6, "--max-drop", "1%")
    assert failed.exit_code == 1
    assert "in accuracy is over the limit of 1.0%" in failed.stdout


def test_a_model_gated_against_itself_loses_and_gains_nothing(model, files, prompts, tmp_path):
    renamed = rewrite(files[0], tmp_path / "renamed.gguf", {"general.name": "so that it shares no cached answers"})
    task = gate(model("llama"), renamed, prompts, task="exact", max_tokens=40).task
    assert (task.measure, task.lost, task.gained, task.candidate) == ("agreement", 0, 0, task.original)
    assert (task.precision_original, task.precision) == ("f16", "as stored")
    assert gate(model("llama"), files[1], prompts, task="exact", problems=2).task.precision_original == "q8_0"


def test_the_engines_answers_are_those_of_stock_transformers(model, files, prompts):
    stock = load_stock(model("llama"))
    tokenizer = AutoTokenizer.from_pretrained(model("llama"))
    same = []

    def compare(prompt, answer, _):
        turn = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        ids = stock.generate(torch.tensor([turn.input_ids]), max_new_tokens=6)[0, len(turn.input_ids) :]
        same.append(answer == tokenizer.decode(ids).removesuffix("<|end|>").strip())
        return True

    assert gate(files[0], files[0], prompts, task=compare, problems=10).task.name == "compare"
    assert sum(same) >= 18  # of 20: half precision may turn a near-tie


def test_json_is_marked_by_key_and_reasoning_is_left_out(files, tmp_path, monkeypatch):
    said = {"the original": '<think>{"a": 0}</think>{"a": 1, "b": 2}', "the candidate": '```\n{"a": 1, "b": 3}\n```'}
    tokenizer = AutoTokenizer.from_pretrained(files[0].parent, gguf_file=files[0].name)
    monkeypatch.setattr(
        "trimtab.evaluate.exam.cached_answers",
        lambda _, some, label: [type("", (), {"ids": tokenizer.encode(said[label]), "stopped": True})] * len(some),
    )
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": f"{n}", "response": {"a": 1, "b": 2}} for n in range(4)])
    task = gate(*files[:2], data, task="json").task
    assert (task.original, task.candidate) == (1, 0)
    assert {key: (one.original, one.candidate) for key, one in task.keys.items()} == {"a": (1, 1), "b": (1, 0)}


def test_an_original_that_gets_nothing_right_is_pointed_out(files, data):
    task = gate(*files[:2], data, task="exact", problems=20).task
    assert "must be taught the task" in " ".join(task.describe())
    assert task.cut_off_original > 15


def test_a_second_candidate_costs_only_its_own(model, files, data, answered, monkeypatch):
    options = {"task": "exact", "problems": 5}
    first = gate(model("llama"), files[0], data, **options)
    assert len(answered) == 5  # the original's export is the candidate itself
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("the original ran again"))
    gate(model("llama"), files[2], data, **options)
    assert len(answered) == 10
    assert gate(model("llama"), files[0], data, **options) == first
    assert len(answered) == 10


def test_a_stopped_run_goes_on_where_it_was(files, data, tmp_path, monkeypatch, answered):
    options = {"task": "exact", "generate": 0, "problems": 10}
    generate = EngineGenerator.generate

    def stopping(self, some):
        yield from list(generate(self, some))[:4]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EngineGenerator, "generate", stopping)
        gate(*files[:2], data, **options)
    for file in [*tmp_path.glob("cache/answers/*.jsonl"), *tmp_path.glob("cache/states/*")]:
        file.write_bytes(file.read_bytes()[:-5])
    answered.clear()
    resumed = gate(*files[:2], data, **options)
    assert len(answered) == 7 + 10
    shutil.rmtree(tmp_path / "cache")
    assert gate(*files[:2], data, **options) == resumed


def test_cached_answers_serve_a_lower_limit_and_not_a_higher_one(files, prompts, answered):
    def texts(limit):
        generation = gate(files[0], files[0], prompts, generate=3, max_tokens=limit).generation
        return [pair.original.text for pair in generation.answers]

    short = texts(4)
    longer = texts(12)
    count = len(answered)
    assert (texts(4), len(answered)) == (short, count)
    assert all(len(one) < len(other) for one, other in zip(short, longer, strict=True))


def test_prompts_alone_calibrate_as_the_originals_answers_would(model, files, questions, prompts, tmp_path):
    def calibrated(data, name):
        options = {"model": model("llama"), "quant": "q4_0", "data": data, "max_tokens": 20, "out": tmp_path / name}
        return Path(trimtab.export(trimtab.ExportOptions(**options, tokens=2048)).out)

    turns = [{"messages": [{"role": "user", "content": question}]} for question in questions]
    ours = calibrated(prompts, "a.gguf")
    assert same_tensors(ours, calibrated(write_lines(tmp_path / "turns.jsonl", turns), "b.gguf"))
    assert not same_tensors(ours, files[1])
    result = gate(model("llama"), ours, prompts, task="exact", tokens=10_000, max_tokens=20)
    unseen = len(questions) - len(read_gguf(ours).metadata["trimtab.calibration_records"]) // 2
    assert result.records == result.task.problems == unseen >= 8
    assert (
        result.perplexity_original < gate(model("llama"), ours, write_lines(tmp_path / "c.jsonl", chats(9))).perplexity
    )


def test_a_record_whose_prompt_alone_was_calibrated_on_stays_out_of_the_gate(model, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", chats(10))
    options = {"quant": "q4_0", "tokens": 1024, "max_tokens": 20, "force": True}
    ours = export(model("llama"), tmp_path / "m.gguf", data=data, prompt_field="question", **options)
    assert gate(model("llama"), ours, data, tokens=10_000).records == 3


def test_shrink_takes_prompts_and_a_task_and_keeps_their_text_out_of_its_record(model, shrink, prompts, tmp_path):
    result = shrink(model("llama"), data=prompts, neurons=64, tokens=512, task="exact", max_tokens=12)
    assert (result.forced, result.task.measure, result.task.precision) == (True, "agreement", "q8_0")
    assert read_json(result.out, "trimtab.json")["gate"]["task"]["lost"] == result.task.lost > 0
    assert "Agreement on" in Path(result.out, "README.md").read_text()
    assert len(list(tmp_path.glob("cache/*.gguf"))) == 1
    assert not list(Path(result.out).glob("*.gguf"))


def test_observe_and_tune_take_prompts(model, files, prompts, tmp_path):
    observed = trimtab.observe(
        trimtab.ObserveOptions(model=model("llama"), data=prompts, tokens=512, out=tmp_path / "o")
    )
    assert observed.calibration_tokens == 512
    options = trimtab.TuneOptions(model=files[1], data=prompts, tokens=128, sparsity="10%", out=tmp_path / "t.gguf")
    assert trimtab.tune(options).trials[0].kl > 0


def test_an_export_that_fails_its_gate_leaves_only_the_report(model, prompts, tmp_path):
    flags = (
        "--quant",
        "q4_0",
        "--holdout",
        prompts,
        "--task",
        "exact",
        "--max-tokens",
        12,
        "--out",
        tmp_path / "m.gguf",
    )
    failed = run_cli("export", model("llama"), *flags, "--max-drop", 0)
    assert (failed.exit_code, (tmp_path / "m.gguf").exists()) == (1, False)
    assert "Nothing was published" in failed.stdout
    assert "Failed: the drop of" in (tmp_path / "m-report.html").read_text()
    passed = json.loads(run_cli("export", model("llama"), *flags, "--max-drop", "99%", "--json").stdout)
    assert (passed["passed"], passed["bytes"]) == (True, (tmp_path / "m.gguf").stat().st_size)
    assert passed["task"]["lost"] > 0


@pytest.mark.timed
def test_rivals_are_scored_on_the_same_rows_and_problems(model, files, prompts, tmp_path):
    rival = shutil.copy(files[2], tmp_path / "<b>[red].gguf")
    flags = ("--data", prompts, "--task", "exact", "--max-tokens", 6, "--tokens", 64, "--against", rival)
    result = json.loads(run_cli("gate", *files[:2], *flags, "--json", "--out", tmp_path / "r.html").stdout)
    [line] = result["rivals"]
    apart = gate(files[0], rival, prompts, task="exact")
    assert (line["name"], line["bytes"], line["kl"]) == (rival.name, rival.stat().st_size, apart.kl)
    assert line["task"] == apart.task.model_dump()
    assert line["kl"] < result["kl"]
    assert line["decode_tokens_per_second"] > 0 < result["decode_tokens_per_second"]
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;[red].gguf stays closer" in page
    assert page.index("stays closer") < page.index("Loss against bytes")
    assert rival.name in run_cli("gate", *files[:2], *flags).stdout


def test_an_original_gguf_gives_the_checkpoints_figures_without_torch(model, files, data):
    arguments = ["-X", "importtime", "-m", "trimtab", "gate", *files[:2], "--data", data, "--tokens", "200", "--json"]
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    assert "torch" not in {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    result = json.loads(run.stdout)
    expected = gate(model("llama"), files[1], data, tokens=200)
    assert (result["tokens"], result["kl"]) == (expected.tokens, pytest.approx(expected.kl, rel=0.02))
    assert gate(files[0], model("llama"), data).kl < 1e-4


@pytest.mark.usefixtures("no_model_runs")
def test_what_cannot_be_gated_is_refused_before_any_model_runs(model, files, data, prompts, tmp_path):
    text = tmp_path / "a.txt"
    text.write_text("\n\n".join(chat["answer"] * 20 for chat in chats(20)))
    long = write_lines(tmp_path / "long.jsonl", [{"prompt": "a river " * 200}, {"prompt": "a stone " * 200}])
    tokens = read_gguf(files[1]).metadata["tokenizer.ggml.tokens"]
    other = rewrite(files[1], tmp_path / "other.gguf", {"tokenizer.ggml.tokens": [*tokens[:9], "odd", *tokens[10:]]})
    for flags, message in [
        (("--data", text, "--task", "exact"), "plain text with no references"),
        (("--data", data, "--task", "number"), "needs a number in each reference"),
        (("--data", long, "--task", "exact"), "No prompt leaves room"),
        (("--data", prompts, "--against", other), "other.gguf and "),
        (("--data", prompts, "--against", tmp_path / "none.gguf"), "is not a file"),
        (("--data", prompts, "--against", model("llama")), "is not a GGUF"),
        (("--data", data, "--task", "sum"), "use exact, contains, number, choice, json"),
        (("--data", data, "--max-drop", "2%"), "give --task too"),
        (("--data", data, "--task", "exact", "--max-drop", "0.02"), "ambiguous"),
    ]:
        assert_refused(run_cli("gate", model("llama"), files[1], *flags), message)
    shrinking = ("--neurons", 64, "--data", text, "--task", "exact", "--out", tmp_path / "small")
    assert_refused(run_cli("shrink", model("llama"), *shrinking), "plain text with no references")


@pytest.fixture
def tickets(tmp_path):
    with (tmp_path / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Ticket", "Reply"), *(chat.values() for chat in chats(12))])
    return tmp_path / "tickets.csv"


def test_any_two_columns_can_be_named(files, tickets, tmp_path):
    expected = gate(*files[:2], write_lines(tmp_path / "tickets.jsonl", chats(12)), task="exact")
    named = gate(*files[:2], tickets, task="exact", prompt_field="ticket", answer_field="REPLY")
    assert (named.kl, named.task) == (expected.kl, expected.task)
    assert gate(*files[:2], tickets, task="exact", prompt_field="ticket").task.measure == "agreement"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name the columns with --prompt-field and --answer-field"),
        ("--field ticket,reply", "give --prompt-field ticket --answer-field reply"),
        ("--field ticket --field reply", "--field is given 2 times"),
        ("--prompt-field ticket --answer-field answer", "'Ticket,Reply'); with --prompt-field 'ticket' and"),
        ("--prompt-field ticket --answer-field Ticket", "the same field"),
        ("--field ticket --answer-field reply", "leave --answer-field out"),
    ],
)
def test_columns_that_are_named_wrongly_get_the_cure(files, tickets, flags, message):
    assert_refused(run_cli("gate", *files[:2], "--data", tickets, *flags.split()), message)


def test_named_fields_keep_a_usual_prompts_context_and_take_a_null_answer(tmp_path):
    lines = [{"question": "Who?", "context": "Ann ran.", "sol": "Ann"}, {"question": "Why?", "sol": None}]
    [dataset] = read_data([str(write_lines(tmp_path / "a.jsonl", lines))], DataFormat(Columns(answer="sol")))
    found = [(record.prompt[0]["content"], record.reference) for record in dataset.records]
    assert found == [("Ann ran.\n\nWho?", "Ann"), ("Why?", None)]


def test_a_model_too_large_to_answer_is_refused_early_unless_its_chats_have_answers(
    model, shrink, tmp_path, monkeypatch
):
    monkeypatch.setattr("trimtab.engine.memory.free_memory", lambda: 1000)
    roles = ("user", "assistant", "user")
    turns = ([*chat.values(), "thanks"] for chat in chats(30))
    data = [
        {"messages": [{"role": role, "content": text} for role, text in zip(roles, one, strict=True)]} for one in turns
    ]
    options = {"data": write_lines(tmp_path / "a.jsonl", data), "neurons": 64, "no_repair": True, "tokens": 256}
    assert shrink(model("llama"), **options).kl > 0
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("long work began"))
    with pytest.raises(trimtab.InputError, match="of memory is free"):
        shrink(model("llama"), task="exact", **options)


@pytest.mark.usefixtures("no_model_runs")
def test_a_prompt_must_fit_the_window_that_the_export_is_limited_to(model, data):
    with pytest.raises(trimtab.InputError, match="context of 8"):
        gate(model("mistral"), model("mistral"), data, task="exact")


def test_agreement_leaves_out_the_prompts_that_the_original_gave_no_number_for(files, prompts, questions, monkeypatch):
    script_answers(monkeypatch, lambda prompt, _: "7" if "seven" in prompt else "none")
    task = gate(files[0], files[0], prompts, task="number", max_tokens=20).task
    assert (task.original, task.candidate) == (1, 1)
    assert 0 < task.problems < len(questions)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_answers_in_stock_transformers(model, files, prompts):
    task = gate(model("llama"), files[0], prompts, task="exact", device="cuda").task
    assert task.precision_original == "float32 in transformers"
    assert task.candidate > 0.85
