"""What may be shared holds nothing of the user's records, and what does is the user's alone."""

import json
import shutil
import stat
from pathlib import Path

import pytest

import trimtab
from tests.support.cli import run_cli
from tests.support.ggufs import rewrite
from tests.support.tiny import chats, write_lines
from trimtab.data.files import read_data
from trimtab.data.splits import distinct
from trimtab.formats.gguf.header import read_gguf
from trimtab.system.paths import file_sha256

SECRETS = ("CODE7731", "oncology", "acme-logs", "alice")
COMMANDS = {
    "checkpoint": "shrink --neurons 64 --no-repair --generate 2 --out shared/small",
    "gguf": "shrink --size 150KB --effort quick --out shared/small.gguf",
    "export": "export --quant q4_0 --out shared/small.gguf",
    "train": "train --epochs 1 --out shared/small",
}


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alice").mkdir()
    lines = [
        {"system": "CODE7731", "question": chat["question"], "answer": {f"alice {number}": chat["answer"]}}
        | ({"domain": "oncology"} if number % 2 else {})
        for number, chat in enumerate(chats(40))
    ]
    return write_lines(Path("alice/acme-logs.jsonl"), lines)


def run(model, log, kind, *more):
    name, *flags = COMMANDS[kind].split()
    done = run_cli(
        name, model("llama"), "--data", log, "--tokens", 512, "--max-tokens", 4, "--force", "--json", *flags, *more
    )
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def is_private(path):
    return not stat.S_IMODE(Path(path).stat().st_mode) & 0o077


@pytest.mark.parametrize("kind", COMMANDS)
def test_no_output_holds_text_a_path_or_a_hash_that_confirms_a_guess(model, log, kind):
    result = run(model, log, kind)
    assert result["task"]["keys"] and len(result["domains"]) == 2
    records = distinct(read_data([str(log)]))
    hashes = [key[:12] for record in records for key in (record.key, record.content_key, record.group)]
    shared = b"".join(path.read_bytes() for path in Path("shared").rglob("*") if path.is_file())
    assert [text for text in (*SECRETS, *hashes, file_sha256(log)) if text.encode() in shared] == []
    assert not is_private(result["out"])

    gated = trimtab.gate(trimtab.GateOptions(original=model("llama"), candidate=result["out"], data=log, task="none"))
    assert (gated.records, gated.knows_calibration) == (40 - result["calibration_records"], True)


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_examples_go_into_a_private_report_outside_the_model(model, log, kind):
    result = run(model, log, kind, "--examples")
    page = Path(result["report"]).read_text()
    assert result["report"] == "shared/small-private-report.html"
    assert page.index("Private: ") < page.index("oncology") < page.index("<mark")
    assert is_private(result["report"])
    assert [str(path) for path in Path("shared").rglob("*.html")] == [result["report"]]


def test_the_gate_says_when_it_cannot_tell_what_was_calibrated_on(model, log, tmp_path, monkeypatch):
    out = run(model, log, "export")["out"]
    trimtab.cache(trimtab.CacheOptions(clear=True))
    flags = ("gate", model("llama"), out, "--data", log, "--task", "none", "--json", "--out")
    known = json.loads(run_cli(*flags, "known.html").stdout)
    assert known["records"] < 40
    monkeypatch.setenv("TRIMTAB_SECRET", str(tmp_path / "another"))
    done = run_cli(*flags, "unknown.html")
    assert (json.loads(done.stdout)["records"], json.loads(done.stdout)["knows_calibration"]) == (40, False)
    assert "cannot tell" in done.stderr and "cannot tell" in Path("unknown.html").read_text()
    assert not (tmp_path / "another").exists()


def test_the_secret_is_made_once_and_only_its_owner_reads_it(model, log, tmp_path, monkeypatch):
    monkeypatch.delenv("TRIMTAB_SECRET")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    listed = read_gguf(Path(run(model, log, "export")["out"])).metadata["trimtab.calibration_records"]
    assert [path.name for path in (tmp_path / "state/trimtab").iterdir()] == ["secret"]
    assert is_private(tmp_path / "state/trimtab/secret")
    shutil.rmtree("shared")
    assert read_gguf(Path(run(model, log, "export")["out"])).metadata["trimtab.calibration_records"] == listed


def test_plain_hashes_of_format_1_are_still_left_out(exported, log, tmp_path):
    keys = [record.key for record in distinct(read_data([str(log)]))[:30]]
    old = rewrite(
        exported("llama"), tmp_path / "old.gguf", {"trimtab.calibration_records": keys, "trimtab.format_version": 1}
    )
    assert (
        trimtab.gate(trimtab.GateOptions(original=exported("llama"), candidate=old, data=log, task="none")).records
        == 10
    )


def test_caches_and_kept_work_are_closed_to_others_and_clearing_leaves_nothing(model, exported, log, tmp_path):
    cache = tmp_path / "cache"
    (cache / "answers").mkdir(0o755, parents=True)  # as an earlier release left it
    flags = ("--data", log, "--max-tokens", 4)
    assert (
        run_cli(
            "export", model("llama"), "--quant", "q4_0", *flags, "--tokens", 256, "--max-kl", 0, "--out", "m.gguf"
        ).exit_code
        == 1
    )
    assert (
        run_cli(
            "route", exported("llama", "q4_0"), exported("llama"), *flags, "--force", "--out", "route.json"
        ).exit_code
        == 0
    )
    [work] = tmp_path.glob(".m.gguf.*.partial")
    entries = [path for path in cache.iterdir() if path.name != ".lock"]
    assert {"answers", "states", "confidences"} < {path.name for path in entries}
    assert all(map(is_private, [work, *entries]))
    assert trimtab.cache(trimtab.CacheOptions()).kinds["confidences"].bytes > 0
    trimtab.cache(trimtab.CacheOptions(clear=True))
    assert [path.name for path in cache.rglob("*") if path.is_file()] == [".lock"]
