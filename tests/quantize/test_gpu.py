"""The Triton kernels, which are interpreted and compiled without a GPU, and the fallback from them."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import trimtab.quantize
from tests.support.oracles import ROOT, call, missing
from tests.support.sweeps import sweep
from trimtab.quantize import backends, sub_blocks
from trimtab.quantize.block_types import BLOCK_TYPES

TRITON = ROOT / ".tools/triton"
ONE_OF_EACH_GRID = ["Q4_K", "Q5_0", "IQ4_XS", "IQ2_XS"]
TYPES = {
    "one of each grid": ONE_OF_EACH_GRID,
    "the rest": ["W3G128", *sorted(BLOCK_TYPES.keys() - set(ONE_OF_EACH_GRID))],
}
CPU = torch.device("cpu")


@pytest.fixture(params=sweep(TYPES, exhaustive=["the rest"]))
def check(request, monkeypatch, tmp_path):
    if not TRITON.exists():
        missing("triton")
    monkeypatch.setenv("PYTHONPATH", str(TRITON), prepend=":")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    names = TYPES[request.param]

    def run(work):
        lines = call(sys.executable, "-m", "tests.support.triton_check", work, *names).splitlines()
        return dict(zip(names, map(json.loads, lines), strict=True))

    monkeypatch.chdir(ROOT)
    return run


def test_the_interpreted_kernels_agree_with_the_reference(check, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for name, found in check("interpret").items():
        assert found == {"passes": True, "loss": pytest.approx(1, rel=0.02)}, name


@pytest.mark.exhaustive
def test_the_kernels_compile_for_ampere_and_hopper(check):
    for name, sizes in check("compile").items():
        assert len(sizes) == 4
        assert min(sizes.values()) > 1000, name


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_cuda_takes_the_triton_kernel(name):
    assert backends.backend(torch.device("cuda", 0), BLOCK_TYPES[name]) is not sub_blocks


def negated(*arguments):
    values, chosen = sub_blocks.quantize(*arguments)
    return -values, chosen


def failing(*arguments):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(("quantize", "cause"), [(negated, "other results"), (failing, "RuntimeError")])
def test_a_kernel_that_is_wrong_or_fails_gives_way_to_the_reference(quantize, cause, monkeypatch, capsys):
    monkeypatch.setattr(trimtab.quantize, "gpu", SimpleNamespace(quantize=quantize), raising=False)
    assert backends.checked_triton(CPU, BLOCK_TYPES["Q4_K"]) is sub_blocks
    assert cause in capsys.readouterr().err
