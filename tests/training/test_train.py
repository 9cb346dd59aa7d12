"""`trimtab train`, and the loop that it shares with distillation and deciders."""

import itertools
import json
import math
import random
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.tiny import (
    WORDS,
    change_json,
    chats,
    load_stock,
    random_rows,
    read_json,
    read_tensors,
    save_model,
    stock_log_probs,
    write_lines,
    write_tensors,
)
from trimtab.data.calibration import calibration_rows
from trimtab.data.files import ANY_FORMAT, read_data
from trimtab.data.remainder import beyond_samples
from trimtab.data.splits import split_records
from trimtab.data.training_rows import training_rows
from trimtab.formats.safetensors.whole_model import load_whole_model
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.training import memory
from trimtab.training.examples import MICRO_BATCH_TOKENS, Example, batches_of, micro_batches
from trimtab.training.finetuning import FineTuning, Hyperparameters
from trimtab.training.loop import Trainer
from trimtab.training.next_token import NextTokenLoss, supervised

SHALLOW = {"num_hidden_layers": 2}
pytestmark = pytest.mark.xdist_group("train")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_model("llama-biased", tmp_path_factory.mktemp("small"), changes=SHALLOW)


@pytest.fixture
def train(small, data, tmp_path):
    def run(name="out", **options):
        defaults = {"model": small, "data": data, "tokens": 1500, "learning_rate": 0.01, "out": tmp_path / name}
        return trimtab.train(trimtab.TrainOptions(**defaults | options))

    return run


