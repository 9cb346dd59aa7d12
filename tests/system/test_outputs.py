"""What a killed run leaves is cleared by the next one, and a live run's work never is."""

import errno
import fcntl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.ggufs import export
from trimtab.formats.safetensors.spill import Budget
from trimtab.layerwise.workspace import scratch
from trimtab.system.locks import exclusive, folder_in_use
from trimtab.system.outputs import check_room, publish_text
from trimtab.system.partials import scratch_folder

WRITER = """
import pathlib, sys
from trimtab.system.outputs import publish_file
publish_file(lambda staged: (staged.write_text("half"), print(staged, flush=True), input()), pathlib.Path(sys.argv[1]))
"""


def folder_with(folder, *names):
    folder.mkdir()
    for name in names:
        (folder / name).write_text("work")
    return folder


def hidden(folder):
    return sorted(folder.glob(".*"))


def test_a_run_is_left_alone_until_it_is_killed(model, tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "m.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        staged = Path(process.stdout.readline().strip())
        publish_text("another run's", tmp_path / "m.gguf").unlink()
        process.kill()
    assert staged.read_text() == "half"
    export(model("llama"), tmp_path / "m.gguf")
    assert not hidden(tmp_path)


@pytest.mark.parametrize("run", [lambda out: publish_text("", out), lambda out: check_room(out, 1)])
def test_scratch_goes_whatever_its_output_and_before_room_is_counted(tmp_path, run):
    folder_with(tmp_path / ".other.gguf.trimtab-0123456789ab.partial", "unfinished")
    run(tmp_path / "m.gguf")
    assert not hidden(tmp_path)


def test_work_with_no_output_clears_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch(Budget(host=0)) as killed:
        pass
    folder_with(killed, "states")
    with scratch(Budget(host=0)) as work:
        assert hidden(tmp_path) == [work]


def test_resumable_work_goes_only_once_its_output_is_written(tmp_path):
    killed, live, gated = (folder_with(tmp_path / f".m.{digit * 12}-0.partial", "shard-0") for digit in "012")
    (gated / "keep").touch()
    publish_text("", tmp_path / "other")
    check_room(tmp_path / "m", 1)
    assert hidden(tmp_path) == [killed, live, gated]
    with folder_in_use(live):
        publish_text("", tmp_path / "m")
    assert hidden(tmp_path) == [live, gated]


def test_what_only_looks_like_a_leftover_stays(tmp_path):
    mine = folder_with(tmp_path / ".m.original.partial", "notes.txt")
    folder_with(tmp_path / ".m.partial")
    (tmp_path / ".m.download.partial").touch()
    (tmp_path / ".m.trimtab-0123456789ab.partial").symlink_to(mine)
    before = hidden(tmp_path)
    publish_text("", tmp_path / "m")
    assert (hidden(tmp_path), list(mine.iterdir())) == (before, [mine / "notes.txt"])


def test_a_disk_without_locks_is_written_to_and_never_cleared(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with scratch_folder(tmp_path / "m") as live, exclusive(live / "turn", "Waiting"):
        assert publish_text("done", tmp_path / "m").read_text() == "done"
        assert hidden(tmp_path) == [live]
    assert not hidden(tmp_path)


def test_runs_that_share_a_folder_never_clear_each_other(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda number: publish_text(str(number), tmp_path / str(number)), range(100)))
    assert [out.read_text() for out in outs] == list(map(str, range(100)))


def test_an_output_may_have_the_longest_name(tmp_path):
    assert publish_text("done", tmp_path / ("m" * 255)).read_text() == "done"
