import functools
import gc
import itertools
import os
import signal
import tempfile

import pytest
import torch
from hypothesis import settings

import trimtab
from tests.support.deciders import requests, with_head
from tests.support.ggufs import export, rewrite
from tests.support.hubs import serve_hub
from tests.support.oracles import LlamaCpp
from tests.support.tiny import chats, save_model, write_lines
from trimtab.system.terminal import note_once

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests run side by side, and torch's threads spin when they share cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# As the command line does: with torch and transformers loaded, a full collection is slow.
gc.set_threshold(250_000)

# Tests never read or make the user's own secret.
SECRETS = tempfile.TemporaryDirectory()
os.environ["TRIMTAB_SECRET"] = f"{SECRETS.name}/secret"

# A background job ignores Ctrl-C, and would hand that down to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(name)` is the folder of a tiny model. Tests that change it make a copy."""
    return functools.cache(lambda name: save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", chats(400))


@pytest.fixture
def shrink(data, tmp_path):
    numbers = itertools.count()

    def run(folder, **options):
        defaults = {"data": data, "tokens": 2048, "out": tmp_path / f"out-{next(numbers)}"}
        options = defaults | options
        # Cuts of random weights are seldom within the default limits. A test of a limit names one, or `force`.
        if options["data"] and not {"max_kl", "max_drop"} & options.keys():
            options.setdefault("force", True)
        return trimtab.shrink(trimtab.ShrinkOptions(model=folder, **options))

    return run


@pytest.fixture(scope="session")
def exported(model, tmp_path_factory):
    """`exported(name, quant)` is a tiny model's GGUF."""
    return functools.cache(
        lambda name, quant="f16": export(model(name), tmp_path_factory.mktemp(name) / "m.gguf", quant)
    )


@pytest.fixture(scope="session")
def roomy(exported, tmp_path_factory):
    """A GGUF whose context holds a list of tools."""
    return rewrite(
        exported("llama", "q8_0"), tmp_path_factory.mktemp("roomy") / "m.gguf", {"llama.context_length": 999}
    )


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    return LlamaCpp(tmp_path_factory.mktemp("oracle"))


@pytest.fixture(scope="session")
def newer_llama_cpp(tmp_path_factory):
    return LlamaCpp.newer(tmp_path_factory.mktemp("oracle"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    yield from serve_hub(tmp_path, monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def frugal_engine():
    """The engine's threads spin too, so it has one unless a test asks for more. No test needs true speeds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trimtab.engine.model.cores", lambda: 1)
        patch.setattr("trimtab.engine.speeds.PROBE_BYTES", 16_000_000)
        yield


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def fresh_notes():
    note_once.cache_clear()


@pytest.fixture(autouse=True)
def untimed(request, monkeypatch):
    """Timing a checkpoint exports it, so the gate times models only in tests that are marked `timed`."""
    if not request.node.get_closest_marker("timed"):
        monkeypatch.setattr("trimtab.evaluate.gate._decode_speed", lambda _: None)


@pytest.fixture(scope="session")
def decider(model, tmp_path_factory):
    """`decider(name)` is a tiny model with a random head."""
    return functools.cache(lambda name="llama": with_head(model(name), tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def asked(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("asked") / "requests.jsonl", requests(40))
