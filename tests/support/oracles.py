"""Programs that we did not write. A test that needs a missing one is skipped, except under `.ci/run`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ROOT / ".tools/llama.cpp"))
CONVERTER = ROOT / ".tools/converter"
VULKAN = ROOT / ".tools/vulkan"


def missing(name):
    (pytest.fail if os.environ.get("REQUIRE_ORACLES") else pytest.skip)(f"{name} is missing; .ci/run installs it")


def require(program):
    return program if shutil.which(program) else missing(program)


def call(*command, given=b"", env=None):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, env=env)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:].decode(errors="replace")
    return done.stdout


class LlamaCpp:
    def __init__(self, folder, programs=LLAMA_CPP / "bin", library=LLAMA_CPP / "lib", headers=(LLAMA_CPP / "include",)):
        self._quantize = require(programs / "llama-quantize")
        self._oracle = folder / "llama_oracle"
        linking = (*(f"-I{path}" for path in headers), f"-L{library}", f"-Wl,-rpath,{library}", "-lllama")
        call("cc", ROOT / "tests/support/llama_oracle.c", "-o", self._oracle, *linking)

    @classmethod
    def newer(cls, folder):
        """A build from source, which would take CI too long."""
        if "LLAMA_CPP_BUILD" not in os.environ:
            pytest.skip("LLAMA_CPP_BUILD names no CMake build of a newer llama.cpp")
        build = Path(os.environ["LLAMA_CPP_BUILD"])
        source = Path(re.search("CMAKE_HOME_DIRECTORY:INTERNAL=(.*)", (build / "CMakeCache.txt").read_text())[1])
        return cls(folder, build / "bin", build / "bin", (source / "include", source / "ggml/include"))

    def ids(self, file, texts):
        lines = call(self._oracle, "ids", file, given="".join(f"{text}\0" for text in texts).encode()).splitlines()
        return [list(map(int, line.split())) for line in lines]

    def logits(self, file, ids):
        output = call(self._oracle, "logits", file, given=" ".join(map(str, ids)).encode())
        return np.frombuffer(output, np.float32).reshape(len(ids), -1)

    def quantize(self, file, type, out):
        call(self._quantize, file, out, type, 1)
        return out


def convert(files):
    """Have llama.cpp's converter make each GGUF from its model's folder, and return what it says of any failure."""
    if not CONVERTER.exists():
        missing("llama.cpp's converter")
    env = os.environ | {"PYTHONPATH": f"{CONVERTER}{os.pathsep}{CONVERTER / 'gguf-py'}"}
    jobs = (f"{folder}={file}" for file, folder in files.items())
    return call(sys.executable, "-P", ROOT / "tests/support/convert.py", *jobs, env=env).decode()


def vulkan():
    """Return the environment of a process whose GPU is Mesa's software one."""
    driver = next(VULKAN.glob("share/vulkan/icd.d/lvp*.json"), None) or missing("mesa-lavapipe")
    return os.environ | {"VK_ICD_FILENAMES": str(driver), "LD_LIBRARY_PATH": str(VULKAN / "lib")}
