import shutil
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ggufs import IDS, engine_logits, load, rewrite
from trimtab import InputError
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.types import NATIVE


def test_the_header_equals_the_libraries(exported):
    file = exported("granitemoe", "q4_0")
    ours = read_gguf(file)
    theirs = gguf.GGUFReader(file)
    assert ours.metadata == {key: one.contents() for key, one in theirs.fields.items() if not key.startswith("GGUF.")}
    assert [(one.name, one.shape, one.type, one.start, one.size) for one in ours.tensors.values()] == [
        (one.name, tuple(one.shape[::-1]), one.tensor_type.name, one.data_offset, one.n_bytes) for one in theirs.tensors
    ]


def test_block_sizes_equal_the_libraries():
    for block in NATIVE.values():
        known = gguf.GGMLQuantizationType[block.type]
        assert block[1:] == (known.value, *gguf.GGML_QUANT_SIZES[known])


@given(st.floats(0, 0.9999))
def test_a_truncated_file_is_refused(exported, tmp_path_factory, share):
    content = exported("llama", "q4_0").read_bytes()
    path = tmp_path_factory.mktemp("cut") / "m.gguf"
    path.write_bytes(content[: int(share**3 * (len(content) - 32))])
    with pytest.raises(InputError, match=r"cut short|is not a GGUF"):
        read_gguf(path)


def with_a_byte_changed(file, place, flip, out):
    content = bytearray(file.read_bytes())
    content[place] ^= flip
    out.write_bytes(content)
    return out


@settings(max_examples=200)
@given(st.data(), st.integers(1, 255))
def test_any_damage_to_a_tensors_name_or_shape_is_refused(exported, tmp_path_factory, data, flip):
    file = exported("granitemoe", "q4_0")
    tensor = data.draw(st.sampled_from(list(read_gguf(file).tensors.values())))
    name = struct.pack("<Q", len(tensor.name)) + tensor.name.encode()
    place = file.read_bytes().index(name) + data.draw(st.integers(0, len(name) + 4 + 8 * len(tensor.shape) - 1))
    with pytest.raises(InputError, match=";"):  # it names a cure
        load(with_a_byte_changed(file, place, flip, tmp_path_factory.getbasetemp() / "damaged.gguf"))


@given(st.integers(0, 63), st.integers(1, 63))
def test_damage_to_a_text_that_only_describes_the_file_changes_no_logit(exported, tmp_path_factory, place, flip):
    file = exported("granitemoe", "q4_0")
    start = file.read_bytes().index(read_gguf(file).metadata["trimtab.source_fingerprint"].encode())
    damaged = with_a_byte_changed(file, start + place, flip, tmp_path_factory.mktemp("damaged") / "m.gguf")
    assert np.array_equal(engine_logits(damaged, IDS[:3]), engine_logits(file, IDS[:3]))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba', which is not supported"),
        ({"split.count": 3}, {}, "one of the 3 parts of a split GGUF"),
        ({"llama.block_count": 7}, {}, "blk.6.* is missing"),
        ({"llama.block_count": 5}, {}, "has the tensor 'blk.5"),
        ({"llama.block_count": "six"}, {}, "block_count is six"),
        ({"llama.attention.head_count_kv": 3}, {}, "head_count_kv is 3"),
        ({"llama.rope.dimension_count": 10}, {}, "dimension_count is 10"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.feed_forward_length": [96, 96, 96, 96, 96, 64]}, {}, "feed_forward_length is"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "epsilon is missing"),
        (
            {"tokenizer.ggml.tokens": ["a", "b"]},
            {},
            r"token_embd.weight is \[320, 32\], but its metadata implies \[2, 32\]",
        ),
        ({}, {"blk.0.attn_q.weight": np.zeros((32, 32), np.int32)}, "type I32, which is not read"),
        ({}, {"output_norm.weight": np.zeros(31, np.float32)}, r"output_norm.weight is \[31\]"),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(metadata, tensors, message, exported, tmp_path):
    with pytest.raises(InputError, match=message):
        load(rewrite(exported("llama"), tmp_path / "m.gguf", metadata, tensors))


def test_a_file_needs_no_suffix(exported, tmp_path):
    blob = shutil.copy(exported("llama"), tmp_path / "sha256-0123")
    assert np.array_equal(engine_logits(blob), engine_logits(exported("llama")))
