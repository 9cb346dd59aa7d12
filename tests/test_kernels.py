"""Builds core_check.c in several ways. Every set of kernels must equal the plain one, and give the same logits."""

import os
from pathlib import Path

import pytest
from oracles import ROOT, call, missing, require

from trimtab.engine.model import kernel_sets

CORE = ROOT / "src/trimtab/engine/core"
STRICT = "-O1", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"
SANITIZERS = "-fno-inline", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
FAST = kernel_sets()[:-1] or ["plain"]
IS_ARM = os.uname().machine in ("aarch64", "arm64")

pytestmark = pytest.mark.xdist_group("kernels")


def hashes(folder, kernels, compiler, *flags, runner=()):
    sources = (ROOT / "tests/core_check.c", *CORE.glob("*.c"))
    call(compiler, *STRICT, *flags, f"-I{CORE}", *sources, "-o", folder / "check", "-lm", "-pthread")
    return {call(*runner, folder / "check", name) for name in kernels}


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    return hashes(tmp_path_factory.mktemp("core"), FAST, "cc", *SANITIZERS)


def test_this_cpus_kernels_agree_under_sanitizers(here):
    assert len(here) == 1


def test_clangs_build_agrees(here, tmp_path):
    assert hashes(tmp_path, FAST, require("clang")) == here


@pytest.mark.skipif("avx2" not in kernel_sets(), reason="the emulation is built on AVX2")
def test_the_other_x86_kernels_agree_on_emulated_intrinsics_under_sanitizers(here, tmp_path):
    if not Path("/usr/include/simde").exists():
        missing("SIMDe")
    flags = "-include", ROOT / "tests/emulated.h", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", *SANITIZERS
    flags += ("-fno-sanitize=shift-base",)  # SIMDe shifts into the sign
    assert hashes(tmp_path, ["avx512", "avx512vnni", "avx512bw", "avxvnni"], "cc", *flags) == here


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_other_architectures_kernels_agree_under_qemu(compiler, here, tmp_path):
    cpu, kernels = ("x86_64", ["avx2"]) if IS_ARM else ("aarch64", ["neon", "dotprod"])
    runner, gcc = (require(f"qemu-{cpu}"), "-cpu", "max"), require(f"{cpu}-linux-gnu-gcc")
    build = [gcc] if compiler == "gcc" else [require("clang"), f"--target={cpu}-linux-gnu"]
    assert hashes(tmp_path, kernels, *build, "-static", "-fno-inline", runner=runner) == here
