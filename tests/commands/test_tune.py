import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.generation import run
from tests.support.ggufs import IDS, kl, load, rewrite, same_tensors
from tests.support.tunings import EVERYTHING, thresholds_of
from trimtab.commands import engine_options
from trimtab.data.files import read_data
from trimtab.data.rows import RowMaker
from trimtab.engine import speeds
from trimtab.engine.lossy_config import LossyConfig, TuningTrial
from trimtab.engine.tuned import KEY
from trimtab.engine.tuning import measuring, search
from trimtab.formats.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer

pytestmark = pytest.mark.xdist_group("tuned")


@pytest.fixture(autouse=True)
def short_probe(monkeypatch):
    monkeypatch.setattr(speeds, "PROBE_BYTES", 1 << 20)


def tune(file, data, out, **options):
    """A tiny model gains no speed, so any speed is accepted here. No test may depend on the measured times."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "LEAST_GAIN", 0)
        defaults = {"tokens": 128, "threads": 1, "max_kl": 9, "max_skip_rate": 2}
        return trimtab.tune(trimtab.TuneOptions(model=file, data=data, out=out, **defaults | options))


@pytest.fixture(scope="module")
def tuned(exported, data, tmp_path_factory):
    source = tmp_path_factory.mktemp("tuned") / "<b>.gguf"
    source.write_bytes(exported("granitemoe", "q4_0").read_bytes())
    flags = {"sparsity": "40%", "skip_layers": "adaptive", "skip_experts": "30%", "shortlist": 99}
    return source, tune(source, data, source.with_name("tuned.gguf"), **flags)


def test_tune_tries_every_technique_and_confirms_the_fastest_that_it_measured(tuned, data, tmp_path):
    result = tune(tuned[0], data, tmp_path / "m.gguf")
    *searched, held_out = result.trials
    assert len({trial.technique for trial in searched} - {"mix"}) == 4 + 2 + 3
    assert result.setting == held_out.setting == max(searched, key=lambda trial: trial.speedup).setting
    assert (held_out.technique, held_out.kl, held_out.speedup) == ("held out", result.kl, result.speedup)
    page = Path(result.report).read_text()
    assert page.count("</title></circle>") == len(result.trials)
    assert "&lt;b&gt;.gguf" in page


@pytest.mark.parametrize("has_room", [True, False])
def test_sparsity_is_timed_against_the_layout_of_an_untuned_file(has_room, tuned, data, tmp_path, monkeypatch, capsys):
    timed = []
    monkeypatch.setattr(measuring, "speedup", lambda exact, engine, *_: timed.append((exact, engine)) or 2.0)
    monkeypatch.setattr("trimtab.engine.tuning.tuner.free_memory", lambda: 10**12 * has_room)
    tune(tuned[0], data, tmp_path / "m.gguf", sparsity="40%")
    [(exact, engine)] = timed
    assert (exact is not engine) == has_room
    assert ("may be overstated" in capsys.readouterr().err) != has_room


def test_a_recurrent_model_is_tuned(exported, data, tmp_path):
    result = tune(
        exported("qwen3_5_moe_text", "q4_0"), data, tmp_path / "m.gguf", sparsity="30%", skip_layers="calibrated"
    )
    assert 0 < result.kl < 9
    assert run(result.out, draft="off").token_ids == run(result.out).token_ids


def test_the_tuned_file_is_the_same_model_to_other_readers(tuned, llama_cpp):
    source, result = tuned
    assert np.array_equal(llama_cpp.logits(result.out, IDS), llama_cpp.logits(source, IDS))
    assert same_tensors(source, result.out)


def test_a_tuning_has_the_keys_that_the_release_stored(tuned):
    stored = json.loads(gguf.GGUFReader(tuned[1].out).fields[KEY].contents())
    assert (stored["format_version"], set(stored["calibration"][0])) == (1, {"thresholds", "stir", "loss"})


def test_run_and_bench_use_the_tuning_unless_exact_or_overridden(tuned):
    source, result = tuned
    assert run(result.out).setting == result.setting
    assert run(result.out, max_tokens=200).token_ids != run(source, max_tokens=200).token_ids
    assert run(result.out, exact=True).token_ids == run(source).token_ids
    assert run(result.out, sparsity="0%", skip_layers="off", skip_experts="0%", shortlist=0).setting is None
    assert run(result.out, skip_layers="adaptive", max_skip_rate="50%").setting.most_skipped == 3
    benched = json.loads(run_cli("bench", result.out, "--repeats", 1, "--sparsity", "50%", "--json").stdout)
    assert np.mean([layer["sparsity"]["gate_up"] for layer in benched["layers"][::5]]) == pytest.approx(0.5, abs=0.05)
    assert "gate_up" in run_cli("bench", result.out, "--repeats", 1).stdout


def test_fit_counts_a_shortlists_second_head(tuned):
    plain, more = (trimtab.fit(trimtab.FitOptions(model=file)).bytes_needed for file in (tuned[0], tuned[1].out))
    assert more - plain == read_gguf(tuned[0]).tensors["output.weight"].size


def test_tuning_again_replaces_the_setting_and_a_flag_is_all_that_is_tried(tuned, data, tmp_path):
    result = tune(tuned[1].out, data, tmp_path / "again.gguf", skip_layers="static")
    assert [trial.setting for trial in result.trials] == [LossyConfig(skip_layers="static", most_skipped=2)]
    assert run(result.out).setting == result.setting
    assert run(result.out, max_skip_rate=1).setting.most_skipped == 1
    assert len(gguf.GGUFReader(result.out).fields) == len(gguf.GGUFReader(tuned[1].out).fields)


def test_a_technique_that_is_turned_off_is_left_out_of_the_search(tuned, data, tmp_path):
    result = tune(tuned[0], data, tmp_path / "m.gguf", sparsity="0%", skip_layers="off")
    assert {trial.technique for trial in result.trials} - {"mix"} == {"shortlist", "experts", "held out"}
    assert run(result.out, exact=True, shortlist=0).setting is None


def test_measuring_a_files_missing_losses_keeps_its_thresholds(tuned, data, tmp_path):
    file = tune(tuned[0], data, tmp_path / "m.gguf", sparsity="30%").out
    stored, more = (
        engine_options.load(trimtab.RunOptions(model=file, prompt="", **flags))[0].lossy.layers
        for flags in ({}, {"skip_layers": "calibrated", "max_skip_rate": 1})
    )
    assert [list(layer.thresholds) for layer in more] == [list(layer.thresholds) for layer in stored]
    assert sum(layer.skip_below > 0 for layer in more) == 1


def test_when_nothing_gains_nothing_is_enabled(exported, data, tmp_path):
    flags = "--data", data, "--tokens", 128, "--max-kl", 1e-12, "--out", tmp_path / "m.gguf"
    assert "nothing is enabled" in run_cli("tune", exported("llama"), "--max-skip-rate", 1, *flags).stdout
    assert run(tmp_path / "m.gguf").setting is None
    assert_refused(run_cli("tune", exported("llama"), *flags), "already exists")


def test_tune_says_first_that_sparsity_cannot_pay_in_interleaved_types(exported, data, tmp_path, capsys):
    file = exported("llama", "iq4_nl")
    capsys.readouterr()
    options = trimtab.TuneOptions(model=file, data=data, tokens=128, threads=1, out=tmp_path / "tuned.gguf")
    trials = trimtab.tune(options).trials
    assert capsys.readouterr().err.startswith("Activation sparsity will not pay")
    assert trials
    assert not any("sparsity" in trial.technique for trial in trials)


def test_the_measured_loss_is_a_direct_computation_on_the_answers(exported, data):
    file = exported("granitemoe", "q4_0")
    engine = load(file, shortlists=True)
    lossy = thresholds_of(file, **EVERYTHING)
    tokenizer = GgufTokenizer(read_gguf(file))
    record = read_data([str(data)])[0].records[0]
    [sample] = measuring.samples_of([record], RowMaker(tokenizer, 256, 320), 999)
    assert list(sample.prompt) == tokenizer.encode_prompt(record.content[:-1])
    assert tokenizer.decode(sample.generated) == record.content[-1]["content"]
    exact = engine.logits(engine.feed([*sample.prompt, *sample.generated]))[len(sample.prompt) :]
    engine.cache.rewind(len(sample.prompt))
    expected = kl(exact, engine.logits(engine.feed(sample.generated, lossy), lossy))
    assert measuring.losses(engine, [sample], [lossy])[0].kl == pytest.approx(expected, rel=1e-3)


def test_the_search_spends_the_budget_where_it_buys_most():
    def measure(named):
        return [
            TuningTrial(
                technique=name,
                setting=one,
                kl=(one.qkv_sparsity**4 + one.down_sparsity**4) * (0.3 if name == "mix" else 0.2),
                top1=1,
                speedup=1 / (1 - 0.05 * one.qkv_sparsity - 0.4 * one.down_sparsity),
            )
            for name, one in named
        ]

    sweeps = [search.Sweep(name, name, search.SPARSITIES) for name in ("qkv_sparsity", "down_sparsity")]
    trials = search.search(sweeps, measure, 0.06)
    first, *_, last = (trial for trial in trials if trial.technique == "mix")
    assert last.speedup > max(trial.speedup for trial in trials if trial.technique != "mix" and trial.kl <= 0.06)
    assert first.kl > 0.06 >= last.kl > 0.04
    assert last.setting.down_sparsity > last.setting.qkv_sparsity


@pytest.mark.parametrize(
    ("more_loss", "less_speed", "tried", "is_found"),
    [(1, 1, [4], True), (2, 1, [4, 2], True), (9, 1, [4], False), (1, 2, [4, 3, 2], False)],
)
def test_the_fastest_config_is_kept_only_if_it_holds_up_on_held_out_text(more_loss, less_speed, tried, is_found):
    def trial(skipped, more_loss=1, less_speed=1):
        config = LossyConfig(most_skipped=skipped)
        speedup = (1 + skipped / 10) / less_speed
        return TuningTrial(technique="", setting=config, kl=skipped * more_loss, top1=1, speedup=speedup)

    def confirm(config):
        asked.append(config.most_skipped)
        return trial(config.most_skipped, more_loss, less_speed)

    asked = []
    found = search.confirm_fastest(list(map(trial, range(7))), confirm, max_kl=4.5)
    assert (asked, found) == (tried, trial(tried[-1], more_loss) if is_found else None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade trimtab"),
        ({"calibration": []}, "0 of 6 layers"),
        ({"setting": {"down_sparsity": float("nan")}}, "damaged tuning"),
        ({"setting": {"skip_layers": "some"}}, "damaged tuning"),
        ("[1", "damaged tuning"),
        (7, "damaged tuning"),
    ],
)
def test_a_damaged_tuning_gets_one_line_and_runs_exactly(change, message, tuned, tmp_path):
    stored = json.loads(gguf.GGUFReader(tuned[1].out).fields[KEY].contents())
    file = rewrite(
        tuned[0], tmp_path / "m.gguf", {KEY: json.dumps(stored | change) if type(change) is dict else change}
    )
    assert_refused(run_cli("run", file, "--prompt", "a"), message)
    assert run(file, exact=True).token_ids == run(tuned[0]).token_ids
    assert trimtab.fit(trimtab.FitOptions(model=file)).fits


def test_a_tuning_is_ignored_for_other_weights(tuned, tmp_path, capsys):
    assert run(rewrite(tuned[1].out, tmp_path / "m.gguf", widen=True)).setting is None
    assert "tune it again" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sparsity", "0.5"], "like 40%"),
        (["--sparsity", "99%"], "at most 95%"),
        (["--sparsity", "40%"], "only quantized weights"),
        (["--shortlist", 9], "quantized head"),
        (["--skip-experts", "9%"], "several experts"),
        (["--skip-layers", "static"], "raise --max-skip-rate"),
        (["--skip-layers", "all"], "'off'"),
        (["--exact", "--shortlist", 9], "give only one"),
    ],
)
def test_a_technique_that_cannot_work_is_refused(flags, message, exported):
    assert_refused(run_cli("run", exported("llama"), "--prompt", "a", *flags), message)
