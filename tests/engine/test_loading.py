"""What loading spends to run and to start faster: memory on expanded lattices, and disk on packed weights."""

import gc
import shutil
from dataclasses import replace

import numpy as np
import pytest

import trimtab
from tests.support.ggufs import IDS, export, rewrite
from tests.support.tiny import save_model
from trimtab.engine import memory, packing, panel_cache
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.types import NATIVE
from trimtab.system.caches import cache_entries

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64, "num_local_experts": 8}
TYPES = {"attn_q": "IQ2_XXS", "attn_output": "IQ3_S", "ffn_down_exps": "IQ3_S"}
PLENTY = 10**12


@pytest.fixture(scope="module")
def lattices(tmp_path_factory):
    """Only its header is of any use."""
    folder = tmp_path_factory.mktemp("lattices")
    file = read_gguf(export(save_model("mixtral", folder / "model", changes=WIDE), folder / "f16.gguf"))
    typed = {name: TYPES.get(name.split(".")[-2], tensor.type) for name, tensor in file.tensors.items()}
    return GgufModel(replace(file, tensors={name: replace(file.tensors[name], type=typed[name]) for name in typed}))


def test_the_lattices_that_save_most_are_expanded_first_within_the_room(lattices):
    order = []
    for room in range(0, 130_000, 2000):
        names = memory.lattices_to_expand(lattices, room)
        assert memory.weight_bytes(lattices.in_layout("expanded", names)) - memory.weight_bytes(lattices) <= room
        order += sorted({name.split(".")[-2] for name in names} - set(order))
    assert order == ["attn_output", "attn_q", "ffn_down_exps"]  # a token takes only two of the experts


def test_lattices_are_expanded_only_where_it_pays_and_fits(lattices, monkeypatch):
    def grows(kernels, free):
        return memory.weight_bytes(memory.laid_out(lattices, kernels, 64, "f16", free)) > memory.weight_bytes(lattices)

    assert grows("avx2", PLENTY)
    monkeypatch.setattr(memory, "LEAST_ALLOWED", 0)
    assert not grows("avx2", PLENTY)  # Python alone takes more than so small a file
    monkeypatch.setattr(memory, "MOST_OVER_FILE", 1000)
    assert grows("avx2", PLENTY)
    assert not grows("avx512", PLENTY)
    assert not grows("avx2", memory.memory_needed(lattices, 64, False, "f16"))


def test_only_k_types_that_run_from_their_own_bits_are_compacted(lattices):
    """The oldest receipts were made with Q5_K widened."""
    file = lattices.file
    types = {"blk.0.attn_k.weight": "Q4_K", "blk.0.attn_v.weight": "Q5_K"}
    tensors = file.tensors | {name: replace(file.tensors[name], type=type) for name, type in types.items()}
    model = GgufModel(replace(file, tensors=tensors), native=NATIVE.keys() - {"Q5_K"})
    qkv = memory.compacted(model, "avx512").layers[0].qkv
    assert [part.kernel for part in qkv] == [("IQ2_XXS", "usual"), ("Q4_K", "compact"), ("Q8_0", "usual")]
    assert memory.compacted(model, "neon") is model


@pytest.mark.parametrize(("early_zen", "q4_k"), [(True, "usual"), (False, "compact")])
def test_an_early_zen_compacts_only_the_k_types_with_high_bits(lattices, monkeypatch, early_zen, q4_k):
    monkeypatch.setattr(memory, "on_early_zen", lambda kernels: early_zen)
    file = lattices.file
    types = {"blk.0.attn_q.weight": "Q4_K", "blk.0.attn_k.weight": "Q5_K", "blk.0.attn_v.weight": "Q6_K"}
    tensors = file.tensors | {name: replace(file.tensors[name], type=type) for name, type in types.items()}
    qkv = memory.compacted(GgufModel(replace(file, tensors=tensors)), "avx2").layers[0].qkv
    assert [part.kernel for part in qkv] == [("Q4_K", q4_k), ("Q5_K", "compact"), ("Q6_K", "compact")]


@pytest.fixture
def file(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(panel_cache, "FEWEST_BYTES", 0)
    return shutil.copy(exported("granitemoe", "q4_0"), tmp_path / "model.gguf")


def logits(file, maps=True, threads=1):
    engine = Engine(GgufModel(read_gguf(file)), threads, maps=maps)
    return engine.logits(engine.feed(IDS[:5]))


def test_a_second_run_maps_the_weights_and_packs_none(file, monkeypatch):
    expected = logits(file, maps=False)
    assert not cache_entries("panels")
    assert np.array_equal(logits(file), expected)
    monkeypatch.setattr(packing.Packer, "_pack_all", None)
    assert np.array_equal(logits(file), expected)


def test_a_file_that_changed_and_an_entry_that_was_cut_are_packed_again(file, tmp_path):
    before = logits(file)
    [entry] = cache_entries("panels")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert np.array_equal(logits(file), before)
    weight = read_gguf(file).tensors["blk.0.attn_v.weight"]
    with file.open("r+b") as opened:
        opened.seek(weight.start)
        opened.write(bytes(weight.size))
    assert np.array_equal(logits(file), logits(file, maps=False))
    assert not np.array_equal(logits(file), before)


def test_a_file_that_is_replaced_while_it_loads_leaves_no_entry(file, tmp_path):
    stale = GgufModel(read_gguf(file))
    rewrite(file, tmp_path / "other.gguf", {"general.note": "a" * 999}).replace(file)
    Engine(stale, 1, maps=True)
    assert not cache_entries("panels")


def test_a_second_run_maps_the_codebooks_too(exported, file, monkeypatch):
    shutil.copy(exported("granitemoe", "iq4_nl"), file)
    assert "IQ4_NL" in GgufModel(read_gguf(file)).types
    expected = logits(file, maps=False)
    logits(file)
    monkeypatch.setattr(packing, "codebook", None)
    assert np.array_equal(logits(file), expected)


def test_clearing_leaves_an_entry_that_is_mapped(file):
    engines = [Engine(GgufModel(read_gguf(file)), 1, maps=True)]
    assert trimtab.cache(trimtab.CacheOptions(clear=True)).in_use
    engines.clear()
    assert not trimtab.cache(trimtab.CacheOptions(clear=True)).in_use


def test_the_cache_keeps_only_the_latest_and_none_on_a_full_disk(file, tmp_path, monkeypatch):
    monkeypatch.setattr(panel_cache, "MOST_ENTRIES", 2)
    for name in "abc":
        logits(shutil.copy(file, tmp_path / f"{name}.gguf"))
        gc.collect()
    assert len(cache_entries("panels")) == 2
    assert trimtab.cache(trimtab.CacheOptions(clear=True)).freed_bytes
    monkeypatch.setattr(panel_cache, "SHARE_OF_DISK", 0)
    assert np.array_equal(logits(file), logits(file, maps=False))
    assert not cache_entries("panels")


def test_run_caches_unless_told_not_to_and_needs_no_cache(file, monkeypatch):
    def run(**options):
        return trimtab.run(trimtab.RunOptions(model=file, prompt="the", max_tokens=4, seed=1, **options)).text

    expected = run(no_mmap=True)
    assert not cache_entries("panels")
    assert run() == expected
    assert cache_entries("panels")
    monkeypatch.setenv("TRIMTAB_CACHE", str(file / "below-a-file"))
    assert run() == expected
