"""Several sizes in one run, a size from the memory, and the advice on the vocabulary."""

import json
from pathlib import Path

import pytest

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.tiny import save_model
from trimtab import InputError
from trimtab.engine import speeds
from trimtab.pipeline import run

QUICK = {"tokens": 512, "effort": "quick", "task": "none"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("sizes"), changes={"num_hidden_layers": 2})


def test_several_sizes_are_measured_once_and_each_is_what_it_would_be_alone(folder, shrink, tmp_path, monkeypatch):
    measured = []
    measure = run.measure
    monkeypatch.setattr(run, "measure", lambda *given: measured.append(given) or measure(*given))
    result = shrink(folder, size="50KB,35KB", out=tmp_path / "m.gguf", **QUICK)
    small, large = result.files
    assert len(measured) == 1
    assert [Path(file.out).name for file in result.files] == ["m-35KB.gguf", "m-50KB.gguf"]
    assert small.bytes <= 35_000 < large.bytes <= 50_000
    assert small.kl > large.kl
    assert all(Path(file.out).name in Path(result.report).read_text() for file in result.files)
    alone = shrink(folder, size="35KB", out=tmp_path / "alone.gguf", **QUICK)
    assert Path(alone.out).read_bytes() == Path(small.out).read_bytes()


def test_only_the_sizes_that_pass_are_published(folder, data, tmp_path):
    flags = ("--data", data, "--tokens", 512, "--effort", "quick", "--max-kl", 0.002, "--out", tmp_path / "m.gguf")
    done = run_cli("shrink", folder, "--size", "30KB,90KB", *flags, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["verdict"]) == (1, "failed")
    assert [file["verdict"] for file in result["files"]] == ["failed", "passed"]
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["m-90KB.gguf"]


def test_any_size_that_is_out_of_reach_or_taken_is_refused_before_the_work(folder, data, tmp_path):
    flags = ("--data", data, "--out", tmp_path / "m.gguf")
    assert_refused(run_cli("shrink", folder, "--size", "1KB,50KB", *flags), "--size 1KB is out of reach")
    (tmp_path / "m-50KB.gguf").touch()
    assert_refused(run_cli("shrink", folder, "--size", "40KB,50KB", *flags), "m-50KB.gguf")


def test_the_file_for_a_memory_fits_in_it_with_its_context(folder, shrink, tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "measure_kernels", lambda types, _: dict.fromkeys(types, 1e9))

    def fit(model, context, **options):
        return trimtab.fit(trimtab.FitOptions(model=model, context=context, **options))

    memory = f"{fit(folder, 256).quants['q8_0'].bytes_needed}B"
    long, short = (
        shrink(folder, memory=memory, context=context, out=tmp_path / f"{context}.gguf", **QUICK)
        for context in (256, 64)
    )
    assert long.bytes < short.bytes
    assert fit(long.out, 256, memory=memory).fits
    assert "PARAMETER num_ctx 256" in Path(long.modelfile).read_text()
    with pytest.raises(InputError, match=r"--memory 1MB leaves 0.0 MB"):
        shrink(folder, memory="1MB", out=tmp_path / "none.gguf", **QUICK)


def test_a_large_embedding_brings_advice_unless_it_is_trimmed(folder, shrink, tmp_path, capsys):
    options = QUICK | {"size": "45KB", "dry_run": True, "force": False, "task": None, "to": "gguf"}
    large = save_model("llama", tmp_path / "large", changes={"num_hidden_layers": 2, "vocab_size": 640})
    for model, more, is_advised in ((folder, {}, False), (large, {}, True), (large, {"vocabulary": "300"}, False)):
        shrink(model, **options | more)
        assert ("`shrink --vocabulary 25%` would leave" in capsys.readouterr().err) == is_advised
