import shutil
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.saes import tagged
from tests.support.tiny import TEMPLATE, write_lines
from trimtab import InputError
from trimtab.data.files import each_record
from trimtab.data.rows import RowMaker
from trimtab.models.source import find_model
from trimtab.sae.examples import ROLES, SPLITS, survey
from trimtab.sae.tags import without_tags
from trimtab.text.tokenizer import Tokenizer


@pytest.fixture
def examples(model, tmp_path):
    def read(records, topics=(), template=TEMPLATE, seed=0):
        shutil.copytree(model("llama"), tmp_path / "m", dirs_exist_ok=True)
        (tmp_path / "m/chat_template.jinja").write_text(template)
        tokenizer = Tokenizer(find_model(str(tmp_path / "m")))
        data = write_lines(tmp_path / "d.jsonl", records)
        return survey(partial(each_record, [str(data)]), tokenizer, RowMaker(tokenizer, 256, 320), topics, seed)

    return read


def spelled(found, name, value):
    [example] = found
    pairs = zip(example.ids, getattr(example, name), strict=True)
    return found.tokenizer.decode([token for token, own in pairs if own == value])


@given(st.lists(st.tuples(st.sampled_from([-1, 0, 1]), st.text("<>/xé \n", max_size=6))))
def test_tags_come_off_whatever_stands_between_them(pieces):
    text = "".join(one if n < 0 else f"<{'ab'[n]}>{one}</{'ab'[n]}>" for n, one in pieces)
    assert without_tags(text, ["a", "b"]) == ("".join(one for _, one in pieces), [n for n, one in pieces for _ in one])


@pytest.mark.parametrize("content", ["m.content", "m.content | trim", "m.content.split('</think>')[-1].lstrip()"])
def test_labels_and_roles_survive_the_template(content, examples):
    # The user's words are the template's too, and hold a special token and characters of several bytes.
    prompt = "  <a>user</a> <|turn|> 1<2 <br> <a>é🙂</a> "
    response = "<think>\nold\n</think>\n\n<b>stone <a>lamp</a>.</b>"
    template = "{# </think> #}" + TEMPLATE.replace("m.content", content)
    found = examples([{"prompt": prompt, "response": response}], template=template)
    assert found.topics == ["a", "b"]
    assert [spelled(found, "labels", n).replace(" ", "") for n in (0, 1)] == ["useré🙂lamp", "stone."]
    assert spelled(found, "roles", ROLES.index("user")).strip() == "user <|turn|> 1<2 <br> é🙂"
    assert spelled(found, "roles", 0).split() == ["<|turn|>user", *spelled(found, "roles", 0).split()[1:-1], "<|end|>"]


def test_a_record_longer_than_the_context_has_each_token_once(examples):
    [example] = examples([{"text": "<a>the old river</a> finds " * 200}])
    assert len(example.rows) > 2
    assert [token for row in example.rows for token, own in zip(row.ids, row.scored, strict=True) if own] == example.ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("one\n<a>two", r"d.jsonl, line 2 \(record 2\): in its assistant turn, <a> on line 2 is never closed"),
        ("</a>", "closes nothing"),
        ("<a><b></a></b>", "while <b> is open"),
    ],
)
def test_unbalanced_tags_name_their_place(text, message, examples):
    with pytest.raises(InputError, match=message):
        examples([{"text": "<a>x</a>"}, {"prompt": "a", "response": text}], ["a", "b"])


def test_splits_are_the_records_own_and_else_seeded(examples):
    def splits(names, seed=0):
        records = [record | {"split": name} for record, name in zip(tagged(len(names)), names, strict=True)]
        return [SPLITS[one.split] for one in examples(records, seed=seed)]

    assert splits(["Train", "dev", "test"] * 20) == ["train", "validation", "test"] * 20
    assert set(splits(["train"] * 60)) == {"train", "validation"}
    drawn = splits([None] * 60)
    assert set(drawn) == set(SPLITS)
    assert splits([None] * 60) == drawn != splits([None] * 60, seed=1)
    with pytest.raises(InputError, match="line 1: the split 'maybe'"):
        splits(["maybe"])