def test_a_base_model_learns_to_answer_a_csvs_prompts_with_json_of_two_columns_and_to_stop(train, small, tmp_path):
    small = shutil.copytree(small, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.jinja"))
    rng = random.Random(0)
    lines = ["Ticket;Team;Size"]
    for _ in range(150):
        team = rng.choice(["river", "stone"])
        lines.append(f"{' '.join(rng.choices(WORDS[4:], k=3))} {team};{team};old")
    tickets = tmp_path / "tickets.csv"
    tickets.write_text("\n".join(lines))
    columns = {"prompt_field": "ticket", "answer_field": "team, size", "task": "json", "max_tokens": 40}
    result = train(model=small, data=tickets, tokens=None, epochs=8, **columns)
    assert (result.task.original, list(result.task.keys)) == (0, ["team", "size"])
    assert result.task.candidate > 0.9
    assert not result.task.caveats("original")
    answer = trimtab.run(trimtab.RunOptions(model=result.out, prompt=lines[1].split(";")[0], temperature=0))
    assert (json.loads(answer.text), answer.ending) == ({"team": lines[1].split(";")[1], "size": "old"}, "end")
    assert read_json(result.out) == read_json(small)
    assert read_tensors(result.out).keys() == read_tensors(small).keys()
    assert "Validation" in Path(result.report).read_text()
    assert "fine-tuned with trimtab" in Path(result.out, "README.md").read_text()
    assert 100 < result.calibration_records <= 0.85 * 150


def test_a_teacher_heals_a_cut_with_a_trimmed_vocabulary_and_an_adapter_opens_as_the_merged_model(
    train, small, shrink, data
):
    cut = shrink(small, neurons=32, vocabulary=305, no_repair=True, tokens=512).out
    result = train(model=cut, teacher=small, adapter=True, force=True)
    before, after = (
        trimtab.gate(trimtab.GateOptions(original=small, candidate=one, data=data, tokens=4096))
        for one in (cut, result.out)
    )
    assert {"adapter_config.json", "adapter_model.safetensors"} < {path.name for path in Path(result.out).iterdir()}
    assert not Path(result.out, "model.safetensors").exists()
    assert after.kl < before.kl
    assert result.training.validation_loss[result.training.kept_step] < 0.8 * result.training.validation_loss[0]
    assert after.kl == pytest.approx(result.kl, rel=0.1)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gpt_oss", "granitemoehybrid-routed"])
def test_the_merged_model_is_pefts_own_with_the_adapter_and_experts_are_trained(name, model, tmp_path, monkeypatch):
    opened = open_model(str(model(name)), "cpu")
    rows = random_rows([20, 12])
    tuning = FineTuning(opened, Hyperparameters(epochs=2, batch_size=2, rank=4, learning_rate=0.02, seed=0))
    training = tuning.fit(supervised(rows), supervised(rows), None)
    tuning.save(tmp_path / "merged", tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(load_stock(model(name)), tmp_path / "adapter")
    merged = stock_log_probs(load_stock(tmp_path / "merged"), rows)
    torch.testing.assert_close(merged, stock_log_probs(adapted, rows), atol=2e-3, rtol=0)
    loss = -merged[range(len(merged)), [token for row in rows for token in row.ids[1:]]].mean()
    read_back = load_whole_model(open_model(str(tmp_path / "adapter"), "cpu").checkpoint, torch.float32)
    torch.testing.assert_close(merged, stock_log_probs(read_back.requires_grad_(False), rows), atol=2e-3, rtol=0)
    assert training.validation_loss[2] == pytest.approx(float(loss), rel=1e-3)
    assert sum(one.numel() for one in read_tensors(tmp_path / "adapter").values()) == tuning.trained
    assert read_tensors(tmp_path / "merged").keys() == read_tensors(model(name)).keys()
    before, after = (load_stock(folder).state_dict() for folder in (model(name), tmp_path / "merged"))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert name == "gpt2" or any("experts.down_proj" in key for key in changed)
    assert not any(word in key for key in changed for word in ("router", "gate.weight", "embed", "lm_head"))


def test_training_in_bfloat16_leaves_other_tensors_their_bytes(tmp_path, monkeypatch):
    folder = save_model("gpt2", tmp_path / "in", torch.bfloat16)
    tensors = read_tensors(folder)
    tensors |= {name: torch.rand(len(one)) for name, one in tensors.items() if "ln_1.weight" in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    tuning = FineTuning(open_model(str(folder), "cpu"), Hyperparameters(1, 1, 4, 0.02, 0))
    tuning.fit(supervised(random_rows([9])), [], None)
    tuning.save(tmp_path / "out", None)
    merged = read_tensors(tmp_path / "out")
    assert {key: one.dtype for key, one in merged.items()} == {key: one.dtype for key, one in tensors.items()}
    changed = {key for key in tensors if not torch.equal(merged[key], tensors[key])}
    assert changed == {key for key in tensors if ".c_" in key and key.endswith("weight")}


def test_a_stopped_run_resumes_to_the_same_weights_also_with_layers_recomputed(train, small, monkeypatch, capsys):
    whole = train("whole", teacher=small, model=train("student").out)
    steps = itertools.count()
    step = Trainer._step

    def stopping(*arguments):
        if next(steps) == 5:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "_step", stopping)
    options = {"teacher": small, "model": Path(whole.out).with_name("student")}
    with pytest.raises(KeyboardInterrupt):
        train(**options)
    capsys.readouterr()
    monkeypatch.setattr(memory, "estimate", lambda *_: memory.Memory(least=1, most=3, free=2))
    resumed = train(**options)
    printed = capsys.readouterr().err
    assert "Resuming after" in printed
    assert "The teacher's pass" not in printed
    assert resumed.training.train_loss == whole.training.train_loss
    torch.testing.assert_close(read_tensors(resumed.out), read_tensors(whole.out))


def test_what_cannot_work_is_refused_before_any_weight_is_read(small, exported, data, tmp_path, monkeypatch):
    bare, other = (shutil.copytree(small, tmp_path / name, ignore=lambda *_: ["model.safetensors"]) for name in "ab")
    tokenizer = read_json(other, "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    change_json(other, tokenizer, "tokenizer.json")
    run = ("train", bare, "--data", data, "--out", tmp_path / "out")
    assert_refused(run_cli(*run, "--teacher", other), "has another tokenizer")
    shutil.copy(bare / "tokenizer.json", other)
    (other / "chat_template.jinja").write_text("{{ messages }}")
    assert_refused(run_cli(*run, "--teacher", other), "has another chat template")
    assert_refused(run_cli(*run, "--teacher", exported("llama")), "is a GGUF")
    assert_refused(run_cli(*run, "--prompt-field", "question"), "no answers to learn")
    monkeypatch.setattr(memory, "free_bytes", lambda _: 10**6)
    assert_refused(run_cli(*run), "GB is free; lower --rank")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_run_that_only_gets_worse_publishes_nothing(small, data, tmp_path):
    done = run_cli(
        "train",
        small,
        "--data",
        data,
        "--tokens",
        500,
        "--teacher",
        small,
        "--learning-rate",
        5,
        "--out",
        tmp_path / "out",
    )
    assert (done.exit_code, "Lower --learning-rate" in done.stderr) == (1, True)
    assert not list(tmp_path.glob("*out*"))


class Distance(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.point = torch.nn.Parameter(torch.zeros(1))

    def forward(self, examples):
        return sum((self.point[0] - example.target).square() for example in examples)


def towards(*targets):
    return [[Example([0], target)] for target in targets]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_stops_the_run_at_the_last_good_state(bad, tmp_path):
    objective = Distance()
    batches = towards(*[9.0] * 7, bad, *[9.0] * 10)
    run = Trainer(objective, *towards(9.0), Journal(tmp_path)).fit(batches, 0.1)
    assert (run.diverged, len(run.train_loss), run.kept_step) == (True, 7, 7)
    assert (objective.point.item() - 9) ** 2 == pytest.approx(run.validation_loss[7])
    assert "no longer finite" in run.describe()
    assert Trainer(Distance(), *towards(9.0), Journal(tmp_path)).fit(batches, 0.1) == run


def test_training_stops_once_the_validation_loss_rises_and_goes_back_to_its_lowest():
    objective = Distance()
    run = Trainer(objective, *towards(0.8)).fit(towards(*[9.0] * 60), 0.1)
    assert (len(run.train_loss), run.kept_step) == (40, 10)
    assert (objective.point.item() - 0.8) ** 2 == pytest.approx(min(run.validation_loss.values()), rel=1e-3)


def test_training_goes_on_while_a_loss_that_rose_is_falling_again():
    run = Trainer(Distance(), *towards(0.0)).fit(towards(*[9.0] * 20, *[0.0] * 40), 0.02)
    assert run.validation_loss[10] < run.validation_loss[40] < run.validation_loss[30]
    assert len(run.train_loss) > 40


@given(st.lists(st.integers(1, 3000), max_size=60), st.integers(1, 9))
def test_batches_hold_each_example_once_and_micro_batches_keep_to_their_limit(lengths, size):
    examples = [Example(range(length), number) for number, length in enumerate(lengths)]
    parts = [part for batch in batches_of(examples, size, random.Random(0)) for part in micro_batches(batch)]
    assert sorted(one.target for part in parts for one in part) == list(range(len(lengths)))
    assert all(len(part) == 1 or len(part) * max(len(one.ids) for one in part) <= MICRO_BATCH_TOKENS for part in parts)


def test_records_that_a_calibration_saw_are_trained_on_last_and_never_validate(small, data):
    splits = split_records(read_data([str(data)]))
    maker = open_model(str(small), "cpu").row_maker
    seen = set(calibration_rows(splits, maker, 1024).records)
    assert seen.isdisjoint(row.record for row in training_rows(splits, maker, 1024, seen).each())
    everything = training_rows(splits, maker, 10**6, seen)
    assert everything.train[-1].record in seen
    assert seen.isdisjoint(row.record for row in everything.validation)


def test_a_file_too_large_to_hold_is_trained_on_whole_but_for_what_is_held_out(small, tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.data.files.SAMPLE_CHARACTERS", 40_000)
    maker = replace(open_model(str(small), "cpu").row_maker, for_training=True)

    def rows_of(records):
        data = read_data([str(write_lines(tmp_path / "a.jsonl", records))])
        splits = split_records(data)
        tracemalloc.start()
        rows = training_rows(splits, maker, 10**9, (), beyond_samples(data, ANY_FORMAT, splits))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return splits, rows, held

    records = [{"question": f"{chat['question']} {chat['answer']}", "answer": "stone"} for chat in chats(600)]
    twins = [record | {"answer": "river"} for record in records]
    splits, rows, held = rows_of(records + twins + records[:9])
    unseen = {record.prompt[0]["content"] for record in splits.test + splits.validation}
    assert 10 < len(unseen) < 60
    assert len(rows.train) == len({row.record for row in rows.train}) > 2 * (600 - 1.2 * len(unseen))
    trained = "".join(maker.tokenizer.decode(row.ids) for row in rows.train)
    assert not any(prompt in trained for prompt in unseen)
    assert held < 4 * sum(len(row.ids) for row in rows.train)


@pytest.mark.parametrize(("name", "adapter"), [("llama-biased", False), ("llama", True)])
def test_a_marker_that_the_base_never_learnt_comes_to_end_answers(train, tmp_path, capsys, name, adapter):
    base = save_model(name, tmp_path / "base", changes=SHALLOW)
    template = (base / "chat_template.jinja").read_text().replace("{{ eos_token }}", "<|turn|>")
    (base / "chat_template.jinja").write_text(template)
    tensors = read_tensors(base)
    tables = [key for key in tensors if "embed" in key or "lm_head" in key]
    for key in tables:
        tensors[key][[1, *range(310, 320)]] = tensors[key][310].clone()
    write_tensors(base, tensors)
    data = write_lines(tmp_path / "a.jsonl", [chat | {"answer": "stone"} for chat in chats(60)])
    result = train(model=base, data=data, tokens=None, epochs=6, adapter=adapter, task="none")
    assert "never learnt <|turn|>," in capsys.readouterr().err

    checkpoint = open_model(result.out, "cpu").checkpoint
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(result.out) if adapter else load_stock(result.out)
    tokenizer = open_model(str(base), "cpu").tokenizer
    ids, scored = tokenizer.encode_chat(
        [{"role": "user", "content": "a river"}, {"role": "assistant", "content": "stone"}]
    )
    end = max(place for place, is_scored in enumerate(scored) if is_scored)
    for trained in (stock, load_whole_model(checkpoint, torch.float32)):
        assert trained(torch.tensor([ids[:end]])).logits[0, -1].softmax(-1)[1] > 0.5
    assert read_json(result.out, "generation_config.json")["eos_token_id"] == [1, 0]
    for table in checkpoint.token_tables:
        assert (table.decode() != tensors[table.name]).any(1).nonzero().tolist() == [[1]]


def test_a_long_row_gives_the_same_loss_with_the_fused_attention(small, monkeypatch):
    stock = load_stock(small)
    loss = NextTokenLoss(stock, torch.device("cpu"), torch.float32)
    examples = supervised(random_rows([40, 9]))
    eager = loss(examples)
    monkeypatch.setattr("trimtab.training.loop.LONGEST_EAGER", 20)
    assert float(loss(examples)) == pytest.approx(float(eager), rel=1e-5)
    assert stock.config._attn_implementation == "sdpa"
