"""Programs that we did not write. A test that needs a missing one is skipped, except under `.ci/run`."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ROOT / ".tools/llama.cpp"))
VULKAN = ROOT / ".tools/vulkan"


def missing(name):
    (pytest.fail if os.environ.get("REQUIRE_ORACLES") else pytest.skip)(f"{name} is missing; .ci/run installs it")


def require(program):
    return program if shutil.which(program) else missing(program)


def call(*command, given=b""):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:].decode(errors="replace")
    return done.stdout


class LlamaCpp:
    def __init__(self, folder):
        self._quantize = require(LLAMA_CPP / "bin/llama-quantize")
        self._oracle = folder / "llama_oracle"
        library = LLAMA_CPP / "lib"
        linking = (f"-I{LLAMA_CPP / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lllama")
        call("cc", ROOT / "tests/support/llama_oracle.c", "-o", self._oracle, *linking)

    def ids(self, file, texts):
        lines = call(self._oracle, "ids", file, given="".join(f"{text}\0" for text in texts).encode()).splitlines()
        return [list(map(int, line.split())) for line in lines]

    def logits(self, file, ids):
        output = call(self._oracle, "logits", file, given=" ".join(map(str, ids)).encode())
        return np.frombuffer(output, np.float32).reshape(len(ids), -1)

    def quantize(self, file, type, out):
        call(self._quantize, file, out, type, 1)
        return out


def vulkan():
    """Return the environment of a process whose GPU is Mesa's software one."""
    driver = next(VULKAN.glob("share/vulkan/icd.d/lvp*.json"), None) or missing("mesa-lavapipe")
    return os.environ | {"VK_ICD_FILENAMES": str(driver), "LD_LIBRARY_PATH": str(VULKAN / "lib")}
