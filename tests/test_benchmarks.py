"""The benchmarks are too slow to run here, but they must keep up with the source."""

import ast
import importlib
import json
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import trimtab
from tests.support.oracles import call
from tests.support.tiny import chats, write_lines

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_no_benchmark_hides_a_package():
    """A script's folder comes first on the path."""
    assert not {path.stem for path in BENCHMARKS.glob("*.py")} & {*packages_distributions(), *sys.stdlib_module_names}


def imports_from_trimtab(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trimtab"):
            yield from ((node.module, name.name) for name in node.names)


@pytest.mark.parametrize("script", sorted(BENCHMARKS.glob("*.py")), ids=lambda script: script.name)
def test_what_a_benchmark_imports_exists(script):
    for module, name in imports_from_trimtab(script):
        assert hasattr(importlib.import_module(module), name) or importlib.util.find_spec(f"{module}.{name}")


def test_the_referee_uses_none_of_trimtab_and_agrees_with_the_gate(model, shrink, tmp_path):
    assert not any("import trimtab" in script.read_text() for script in BENCHMARKS.glob("referee*.py"))
    assert not any(any(imports_from_trimtab(script)) for script in BENCHMARKS.glob("referee*.py"))
    pruned = shrink(model("llama"), neurons=32, no_repair=True, tokens=256).out
    data = write_lines(tmp_path / "fresh.jsonl", chats(20, seed=9))
    gate = trimtab.gate(trimtab.GateOptions(original=model("llama"), candidate=pruned, data=data))
    referee = json.loads(call(sys.executable, BENCHMARKS / "referee.py", model("llama"), pruned, "--data", data))
    assert referee["kl"] == pytest.approx(gate.kl, rel=0.1)
