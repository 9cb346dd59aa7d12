import shutil

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ggufs import IDS, engine_logits, load, rewrite
from trimtab import InputError
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.types import NATIVE
from trimtab.text.gguf_tokenizer import GgufTokenizer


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


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(-9000, 1500), st.sampled_from([0, 1, 2, 9, 64, 127, 255])), min_size=1, max_size=3)
)
def test_a_damaged_header_is_refused_or_runs(exported, tmp_path_factory, changes):
    file = exported("granitemoe", "q4_0")
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    content = bytearray(file.read_bytes())
    end = min(one.start for one in read_gguf(file).tensors.values())
    for place, value in changes:
        content[place % end] = value
    path.write_bytes(content)
    try:
        GgufTokenizer(read_gguf(path)).encode_prompt([{"role": "user", "content": "a river"}])
        assert engine_logits(path, IDS[:3]).shape == (3, 320)
    except InputError as refusal:
        assert ";" in str(refusal)  # it names a cure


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
