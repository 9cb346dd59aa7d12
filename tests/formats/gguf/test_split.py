"""A GGUF that llama.cpp has split is the same model."""

import hashlib
import shutil

import gguf
import pytest

from tests.support.ggufs import split, tensors_of
from trimtab import InputError
from trimtab.formats.gguf.copy import copy_with_text
from trimtab.formats.gguf.header import read_gguf


@pytest.fixture(scope="module", params=[(), ("--no-tensor-first-split",)])
def whole_and_parts(request, exported, tmp_path_factory):
    whole = exported("granitemoe", "q4_0")
    return whole, split(whole, tmp_path_factory.mktemp("split"), *request.param)


def test_any_part_opens_them_all(whole_and_parts):
    whole, parts = whole_and_parts
    file = read_gguf(parts[0])
    content = b"".join(part.read_bytes() for part in parts)
    assert len(parts) > 2 and read_gguf(parts[-1]) == file
    assert {name: one.path.read_bytes()[one.start :][: one.size] for name, one in file.tensors.items()} == {
        name: one.data.tobytes() for name, one in tensors_of(whole).items()
    }
    assert (file.size, file.sha256()) == (len(content), hashlib.sha256(content).hexdigest())
    assert 0 <= file.size - sum(size for size, _ in file.bytes_by_part().values()) < 32 * len(file.tensors)


def test_a_copy_joins_the_parts(whole_and_parts, tmp_path):
    whole, parts = whole_and_parts
    copy_with_text(read_gguf(whole), "a.key", "text", tmp_path / "copied")
    copy_with_text(read_gguf(parts[0]), "a.key", "text", tmp_path / "joined")
    assert (tmp_path / "joined").read_bytes() == (tmp_path / "copied").read_bytes()
    assert gguf.GGUFReader(tmp_path / "joined").fields["a.key"].contents() == "text"


def test_parts_that_do_not_belong_together_are_refused(exported, tmp_path):
    first, second, third, *_ = split(exported("llama"), tmp_path)
    with pytest.raises(InputError, match="keep them in one folder, named like"):
        read_gguf(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.write_bytes(second.read_bytes().replace(b"blk.3.", b"blk.0."))
    with pytest.raises(InputError, match="not from one split"):
        read_gguf(first)
    shutil.copy(third, second)
    with pytest.raises(InputError, match="it is not part 2 of 3"):
        read_gguf(first)
    second.unlink()
    with pytest.raises(InputError, match=f"split GGUF, and needs all.*{second.name}"):
        read_gguf(first)
