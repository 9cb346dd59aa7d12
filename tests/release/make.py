"""Writes a release's fixtures with that release's own code. `files.tar.xz` is made only if it is missing.

git worktree add ../release COMMIT && (cd ../release && python setup.py build_ext --inplace)
PYTHONPATH=../release/src LLAMA_CPP=.tools/llama.cpp python -m tests.release.make COMMIT
"""

import importlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

import trimtab
from tests.release import surface
from tests.release.usage import HERE, unpack, write_json

CHECKOUT = Path(trimtab.__file__).parents[2]


def pack(archive_path):
    """Archive the current folder, without owners, times, or what trimtab never reads back."""
    shutil.rmtree("spare")
    paths = [path for path in Path().rglob("*") if path.is_file() and path.suffix not in (".html", ".md", "")]
    assert not [path for path in paths if bytes(Path.cwd().parent) in path.read_bytes()]
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(paths):
            member = tarfile.TarInfo(path.as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def write_files(release, work):
    sys.path.insert(0, str(CHECKOUT / "tests"))  # its makers of tiny models, which import its own modules
    os.environ["TRIMTAB_CACHE"] = str(work / "cache")
    (work / "made").mkdir()
    with chdir(work / "made"):
        importlib.import_module(f"tests.release.make_{release}").make_files()
        pack(HERE / release / "files.tar.xz")


def write_expected(release, work):
    expected = {}
    for name, case in importlib.import_module(f"tests.release.cases_{release}").CASES.items():
        os.environ["TRIMTAB_CACHE"] = str(work / name / "trimtab-cache")
        with chdir(unpack(release, work / name)):
            expected[name] = case()
    write_json(HERE / release / "expected.json", expected)


def write_surface(release):
    subjects = defaultdict(list)  # those with the same facts share a line
    for subject, facts in sorted(surface.describe(surface.names_in_user_docs(CHECKOUT)).items()):
        subjects[tuple(sorted(facts))].append(subject)
    write_json(HERE / release / "surface.json", {", ".join(names): facts for facts, names in subjects.items()})


def main(release):
    commit = subprocess.run(["git", "-C", CHECKOUT, "describe", "--always", "--dirty"], capture_output=True, text=True)
    assert commit.stdout.strip() == release, "PYTHONPATH must name the src of an unchanged checkout of the release."
    os.environ["LLAMA_CPP"] = str(Path(os.environ["LLAMA_CPP"]).resolve())
    with tempfile.TemporaryDirectory() as work:
        if not (HERE / release / "files.tar.xz").exists():
            write_files(release, Path(work))
        write_expected(release, Path(work))
    write_surface(release)


if __name__ == "__main__":
    main(sys.argv[1])
