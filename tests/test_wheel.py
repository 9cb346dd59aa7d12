import shutil
import sys

from tests.support.oracles import ROOT, call


def test_a_wheel_built_from_the_source_package_runs_outside_the_checkout(exported, tmp_path, monkeypatch):
    project = tmp_path / "project"
    site = tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for name in "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / name, project)
    monkeypatch.chdir(project)
    call(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('..')")
    monkeypatch.chdir(tmp_path)
    # Optimizing the core would take most of the time. The last flag wins, and the build's own come after CFLAGS.
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nexec cc "$@" -O1 -fno-inline\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    [package] = tmp_path.glob("*.tar.gz")
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        package,
    )

    monkeypatch.setenv("PYTHONPATH", str(site))
    assert str(site) in call(sys.executable, "-c", "from trimtab.engine import _core; print(_core.__file__)").decode()
    assert b"token_ids" in call(sys.executable, "-m", "trimtab", "run", exported("llama"), "--prompt=a", "--json")
    assert (site / "trimtab/evaluate/templates/report.html.jinja").exists()
