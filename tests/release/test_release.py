"""What was written against the release, or stored with it, still works. `release/make.py` made the fixtures.

A failure here is a broken promise: mend the code, and leave the fixtures as they are.
"""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest

import trimtab
from tests.release import cases, surface
from trimtab.system.private import signed

RELEASE = Path(__file__).parent
# The engine has kernels for all but Q5_K, which it widens at load.
TYPES = ("F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "Q5_K")
IN_THE_CHANGELOG = {"DecisionGateResult.verdict"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return cases.unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture
def files(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "files"))
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))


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
    return trimtab.verify(trimtab.VerifyOptions(model=f"gguf/{type}.gguf", threads=1, **paths | options))


def failed_checks(result):
    assert result.passed == all(verdict.passed for verdict in result.verdicts)
    return [verdict.check for verdict in result.verdicts]


def test_the_public_surface_only_grows():
    now = surface.describe()
    broken = [
        f"{subject}: {fact}"
        for subjects, facts in cases.read_json(RELEASE / "surface.json").items()
        for subject in subjects.split(", ")
        for fact in surface.broken(set(facts), now[subject])
        if subject not in IN_THE_CHANGELOG
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("name", cases.read_json(RELEASE / "expected.json"))
def test_as_in_the_release(files, name, monkeypatch):
    expected = cases.read_json(RELEASE / "expected.json")[name]
    if name == "an_export_inherits_the_records_of_a_shrunk_model":
        expected["calibration_records"] = signed(expected["calibration_records"])
    if name == "the_gate_leaves_out_what_observations_saw":  # the changelog has its new split, and its least evidence
        del expected["calibration_records"]
        monkeypatch.setattr("trimtab.evaluate.verdict.FEWEST_GATE_GROUPS", 2)
    found = list(differences(expected, cases.CASES[name]()))
    assert not found, "\n".join(found)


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
    response = cases.read_json("receipts/Q4_0.jsonl")
    assert response["receipt"]["day"] == "2025-03-14"
    assert_the_prompt_has_the_receipts_date(response)


def test_the_server_gives_a_template_the_date_of_the_request(files):
    before = date.today()
    request = ("/v1/chat/completions", cases.read_json("receipts/request.jsonl"))
    response = cases.served("gguf/Q4_0.gguf", {"chat": request}, toploc_verification=True)["chat"]
    assert before <= date.fromisoformat(response["receipt"]["day"]) <= date.today()
    assert_the_prompt_has_the_receipts_date(response)
