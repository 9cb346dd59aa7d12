"""Builds core_check.c in several ways. Every set of kernels must equal the plain one, and give the same logits."""

import os
from pathlib import Path

import pytest

from tests.support.oracles import ROOT, call, missing, require
from tests.support.sweeps import sweep
from trimtab.engine.model import kernel_sets

FAST = kernel_sets()[:-1] or ["plain"]
IS_ARM = os.uname().machine in ("aarch64", "arm64")

pytestmark = pytest.mark.xdist_group("kernels")


def hashes(build, kernels, runner=()):
    program = f".tools/core_check/{build}"
    call("make", "--directory", ROOT, "--file", "tests/engine/core_check.mk", program)
    return {
        call(*runner, ROOT / program, name, *["emulated"] * (build not in ("sanitized", "clang"))) for name in kernels
    }


@pytest.fixture(scope="module")
def here():
    return hashes("sanitized", FAST)


def test_this_cpus_kernels_agree_under_sanitizers(here):
    assert len(here) == 1


def test_clangs_build_agrees(here):
    require("clang")
    assert hashes("clang", FAST) == here


@pytest.mark.skipif("avx2" not in kernel_sets(), reason="the emulation is built on AVX2")
def test_the_other_x86_kernels_agree_on_emulated_intrinsics_under_sanitizers(here):
    if not Path("/usr/include/simde").exists():
        missing("SIMDe")
    assert hashes("emulated", ["avx512", "avx512vnni", "avx512bw", "avxvnni"]) == here


@pytest.mark.parametrize("compiler", sweep(["gcc", "clang"], exhaustive=["clang"]))
def test_the_other_architectures_kernels_agree_under_qemu(compiler, here):
    cpu, kernels = ("x86_64", ["avx2"]) if IS_ARM else ("aarch64", ["neon", "dotprod"])
    require(f"{cpu}-linux-gnu-gcc"), require(compiler)
    assert (
        hashes(
            f"cross-{compiler}", kernels, runner=(require(f"qemu-{cpu}"), "-cpu", "max" if IS_ARM else "neoverse-n1")
        )
        == here
    )
