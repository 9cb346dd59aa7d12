"""`shrink --effort best`: a GGUF's scales, norms and routers are trained, and nothing else changes."""

import math
import shutil
from itertools import count
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from tests.support.ggufs import IDS, error, tensors_of
from tests.support.tiny import chats, load_stock, random_rows, save_model, stock_log_probs, write_lines
from trimtab.data.calibration import keys_of
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.restoring import decoded
from trimtab.formats.gguf.digest import seal
from trimtab.formats.gguf.header import Tensor, read_gguf
from trimtab.formats.gguf.types import block_of
from trimtab.formats.gguf.write.encoding import encode
from trimtab.formats.gguf.write.rescaling import rescale, scaled_together
from trimtab.formats.gguf.write.writer import GgufWriter
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import open_model
from trimtab.pipeline import baseline, refine
from trimtab.pipeline.compress import compress
from trimtab.pipeline.predictors import checkpoint_predictor
from trimtab.quantize.block_types import BLOCK_TYPES
from trimtab.training import memory
from trimtab.training.loop import Trainer
from trimtab.training.next_token import NextTokenLoss, supervised
from trimtab.training.student import Student
from trimtab.training.teacher import StudentVocabulary, student_vocabulary, teach

CPU = torch.device("cpu")
SHALLOW = {"num_hidden_layers": 2}


def logits(student):
    return student.model(torch.tensor([IDS]), use_cache=False).logits[0].detach().numpy()


def perturbed(student):
    torch.manual_seed(0)
    for change in (one for one in student.model.parameters() if one.requires_grad):
        change.data.normal_(std=0.15)
    return student


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_a_gain_multiplies_its_block_as_the_formats_own_library_decodes_it(type, tmp_path):
    torch.manual_seed(0)
    path = tmp_path / "blocks"
    path.write_bytes(b"head" + encode("w", torch.randn(3, 512), type).numpy().tobytes())
    tensor = Tensor("w", (3, 512), type, 4, path)
    before = decoded(tensor)
    gains = 2.0 ** torch.randint(-1, 3, [math.prod(tensor.shape) // scaled_together(type)])
    rescale(tensor, gains)
    assert torch.equal(decoded(tensor).view(-1, block_of(type).weights), before.view(len(gains), -1) * gains[:, None])


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "granitemoehybrid-routed", "deepseek_v3"])
def test_llama_cpp_runs_the_written_file_as_the_student_ran(name, model, exported, llama_cpp, tmp_path):
    folder = model(name)
    file = exported(name, "q8_0")
    student = Student(
        Conversion(open_model(str(folder), "cpu").checkpoint), GgufWriter.reopen(file), CPU, torch.float32
    )
    NextTokenLoss(student.model, CPU, torch.float32)(supervised(random_rows([20, 9]))).backward()
    assert all(one.grad.any() for one in student.model.parameters() if one.requires_grad and one.numel())
    before = logits(student)
    after = logits(perturbed(student))
    written = shutil.copyfile(file, tmp_path / "m.gguf")
    student.write(GgufWriter.reopen(written))
    assert error(llama_cpp.logits(file, IDS), before) < 0.05
    assert error(llama_cpp.logits(written, IDS), after) < 0.05 < error(before, after) / 3


def test_transposed_experts_and_their_biases_are_read_back_as_they_were_written(model, exported, tmp_path):
    export = Conversion(open_model(str(model("gpt_oss")), "cpu").checkpoint)
    file = exported("gpt_oss", "q8_0")
    student = Student(export, GgufWriter.reopen(file), CPU, torch.float32)
    before = logits(student)
    after = logits(perturbed(student))
    written = shutil.copyfile(file, tmp_path / "m.gguf")
    student.write(GgufWriter.reopen(written))
    assert (
        error(logits(Student(export, GgufWriter.reopen(written), CPU, torch.float32)), after)
        < 0.01
        < error(before, after) / 10
    )


