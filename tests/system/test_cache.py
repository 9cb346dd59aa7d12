"""The cache is safe to share and to clear, and only trimtab's own files ever leave it."""

import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import trimtab
from tests.support.ggufs import rewrite
from trimtab.cli.app import app
from trimtab.data.rows import Row
from trimtab.engine.exports import cached_export
from trimtab.evaluate.cache import cached_answers, cached_predictions
from trimtab.evaluate.predictor import Prediction, Prompt
from trimtab.formats.gguf.header import read_gguf
from trimtab.layerwise.loading import open_model
from trimtab.models.source import _linked, find_model
from trimtab.pipeline.decoded import DecodedPredictor

PROMPTS = [Prompt((1, 2), 4), Prompt((3,), 4)]


@pytest.fixture(autouse=True)
def quick_collections():
    """Clearing collects garbage, and need not look through all that torch made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def open_export(model, exported):
    exported("llama")  # before any threads ask for it

    def run(before=lambda: None):
        return cached_export(
            find_model(str(model("llama"))), "f16", lambda *to: (before(), shutil.copy(exported("llama"), to[2]))
        )

    return run


def cache(**options):
    return trimtab.cache(trimtab.CacheOptions(**options))


def answer(before=lambda: None):
    def generate(prompts):
        for prompt in prompts:
            before()
            yield prompt, [7], True

    return [one.ids for one in cached_answers(SimpleNamespace(identity="m", generate=generate), PROMPTS, "m")]


def predict():
    states = np.ones((1, 4), np.float32)
    predictor = SimpleNamespace(identity="m", predict=lambda *_: [Prediction(states, states)])
    return len(list(cached_predictions(predictor, [Row((1, 2), (False, True))], "m", Path())))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_it_counts_and_clears_only_its_own_files(folder, open_export, exported):
    key = "0123456789abcdef01234567"
    names = f"answers/{key}.jsonl", "answers/trimtab-notes.jsonl", f"states/{key}.safetensors", "adapters/mine/a"
    for name in (*names, "decoded-pictures/a", "m-q8_0-202401011200.gguf", ".a.download.partial/unfinished", ".lock"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    shutil.copy(exported("llama"), folder / "m-f16.gguf")
    rewrite(exported("llama"), folder / "calibrated-f16-202401011200.gguf", {"trimtab.calibration_tokens": 512})
    (folder / "link-f16-0123456789ab.gguf").symlink_to(exported("llama"))
    mine = files(folder)
    assert cache().bytes == 0

    open_export(), answer(), predict(), _linked({"tokenizer.json": folder / "m-f16.gguf"}, {})
    killed = folder / ".m.gguf.trimtab-0123456789ab.partial"
    killed.mkdir()
    (killed / "unfinished").write_text("half")
    before = cache()
    assert {kind: one.entries for kind, one in before.kinds.items() if one.entries} == dict.fromkeys(
        ["exports", "answers", "states", "adapters", "scratch"], 1
    )
    assert before.bytes == sum(path.lstat().st_size for path in files(folder).keys() - mine.keys())
    assert "exports" in CliRunner().invoke(app, ["cache"]).stdout

    after = json.loads(CliRunner().invoke(app, ["cache", "--clear", "--json"]).stdout)
    assert (after["bytes"], after["freed_bytes"], after["in_use"]) == (0, before.bytes, [])
    assert (files(folder), (folder / ".lock").read_text()) == (mine, "mine")


def test_no_cache_is_empty_and_a_file_is_refused(tmp_path):
    assert (cache(clear=True).freed_bytes, list(tmp_path.iterdir())) == (0, [])
    (tmp_path / "cache").touch()
    with pytest.raises(trimtab.InputError, match="is not a folder; set TRIMTAB_CACHE"):
        cache()


def test_clearing_spares_what_is_in_use(folder, open_export, model, exported):
    during = []
    held = open_export(lambda: during.append(cache(clear=True))), _linked({}, {})
    decoded = DecodedPredictor(read_gguf(exported("llama")), open_model(str(model("llama")), "cpu"))
    assert answer(lambda: during.append(cache(clear=True))) == [[7], [7]]
    assert [[kind for kind, one in result.kinds.items() if one.entries] for result in during[:2]] == [
        ["scratch"],
        ["exports", "answers", "adapters", "scratch"],
    ]
    assert str(held[0].path) in during[1].in_use
    assert decoded.model.checkpoint.source.headers
    del held, decoded
    assert (cache(clear=True).in_use, files(folder)) == ([], {})


def test_any_use_clears_what_a_killed_run_left(folder):
    left = [folder / ".decoded.trimtab-0123456789ab.partial", folder / "states" / ".a.trimtab-0123456789ab.partial"]
    for one in left:
        (one / "model").mkdir(parents=True)
    answer()
    assert not any(one.exists() for one in left)


@pytest.mark.parametrize(("kind", "steps"), [("exports", 1), ("answers", len(PROMPTS))])
def test_a_second_run_waits_and_does_nothing_again(open_export, monkeypatch, kind, steps):
    """A `flock` belongs to one opening of a file, so two threads contend as two processes do."""
    run = {"exports": open_export, "answers": answer}[kind]
    waiting = threading.Event()
    done = []
    monkeypatch.setattr("trimtab.system.locks.note", lambda line: waiting.set())
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, [lambda: done.append(waiting.wait(60))] * 2)
    assert (first, done, cache().kinds[kind].entries) == (second, [True] * steps, 1)


def test_runs_and_clearing_go_on_side_by_side(open_export, exported):
    def use(_):
        linked, lock = _linked({"a": exported("llama")}, {"b": 1})
        file = open_export()
        cache(clear=True)
        with lock:
            return answer(), predict(), file.size, json.loads((linked / "config.json").read_text())

    expected = use(0)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(use, range(24))) == [expected] * 24
