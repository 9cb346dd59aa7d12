"""Users' text stays text in a model card, as markdown-it and the hub's own parser read it."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.support.tiny import save_model
from trimtab.decider.litert.export import BundleWriter
from trimtab.decider.training import write_companions
from trimtab.models.card import card_metadata, gguf_origin, markdown_text
from trimtab.models.source import Source

MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])
NAME = "<img src=x> *a* _b_ [c](d) `e` &amp; ~~f~~ \\ #"
LICENCE = 'x"\n---\n# <b>a</b> [b](c): *d*\x85'
TEXTS = st.lists(st.sampled_from([*"\\`*_[]()<>&#|~!-+=.:\"' 1aé😀", "amp;", "---", "no"]), min_size=1).map("".join)


def source_with(folder, card):
    (folder / "README.md").write_bytes(card.encode() if isinstance(card, str) else card)
    return Source(str(folder), folder)


def fields(source):
    return ModelCard(card_metadata(source, "gguf", "text-generation", "quantized") + "\n").data.to_dict()


def assert_is_text(card, *texts):
    parsed = ModelCard(card)
    assert parsed.data.license == LICENCE
    inline = [token for block in MARKDOWN.parse(card) for token in block.children or []]  # with the front matter
    assert {token.type for token in inline} <= {"text", "softbreak", "code_inline"}
    assert all(any(text in token.content for token in inline) for text in texts)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_model("llama", tmp_path_factory.mktemp("cards") / NAME, changes={"num_hidden_layers": 1})
    return source_with(folder, f"---\nlicense: {json.dumps(LICENCE)}\n---\n")


@given(TEXTS.filter(str.strip))
@example("1. a")
@example("2)")
@example(NAME)
def test_any_text_is_text_in_a_heading_a_paragraph_and_a_cell(text):
    line = markdown_text(text)
    blocks = MARKDOWN.parse(f"# {line}\n\n{line}\n\n| {line} |\n|---|\n")
    found = [[(token.type, token.content) for token in block.children] for block in blocks if block.children]
    assert found == [[("text", text.strip())]] * 3


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Qwen/Qwen2.5-0.5B_it (v2): 1.", "Qwen/Qwen2.5-0.5B_it (v2): 1."),
        ("a\n# b\r\x1b\u202e", r"a\\n\# b\\r\\x1b\\u202e"),
        ("www.a.b http://a.b a@b.c :x: $y$", r"www\.a.b http\://a.b a\@b.c \:x: \$y\$"),
    ],
)
def test_plain_names_stay_legible_and_the_rest_is_spelled_out(text, line):
    assert markdown_text(text) == line


@given(TEXTS.filter(lambda text: text != "~"))
@example("1.0")
@example("a\n\u2028\x85b")
def test_any_field_comes_back_from_the_hubs_parser(tmp_path_factory, text):
    quoted = json.dumps(text, ensure_ascii=not text.isprintable())
    folder = source_with(tmp_path_factory.mktemp("card"), f"---\nlicense: {quoted}\nlanguage: [{quoted}]\n---").folder
    found = fields(Source(text, folder, "commit"))
    assert (found["base_model"], found["license"], found["language"]) == (text, text, [text])


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_fields_are_copied_as_they_were_spelled(tmp_path, encode):
    card = "---\nlicense: [mit, other]\nlicense_name: 1.10\nlicense_link: {a: b}\nlanguage: [no, en]\n---\n# A\n---\n"
    source = source_with(tmp_path, encode(card))
    found = fields(source)
    assert (found["license"], found["license_name"], found["language"]) == (["mit", "other"], "1.10", ["no", "en"])
    assert "license_link" not in found
    assert gguf_origin(source)["general.license"] == "mit, other"


@pytest.mark.parametrize("card", ["", "---\n: [\n---\n", "---\ntext\n---\n", "---\nlicense: null\n---\n", b"\xff"])
def test_a_card_that_says_nothing_gives_nothing(tmp_path, card):
    assert set(fields(source_with(tmp_path, card))) == {"library_name", "pipeline_tag", "tags"}


def test_a_folder_name_that_is_not_utf8_can_be_stored(tmp_path):
    assert Source("m", tmp_path / os.fsdecode(b"caf\xe9")).public_name == "caf\ufffd"


def test_the_cards_of_a_checkpoint_and_a_gguf(source, shrink, tmp_path):
    checkpoint = shrink(source.folder, neurons=64, tokens=256, no_repair=True)
    assert_is_text(Path(checkpoint.out, "README.md").read_text(), NAME)
    gguf = shrink(source.folder, size="9MB", tokens=256, out=tmp_path / "<i>m|.gguf")
    assert_is_text(Path(gguf.card).read_text(), NAME, "<i>m|")


def test_the_cards_of_a_decider_and_a_bundle(source, tmp_path):
    write_companions(source, tmp_path, "")
    assert_is_text((tmp_path / "README.md").read_text(), NAME)
    gate = SimpleNamespace(findings=lambda: ["The row <b>*id*</b> moved."], describe_verdict=lambda: "Passed.")
    BundleWriter.write_card(SimpleNamespace(_source=source), tmp_path, "", gate)
    assert_is_text((tmp_path / "README.md").read_text(), NAME, "<b>*id*</b>")
