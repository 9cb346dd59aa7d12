"""Models that are named on the hub, through the hub's own client and a server that each test starts."""

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trimtab
from tests.support.deciders import requests
from tests.support.ggufs import export, rewrite, split
from trimtab import InputError
from trimtab.formats.gguf.header import read_gguf
from trimtab.models.gguf_source import choose_file, find_gguf, is_gguf, peek_gguf
from trimtab.models.hub import hub_name, open_repository
from trimtab.models.source import find_model

FILES = [
    *("BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf", "README.md", "imatrix-Q4_0.gguf"),
    *("mmproj-F16.gguf", "mtp-m-Q8_0.gguf", "m-IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf", "m.f16.gguf", "m.Q8_0.gguf"),
    *("m-Q4_K_M.gguf.md5", "m-q4_k_m.gguf"),
]


@pytest.fixture
def ggufs(hub, exported, model):
    """A repository like those that people publish, which often have the checkpoint's config too."""
    files = {f"m-{quant.upper()}.gguf": exported("llama", quant) for quant in ("f16", "q8_0", "q4_0")}
    hub.publish("owner/ggufs", files | {"config.json": model("llama") / "config.json"})
    return "owner/ggufs"


def answer(model, **options):
    options = trimtab.RunOptions(model=model, prompt="a river", max_tokens=8, seed=0, threads=1, **options)
    return trimtab.run(options).token_ids


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("F16", "m.f16.gguf"),
        ("bf16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q8_0", "m.Q8_0.gguf"),
        ("m-IQ4_XS.gguf", "m-IQ4_XS.gguf"),
        (None, "m-q4_k_m.gguf"),
        *((tag, None) for tag in ("Q4_K", "Q4_XS", "Q4_0", ".*", "(")),
    ],
)
def test_a_tag_chooses_the_file_that_llama_cpp_would(tag, file):
    assert choose_file(FILES, tag) == file


def test_with_no_tag_q8_0_comes_second_and_then_the_first_model():
    assert choose_file(FILES[:-1], None) == "m.Q8_0.gguf"
    assert choose_file(FILES[:-3], None) == FILES[1]


@given(st.text("ab/:@.~-", max_size=9))
def test_a_hub_name_is_split_with_nothing_lost(name):
    found = hub_name(name)
    if found:
        assert (
            found.repository + f":{found.tag}" * bool(found.tag) + f"@{found.revision}" * bool(found.revision) == name
        )
        assert found.repository[0] in "ab" and found.repository.count("/") <= 1


def test_a_path_is_never_sought_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a:b@c").touch()
    assert not any(map(hub_name, ["a:b@c", "./a", "~/a", "/a", "a/b/c", "models/missing.gguf"]))
    assert hub_name("a/b:Q4_0@refs/pr/1") == ("a/b", "Q4_0", "refs/pr/1")


def test_a_tagged_gguf_runs_and_drafts_and_only_it_is_downloaded(hub, ggufs, exported):
    assert answer(f"{ggufs}:f16", draft=f"{ggufs}:Q4_0") == answer(exported("llama"))
    assert hub.downloads == ["m-F16.gguf", "m-Q4_0.gguf"]
    with pytest.raises(InputError, match="no GGUF for :Q2_K; use F16, Q4_0, Q8_0"):
        answer(f"{ggufs}:Q2_K")


def test_a_repository_of_ggufs_needs_no_tag(hub, ggufs, model, exported):
    assert answer(ggufs) == answer(exported("llama", "q8_0"))
    assert hub.downloads == ["m-Q8_0.gguf"]
    hub.publish("owner/both", {"m.gguf": b"", "model.safetensors": b""})
    assert not is_gguf("owner/both")
    hub.publish("owner/model", model("llama"))
    with pytest.raises(InputError, match="holds no GGUF; name it without :Q4_0"):
        answer("owner/model:Q4_0")


def test_a_source_on_the_hub_is_its_finest_gguf(ggufs, hub, tmp_path):
    with pytest.raises(InputError, match=rf"Q4_0 already.* name {ggufs}:F16"):
        trimtab.export(trimtab.ExportOptions(model=f"{ggufs}:Q4_0"))
    assert hub.downloads == []
    trimtab.export(trimtab.ExportOptions(model=ggufs, out=tmp_path / "out.gguf"))
    assert hub.downloads and all("F16" in name.upper() for name in hub.downloads)