def test_the_stored_teacher_gives_stock_transformers_kl(model, tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.training.teacher.PART_TOKENS", 50)
    rows = random_rows([30, 25, 40])
    teacher = open_model(str(model("llama")), "cpu").layerwise
    p, q = (stock_log_probs(load_stock(model(name)), rows) for name in ("llama", "qwen2"))
    loss = NextTokenLoss(load_stock(model("qwen2")), CPU, torch.float32)
    exact = float((p.exp() * (p - q)).sum())
    first = tmp_path / "first"
    first.mkdir()
    assert 0.2 * exact < loss(teach(teacher, rows, StudentVocabulary(range(320)), Journal(first))) < exact
    assert loss(supervised(rows)) == pytest.approx(-q[range(len(q)), [i for row in rows for i in row.ids[1:]]].sum())

    monkeypatch.setattr("trimtab.training.teacher.TOP_TOKENS", 320)
    assert loss(teach(teacher, rows, StudentVocabulary(range(320)), Journal(tmp_path))) == pytest.approx(
        exact, rel=1e-3
    )


def test_students_with_as_many_tokens_but_others_do_not_share_lessons(model, tmp_path):
    teacher = open_model(str(model("llama")), "cpu").layerwise
    rows = random_rows([30])
    for ids in range(300), range(20, 320):
        [example] = teach(teacher, rows, StudentVocabulary(ids), Journal(tmp_path))
        likeliest = stock_log_probs(load_stock(model("llama")), rows)[:, ids].argmax(1)
        assert example.target.ids[:, 0].tolist() == likeliest.tolist()


def test_a_student_with_fewer_tokens_reads_the_same_text_and_learns_every_prediction(
    lively, shrink, tmp_path, monkeypatch
):
    monkeypatch.setattr("trimtab.layerwise.model.compute_dtype", lambda *_: torch.float32)  # as transformers does here
    cut = shrink(lively, vocabulary=305, tokens=256).out
    teacher, student = (open_model(str(folder), "cpu") for folder in (lively, cut))
    vocabulary = student_vocabulary(*map(checkpoint_predictor, (teacher, student)))
    rows = random_rows([60])
    [example] = teach(teacher.layerwise, rows, vocabulary, Journal(tmp_path))
    [row] = rows
    assert len(example.ids) > len(row.ids)
    read = b"".join(map(student.row_maker.tokenizer.spell, example.ids))
    assert read == b"".join(map(teacher.row_maker.tokenizer.spell, row.ids[:-1]))
    likeliest = stock_log_probs(load_stock(lively), rows)[:, vocabulary.ids].argmax(1)
    assert example.target.ids[:, 0].tolist() == likeliest.tolist()


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    """A mixture of experts whose weights are large enough for rounding to matter."""
    changes = SHALLOW | {"initializer_range": 0.15}
    return save_model("granitemoe", tmp_path_factory.mktemp("lively"), torch.bfloat16, changes)


@pytest.fixture
def best(lively, shrink, tmp_path, monkeypatch):
    monkeypatch.setattr(refine, "FEWEST_STEP_TOKENS", 128)
    monkeypatch.setattr(refine, "RATE_PER_KL", 1)  # for so few steps and weights
    options = {"tokens": 512, "size": "95KB", "experts": 3, "neurons": "100%", "layers": "100%", "max_tokens": 16}

    def run(name, compared=False, **more):
        with monkeypatch.context() as patch:
            if not compared:
                patch.setattr("trimtab.pipeline.run.prepare_baselines", lambda _: [])
            return shrink(lively, **options | more, effort="best", out=tmp_path / f"{name}.gguf")

    return run


def watch_scores(module, monkeypatch):
    """Return a list that gets the bytes of each file that the module has scored."""
    scored = []
    score = module.runoff_score

    def watching(judge, target, model, label):
        scored.append(model.path.read_bytes())
        return score(judge, target, model, label)

    monkeypatch.setattr(module, "runoff_score", watching)
    return scored


def test_distillation_lowers_the_kl_and_changes_no_code(best, monkeypatch, capsys):
    distilled = best("distilled")
    said = capsys.readouterr().err
    assert "more tokens to distil on" in said
    assert {"Backward pass of the head", "Finding the likeliest tokens"} <= set(said.splitlines())
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1000)
    plain = best("plain")
    assert "Distillation is left out" in capsys.readouterr().err
    assert plain.training is None
    assert distilled.kl < plain.kl
    assert distilled.training.kept_step > 0
    assert "<h2>Training</h2>" in Path(distilled.report).read_text()
    assert (distilled.bytes, distilled.types) == (plain.bytes, plain.types)
    changed = set()
    for ours, theirs in zip(*(tensors_of(one.out).values() for one in (distilled, plain)), strict=True):
        if not np.array_equal(ours.data, theirs.data):
            changed.add(ours.name)
        if ours.tensor_type.name in BLOCK_TYPES:
            size = gguf.GGML_QUANT_SIZES[ours.tensor_type][1]
            assert np.array_equal(*(one.data.reshape(-1, size)[:, 4:] for one in (ours, theirs)))
    assert {"token_embd.weight", "blk.1.ffn_gate_inp.weight", "blk.0.attn_norm.weight"} <= changed


