"""A script's folder comes first on the path, so a benchmark's name can hide a package that a library looks for."""

import sys
from importlib.metadata import packages_distributions
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_no_benchmark_hides_a_package():
    assert not {path.stem for path in BENCHMARKS.glob("*.py")} & {*packages_distributions(), *sys.stdlib_module_names}
