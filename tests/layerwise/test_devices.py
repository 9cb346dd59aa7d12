"""What `--device auto` takes. Every rank must choose alike, or they would wait for each other on different backends."""

import pytest
import torch

from trimtab.layerwise import devices


@pytest.mark.parametrize(
    ("ranks", "on_this_machine", "needed", "expected"),
    [(1, 1, 10, "cuda"), (2, 2, 10, "cuda"), (2, 2, 11, "cpu"), (3, 3, 0, "cpu"), (4, 2, 0, "cpu")],
)
def test_auto_takes_gpus_only_if_every_rank_is_known_to_have_room(
    ranks, on_this_machine, needed, expected, monkeypatch
):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(on_this_machine))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "total_bytes", lambda _: 10)
    monkeypatch.setattr(devices, "free_bytes", lambda _: 10)
    assert devices.find_device("auto", needed).type == expected