def test_a_header_is_read_and_refused_before_any_download(hub, exported, tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.models.gguf_source.HEADER_BYTES", 1000)
    file = rewrite(exported("llama"), tmp_path / "m.gguf", {"general.architecture": "bert"})
    hub.publish("owner/other", {"m-F16.gguf": file, "m-Q8_0.gguf": file.read_bytes()[:3000]})
    assert peek_gguf("owner/other:F16").metadata == read_gguf(file).metadata
    with pytest.raises(InputError, match="bert"):
        answer("owner/other:F16")
    with pytest.raises(InputError, match="cut short"):
        answer("owner/other:Q8_0")
    assert not hub.downloads


def test_every_part_of_a_split_gguf_is_downloaded(hub, exported, tmp_path):
    parts = split(exported("llama"), tmp_path)
    hub.publish("owner/split", {f"F16/F16-{part.name}": part for part in parts})
    hub.publish("owner/split", {f"F16/F16-{part.name}": part for part in parts[:-1]}, "short")
    assert find_gguf("owner/split:F16").sha256() == read_gguf(parts[0]).sha256()
    with pytest.raises(InputError, match=f"lacks F16/F16-{parts[-1].name}"):
        find_gguf("owner/split:F16@short")


def test_a_revision_chooses_the_weights(hub, ggufs, model, exported, tmp_path):
    hub.publish(ggufs, {"m-F16.gguf": exported("llama-biased")}, "refs/pr/1")
    assert answer(f"{ggufs}:F16", revision="refs/pr/1") == answer(exported("llama-biased")) != answer(f"{ggufs}:F16")
    hub.publish("owner/model", model("llama"))
    commit = hub.publish("owner/model", model("llama-biased"), "next")
    trimtab.export(trimtab.ExportOptions(model="owner/model", revision="next", quant="f16", out=tmp_path / "m.gguf"))
    assert answer(tmp_path / "m.gguf") == answer(exported("llama-biased"))
    assert find_model(find_model("owner/model@next").pinned_name).revision == commit


def test_every_command_that_names_a_model_takes_a_revision(tmp_path):
    others = {"CacheOptions", "RouteOptions"}  # the first names no model, and the second two, each as NAME@REVISION
    for name in filter(lambda name: name.endswith("Options"), set(trimtab.__all__) - others):
        assert "revision" in getattr(trimtab, name).model_fields, name
    options = trimtab.GateOptions(original="a/b", candidate="c/d", data="e", revision="v2")
    assert (options.original, options.candidate) == ("a/b@v2", "c/d")
    assert trimtab.GateOptions(**options.model_dump()) == options
    for model, message in ((tmp_path, "is a path"), ("a/b@v1", "different revisions")):
        with pytest.raises(InputError, match=message):
            trimtab.FitOptions(model=model, revision="v2")


def test_a_failure_says_which_it_is(hub, ggufs, model, monkeypatch):
    def assert_refused(message, checkpoint="owner/model", gguf=f"{ggufs}:F16"):
        for find, name in ((find_model, checkpoint), (find_gguf, gguf)):
            with pytest.raises(InputError, match=message):
                find(name)

    hub.publish("owner/model", model("llama"))
    assert_refused("is not on the hub", "owner/none", "owner/none:F16")
    assert_refused("a revision that the hub does not have", "owner/model@v9", f"{ggufs}:F16@v9")
    assert_refused("not a hub name", "owner/a b", "owner/a b:F16")
    hub.gated = {"owner/model", ggufs}
    assert_refused("is gated")
    hub.faults["revision"] = [503] * 8
    hub.publish("owner/busy", model("llama"))
    assert_refused(r"fails on owner/busy \(HTTP 503\)", "owner/busy", "owner/busy:F16")
    hub.stop()
    assert_refused("cannot be reached .* offline", "owner/new", "owner/new:F16")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_refused("unset HF_HUB_OFFLINE")


@pytest.mark.parametrize(
    ("route", "statuses"), [("revision", [0, 429, 500]), ("listing", [500] * 3), ("file", [0, 502] * 2)]
)
def test_a_passing_error_is_retried(hub, model, route, statuses):
    hub.publish("owner/model", model("llama"))
    hub.faults[route] = list(statuses)
    hub.lists_with_revision = False
    assert find_model("owner/model").fingerprint == find_model(str(model("llama"))).fingerprint
    assert not hub.faults[route]


def test_a_broken_listing_does_not_stop_a_model(hub, model):
    hub.publish("owner/model", model("llama"))
    hub.faults["listing"] = [500] * 99
    assert find_model("owner/model").fingerprint == find_model(str(model("llama"))).fingerprint


def test_a_download_that_gets_nothing_is_an_error(hub, model):
    hub.publish("owner/model", model("llama"))
    huggingface_hub.hf_hub_download("owner/model", "config.json")
    repository = open_repository(hub_name("owner/model"))
    hub.stop()
    with pytest.raises(InputError, match="cannot be reached"):
        repository.download(["model.safetensors"])


@pytest.mark.parametrize("trouble", ["failing", "deleted", "gated", "unreachable", "offline"])
def test_a_model_that_is_whole_on_disk_is_used(hub, ggufs, model, exported, monkeypatch, trouble):
    hub.publish("owner/model", model("llama"))
    for name in ("config.json", "tokenizer.json", "model.safetensors"):  # as transformers leaves it
        huggingface_hub.hf_hub_download("owner/model", name)
    find_gguf(ggufs)
    if trouble == "failing":
        hub.faults["revision"] = [500] * 99
    elif trouble == "deleted":
        hub.revisions.clear()
    elif trouble == "gated":
        hub.gated = {"owner/model", ggufs}
    elif trouble == "unreachable":
        hub.stop()
    else:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert find_model("owner/model").fingerprint == find_model(str(model("llama"))).fingerprint
    assert is_gguf(ggufs) and find_gguf(ggufs).path.read_bytes() == exported("llama", "q8_0").read_bytes()


def test_weights_come_only_when_they_are_read_and_templates_at_once(hub, model):
    files = {path.name: path for path in model("llama").iterdir()}
    templates = {"chat_template.json": b"{}", "additional_chat_templates/tool_use.jinja": b"T"}
    hub.publish("owner/model", files | templates | {"pytorch_model.bin": b"0"})
    source = find_model("owner/model")
    assert set(hub.downloads) == {*files, *templates} - {"model.safetensors"}
    assert source.headers and hub.downloads[-1] == "model.safetensors"


def test_fit_reads_only_the_header(hub, ggufs, exported, monkeypatch):
    monkeypatch.setattr("trimtab.engine.speeds.measure_bandwidth", lambda threads: 1e10)
    monkeypatch.setattr("trimtab.engine.speeds.measure_kernels", lambda types, threads: dict.fromkeys(types, 1e10))
    there, here = (trimtab.fit(trimtab.FitOptions(model=name)) for name in (f"{ggufs}:Q4_0", exported("llama", "q4_0")))
    assert there.quants == here.quants and not hub.downloads


def test_a_rival_and_a_candidate_are_taken_from_the_hub(ggufs, exported, data):
    names = {"original": exported("llama"), "candidate": f"{ggufs}:Q4_0", "against": ggufs}
    result = trimtab.gate(trimtab.GateOptions(**names, data=data, tokens=64))
    assert result.rivals[0].name == "m-Q8_0.gguf" and 0 < result.rivals[0].kl < result.kl


def test_a_decider_is_taken_from_the_hub(hub, decider, tmp_path):
    file = export(decider(), tmp_path / "d.gguf")
    hub.publish("owner/decider", {"d-F16.gguf": file}, "v1")
    there = trimtab.open_decider(trimtab.DeciderOptions(decider="owner/decider:F16", revision="v1"))
    [request] = requests(1)
    assert there(request)["answers"] == trimtab.open_decider(trimtab.DeciderOptions(decider=file))(request)["answers"]
