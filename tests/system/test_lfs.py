import pytest

from trimtab import InputError
from trimtab.data.files import read_data
from trimtab.decider.files import read_requests
from trimtab.decider.head import Head
from trimtab.decider.kev import _read as read_kev
from trimtab.formats.gguf.header import read_gguf
from trimtab.models.source import Source, find_model
from trimtab.pipeline.reap import open_observations
from trimtab.sae.formats import SaeFile
from trimtab.text.tokenizer import Tokenizer

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
READERS = {
    **dict.fromkeys(("a.txt", "a.jsonl.gz", "a.csv", "a.parquet"), lambda path: read_data([str(path)])),
    "a.json": lambda path: read_data([str(path.parent)]),
    "requests.jsonl": lambda path: read_requests([str(path)]),
    **dict.fromkeys(("tokenizer.json", "tokenizer.model"), lambda path: Tokenizer(Source("model", path.parent))),
    **dict.fromkeys(
        ("model.safetensors", "model.safetensors.index.json"), lambda path: Source("", path.parent).headers
    ),
    **dict.fromkeys(("sae.safetensors", "params.npz"), lambda path: SaeFile("", path, None)._read()),
    "model.gguf": read_gguf,
    "head.safetensors": Head.read,
    "head.pt": read_kev,
    "observations.pt": lambda path: open_observations(path, None),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", READERS)
def test_a_pointer_in_place_of_any_file_says_to_pull(tmp_path, name, newline):
    (tmp_path / name).write_text(POINTER, newline=newline)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*`git lfs pull`"):
        READERS[name](tmp_path / name)


def test_a_pointer_in_place_of_an_adapter_says_to_pull(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text('{"model_type": "llama"}')
    config = '{"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": "base"}'
    (tmp_path / "adapter_config.json").write_text(config)
    (tmp_path / "adapter_model.safetensors").write_text(POINTER)
    with pytest.raises(InputError, match=r"adapter_model\.safetensors is a Git LFS pointer"):
        find_model(str(tmp_path))


def test_text_about_pointers_is_text(tmp_path):
    (tmp_path / "a.md").write_text(f"A pointer looks like this:\n{POINTER}")
    assert read_data([str(tmp_path)])[0].records[0].content.endswith(POINTER)