def test_a_distilled_file_that_measures_worse_is_not_published(best, monkeypatch):
    scored = watch_scores(refine, monkeypatch)
    monkeypatch.setattr("trimtab.formats.gguf.write.writer.rescale", lambda tensor, gains: rescale(tensor, 2 * gains))
    result = best("spoilt", vocabulary=305)
    assert min(result.training.validation_loss.values()) < result.training.validation_loss[0]
    assert result.training.kept_step == 0
    assert Path(result.out).read_bytes() == scored[0] != scored[1]


@pytest.mark.parametrize("spoilt", ["normal", "best"])
def test_the_file_is_no_worse_on_validation_than_that_of_normal_effort(spoilt, best, monkeypatch):
    def spoiling(*arguments):
        model = compress(*arguments)
        tensor = read_gguf(model.path).tensors["token_embd.weight"]
        rescale(tensor, torch.full([math.prod(tensor.shape) // scaled_together(tensor.type)], 2))
        seal(model.path)
        return model

    compared = watch_scores(baseline, monkeypatch)
    refined = watch_scores(refine, monkeypatch)
    monkeypatch.setattr(f"trimtab.pipeline.{'baseline' if spoilt == 'normal' else 'run'}.compress", spoiling)
    result = best("compared", compared=True)
    normal, _ = compared
    before, after = refined[-2:]
    assert Path(result.out).read_bytes() == after != before
    assert (before == normal) == (result.written_tokens == 0) == (spoilt == "best")
    assert result.training.kept_step > 0


def test_no_file_is_fitted_to_the_records_that_judge_it(best, monkeypatch):
    compared = []
    monkeypatch.setattr("trimtab.pipeline.run.forecast", lambda *jobs: compared.extend(jobs) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        best("never", compared=True)
    inputs, _, (normal, _) = compared
    fitted = inputs.calibration.keys | normal.calibration.keys | keys_of(inputs.distillation.rows.train)
    judged = keys_of(inputs.validation_gate.rows)
    assert judged.isdisjoint(fitted)
    assert judged.isdisjoint(record.key for record in inputs.distillation.unwritten.records)
    assert judged | keys_of(inputs.distillation.rows.train) <= inputs.seen_records & normal.seen_records


@pytest.mark.exhaustive
def test_files_of_several_sizes_share_the_teachers_pass(best, capsys):
    best("sizes", size="95KB,100KB")
    said = capsys.readouterr().err
    assert said.count("Before distillation") == 2
    assert said.count("more tokens to distil on") == 1
    assert said.count("The teacher's pass") == 2  # for training and for validation


def test_a_budget_is_not_overspent_on_repeats():
    rows = random_rows([100] * 10)
    assert sum(map(len, refine._batches(rows, rows, 1600))) == 10
    assert sum(map(len, refine._batches(rows, rows, 2000))) == 20


def test_with_too_few_records_to_validate_on_the_file_is_only_calibrated(best, tmp_path, capsys):
    few = write_lines(tmp_path / "few.jsonl", chats(5))
    result = best("few", compared=True, data=few, force=True)
    assert "not distilled" in capsys.readouterr().err
    assert result.training is None
    assert result.written_tokens


def test_a_streamed_model_and_a_stopped_run_give_the_same_file(best, monkeypatch, capsys):
    straight = best("straight")
    step = Trainer._step
    steps = count()

    def stopping(*arguments):
        if next(steps) == 3:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "_step", stopping)
    with pytest.raises(KeyboardInterrupt):
        best("stopped", state_memory="0B")
    resumed = best("stopped", state_memory="0B")
    assert "Resuming after" in capsys.readouterr().err
    assert resumed.training.kept_step
    assert Path(resumed.out).read_bytes() == Path(straight.out).read_bytes()
