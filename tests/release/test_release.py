"""What was written against a release, or stored with it, still works. `make.py` made the fixtures.

A failure here is a broken promise: mend the code, and leave the fixtures as they are.
"""

import json
from datetime import date
from pathlib import Path

import pytest

import trimtab
from tests.release import cases_67c696f, cases_3238f32, surface
from tests.release.usage import HERE, read_json, served, unpack
from trimtab.system.private import signed

CASES = {"67c696f": cases_67c696f.CASES, "3238f32": cases_3238f32.CASES}
# 67c696f had kernels for all but Q5_K, which it widened at load.
TYPES = ("F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "Q5_K")
# What has changed on purpose, with its upgrade step in the changelog.
ANNOUNCED = {f"{name}Options.device: defaults to 'cpu'" for name in ("Shrink", "Export", "Train", "Gate", "Observe")}
SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0.05, "repetition_penalty": 1}  # now the fallbacks
ANNOUNCED |= {f"{name}Options.{key}: defaults to {old}" for name in ("Run", "Chat") for key, old in SAMPLING.items()}


@pytest.fixture
def files_of(tmp_path, monkeypatch):
    """`files_of(release)` enters a copy of what it stored."""

    def enter(release):
        monkeypatch.chdir(unpack(release, tmp_path / "files"))
        monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "files" / "trimtab-cache"))

    return enter


@pytest.fixture
def files(files_of):
    files_of("67c696f")


def differences(then, now, path=""):
    """An object may gain keys, and a float may differ as it does between CPUs."""
    slack = 1e-6 if path.endswith(".kl") else 5e-4  # a decider rounds its probabilities to four places
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now[key], f"{path}.{key}") if key in now else [f"{path}.{key} is gone"]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for place, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}[{place}]")
    elif now != (pytest.approx(then, rel=2e-3, abs=slack) if isinstance(then, float) else then):
        yield f"{path} was {then!r}, and is {now!r}"


def verify(type, response, request="request", **options):
    paths = {"response": f"receipts/{response}.jsonl", "request": f"receipts/{request}.jsonl"}
    return trimtab.verify(trimtab.VerifyOptions(threads=1, **{"model": f"gguf/{type}.gguf"} | paths | options))


def failed_checks(result):
    assert result.passed == all(verdict.passed for verdict in result.verdicts)
    return [verdict.check for verdict in result.verdicts]


def as_the_changelog_has_it(name, expected, monkeypatch):
    if name == "an_export_inherits_the_records_of_a_shrunk_model":
        expected["calibration_records"] = signed(expected["calibration_records"])
    if name == "the_gate_leaves_out_what_observations_saw":  # the split is new, and so is the least evidence
        del expected["calibration_records"]
        monkeypatch.setattr("trimtab.evaluate.verdict.FEWEST_GATE_GROUPS", 2)
    if name == "export_without_data_gives_the_same_tensor_bytes":
        for file, tensors in expected.items():
            expected[file] = {tensor: digest for tensor, digest in tensors.items() if not digest.startswith("Q6_K")}
    if name == "routes_answer_the_same":
        return json.loads(json.dumps(expected).replace('"format_version": 1', '"format_version": 4'))
    return expected


@pytest.fixture(scope="module")
def todays_surface():
    return surface.describe()


@pytest.mark.parametrize("release", CASES)
def test_what_the_docs_showed_is_still_there(release, todays_surface):
    broken = [
        f"{subject}: {fact}"
        for subjects, facts in read_json(HERE / release / "surface.json").items()
        for subject in subjects.split(", ")
        for fact in surface.broken(set(facts), todays_surface[subject])
    ]
    unannounced = sorted(set(broken) - ANNOUNCED)
    assert not unannounced, "\n".join(unannounced)


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in CASES for name in CASES[release]])
def test_as_in_the_release(files_of, release, name, monkeypatch):
    files_of(release)
    expected = as_the_changelog_has_it(name, read_json(HERE / release / "expected.json")[name], monkeypatch)
    found = list(differences(expected, CASES[release][name]()))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("name", "answers"), [("Q2_K", 1), ("MXFP4", 2), ("large", 6), ("int8", 1)])
def test_receipts_of_formats_2_and_3_verify(files_of, name, answers):
    files_of("3238f32")
    options = {"model": "large.gguf", "allow_lossy": True} if name == "int8" else {"model": f"{name}.gguf"}
    assert failed_checks(verify(name, name, f"{name}-requests", **options)) == [None] * answers


@pytest.mark.parametrize("type", TYPES)
def test_a_receipt_verifies_for_each_weight_type(files, type):
    assert failed_checks(verify(type, type)) == [None]


@pytest.mark.parametrize(("type", "response"), [("Q8_0", "tuned"), ("Q4_0", "sparse")])
def test_a_lossy_receipt_verifies_only_when_allowed(files, type, response):
    assert failed_checks(verify(type, response, allow_lossy=True)) == [None]
    assert failed_checks(verify(type, response)) == ["lossy"]


def test_receipts_verify_for_each_route_and_kind_of_request(files):
    assert failed_checks(verify("Q4_0", "routes", "routes-requests")) == [None] * 9


def assert_the_prompt_has_the_receipts_date(response):
    for day, check in ((response["receipt"]["day"], None), ("2024-02-29", "request")):
        Path("receipts/dated.jsonl").write_text(json.dumps(response | {"receipt": response["receipt"] | {"day": day}}))
        assert failed_checks(verify("Q4_0", "dated")) == [check]


def test_a_prompt_is_rebuilt_with_the_date_in_the_receipt(files):
    response = read_json("receipts/Q4_0.jsonl")
    assert response["receipt"]["day"] == "2025-03-14"
    assert_the_prompt_has_the_receipts_date(response)


def test_the_server_gives_a_template_the_date_of_the_request(files):
    before = date.today()
    request = ("/v1/chat/completions", read_json("receipts/request.jsonl"))
    response = served("gguf/Q4_0.gguf", {"chat": request}, toploc_verification=True)["chat"]
    assert before <= date.fromisoformat(response["receipt"]["day"]) <= date.today()
    assert_the_prompt_has_the_receipts_date(response)
