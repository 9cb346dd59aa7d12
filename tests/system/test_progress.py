from types import SimpleNamespace

import pytest

from trimtab.system.progress import overall, progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("trimtab.system.progress.time", clock)
    return clock


def work(clock, label):
    """Take eight minutes."""
    for _ in progress(range(4), label):
        clock.now += 120


def test_a_log_of_a_lone_loop_says_how_much_time_is_left(clock, capsys):
    work(clock, "Quantizing")
    assert capsys.readouterr().err.splitlines()[1:3] == [
        "Quantizing: 1/4, ~6 min left",
        "Quantizing: 2/4, ~4 min left",
    ]


def test_a_log_of_several_steps_gives_the_step_and_the_time_left_in_all(clock, capsys):
    with overall("measure", "compress", "gate") as steps:
        steps.expect({"measure": 60, "compress": 60, "gate": 600})
        steps.begin("compress")
        work(clock, "Quantizing")
    assert "Step 2/3, compress, ~16 min left in all. Quantizing: 1/4" in capsys.readouterr().err


def test_a_terminal_gets_one_bar_for_all_the_steps(clock, monkeypatch):
    bars = []
    shown = []
    monkeypatch.setattr("trimtab.system.progress._is_terminal", lambda: True)
    monkeypatch.setattr("trimtab.system.progress._start_bar", lambda: SimpleNamespace(stop=lambda: bars.append(1)))
    monkeypatch.setattr("trimtab.system.progress._update", lambda _, text, share: shown.append(share))
    with overall("measure", "compress") as steps:
        steps.expect({"measure": 480, "compress": 480})
        work(clock, "Forward pass")
        steps.begin("compress")
        work(clock, "Quantizing")
    assert len(bars) == 1
    assert shown == pytest.approx([eighths / 8 for eighths in (0, 1, 2, 3, 4, 4, 4, 5, 6, 7, 8)], abs=0.01)
