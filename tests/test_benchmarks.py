"""A script's folder comes first on the path, so a benchmark's name can hide a package that a library looks for."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_transformers_loads_beside_the_benchmarks():
    command = [sys.executable, "-c", "from transformers import LlamaForCausalLM"]
    run = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
