"""The vectors hold synthetic states, with the proofs and figures that the `toploc` library gave for them."""

import base64
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trimtab import InputError
from trimtab.proofs import ProofCheck, build_proof, check_proof
from trimtab.proofs.toploc import to_bits

CASES = json.loads((Path(__file__).parent / "toploc-vectors.json").read_text())["cases"]


def chunks(case, key):
    items = []
    for item in case[key]:
        bits = np.frombuffer(bytes.fromhex(item.get("hex", "0000" * np.prod(item["shape"]))), ">u2").astype(np.uint16)
        for place, value in item.get("nonzero", {}).items():
            bits[int(place)] = int(value, 16)
        items.append(bits)
    start = int(not case["skip_prefill"])
    size = case["decode_batching_size"]
    return items[:start] + [np.concatenate(items[first : first + size]) for first in range(start, len(items), size)]


@pytest.mark.parametrize("case", [case for case in CASES if not case["boundary_tie"]], ids=lambda case: case["name"])
def test_proofs_and_figures_are_the_librarys(case):
    proofs = list(map(base64.b64decode, case["proofs_base64"]))
    assert [build_proof(bits, case["topk"]) for bits in chunks(case, "activations")] == proofs
    for key, expected in (("activations", "self_tensor_path"), ("perturbed", "perturbed_tensor_path")):
        for bits, proof, figures in zip(chunks(case, key), proofs, case[expected], strict=True):
            assert asdict(check_proof(bits, proof)) == pytest.approx(figures)


@given(st.integers(0, 999), st.sampled_from([130, 4096, 200_000]), st.integers(1, 128), st.sampled_from([1, 9, 65497]))
def test_states_match_their_own_proof_whatever_the_ties(seed, size, topk, values):
    bits = np.random.default_rng(seed).integers(values, size=size, dtype=np.uint16)
    proof = build_proof(bits, topk)
    assert len(proof) == 2 + 2 * topk
    assert check_proof(bits, proof) == ProofCheck(0, 0, 0)


@pytest.mark.parametrize(
    "proof", [b"", bytes(258), b"\xff\xd9", b"\xff\xd9\0\0\0", b"\xff" * 8, b"\xff\xd9" + bytes(600)]
)
def test_null_and_malformed_proofs_are_refused(proof):
    with pytest.raises(InputError):
        check_proof(np.ones(200, np.uint16), proof)


@pytest.mark.parametrize(("bits", "topk"), [(np.ones(9, np.float32), 2), (np.ones(9, np.uint16), 10), ([1], 1)])
def test_what_the_library_gives_a_null_proof_for_is_refused(bits, topk):
    with pytest.raises(InputError):
        build_proof(bits, topk)


def test_rounding_is_torchs():
    halfway = (torch.arange(0x3F80, 0x4080, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    values = torch.cat([100 * torch.randn(5000, generator=torch.manual_seed(0)), halfway])
    assert np.array_equal(to_bits(values.numpy()), values.bfloat16().view(torch.uint16).numpy())
