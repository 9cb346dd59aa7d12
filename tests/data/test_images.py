"""Records with images, in the forms that logs and data sets have them."""

import base64
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.seeing import data_url, image_chat, picture
from tests.support.tiny import sentence, write_lines
from trimtab.data.files import DataFormat, read_data
from trimtab.data.groups import grouped
from trimtab.errors import InputError
from trimtab.text.images import as_parts

PICTURE = picture(0)
ENCODED = base64.b64encode(PICTURE).decode()
TEXT = {"type": "text", "text": "What is it?"}
ANSWER = {"role": "assistant", "content": "Noise."}


def chat(part, **more):
    return {"messages": [{"role": "user", "content": [part, TEXT]}, ANSWER], **more}


FORMS = {
    "OpenAI": chat({"type": "image_url", "image_url": {"url": data_url(PICTURE), "detail": "low"}}),
    "Responses": chat({"type": "input_image", "image_url": data_url(PICTURE)}),
    "Anthropic": chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}),
    "transformers": chat({"type": "image", "path": "in/a.png"}),
    "TRL": chat({"type": "image"}, images=["in/a.png"]),
    "Ollama": {"messages": [{"role": "user", "content": "What is it?", "images": [ENCODED]}, ANSWER]},
    "LLaVA": {
        "image": "in/a.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "Noise."}],
    },
    "columns": {"Image": "in/a.png", "question": "What is it?", "answer": "Noise."},
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(PICTURE)
    return tmp_path


def read(path, sees=True):
    return read_data([str(path)], DataFormat(reads_images=sees))[0].records


def check(path):
    [record] = read(path)
    [image] = record.images.values()
    assert as_parts(record.content[0]["content"], record.images) == [{"type": "image"}, TEXT]
    assert image.source in (PICTURE, path.parent / "in/a.png")
    assert (record.reference, record.unread) == ("Noise.", ())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_image_before_the_question(form, folder):
    check(write_lines(folder / "chats.jsonl", [FORMS[form]]))


def test_tables_hold_images_by_path_in_a_chat_or_as_bytes(folder):
    (folder / "a.csv").write_text("image;question;answer\nin\\a.png ;What is it?;Noise.\n")
    cell = json.dumps(FORMS["transformers"]["messages"]).replace('"', '""')
    (folder / "b.csv").write_text(f'messages\n"{cell}"\n')
    row = FORMS["columns"] | {"Image": {"bytes": PICTURE, "path": "elsewhere.png"}}
    pq.write_table(pa.Table.from_pylist([row]), folder / "c.parquet")
    for name in ("a.csv", "b.csv", "c.parquet"):
        check(folder / name)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}, "none is downloaded"),
        ({"type": "input_image", "file_id": "file-1"}, "none is downloaded"),
        ({"type": "image", "path": "in/b.png"}, "'in/b.png' is not a file"),
        ({"type": "image", "path": "in"}, "is not a file"),
        ({"type": "image"}, "does not hold"),
        ({"type": "image_url", "image_url": "data:image/png;base64,abc"}, "not valid base64"),
    ],
)
def test_an_image_that_is_not_there_is_refused(part, cause, folder):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read(write_lines(folder / "chats.jsonl", [chat(part)]))


def test_for_a_blind_model_a_part_is_refused_and_a_column_is_not_read(folder):
    with pytest.raises(InputError, match="only text is read"):
        read(write_lines(folder / "parts.jsonl", [FORMS["OpenAI"]]), sees=False)
    path = write_lines(folder / "columns.jsonl", [FORMS["columns"]])
    [blind] = read(path, sees=False)
    assert (blind.images, blind.unread) == ({}, ("image",))
    assert read(path)[0].is_in({blind.key})


def test_records_are_grouped_by_an_image_of_their_own_and_not_by_a_common_question(folder):
    question = "Which shape is drawn in this picture, and in what colour? Answer in a few words."
    chats = [image_chat([picture(99), picture(seed)], question, f"Number {seed}.") for seed in range(30)]
    chats += [image_chat([picture(seed)], sentence(random.Random(seed), 15), "Another.") for seed in range(10)]
    assert len({record.group for record in grouped(read(write_lines(folder / "chats.jsonl", chats)))}) == 30


def test_text_that_only_looks_like_an_image_reads_as_for_a_blind_model(folder):
    arguments = {"type": "image", "content": [{"type": "image", "query": "cats"}]}
    call = {"type": "function", "function": {"name": "search", "arguments": arguments}}
    chats = [
        {"messages": [{"role": "user", "content": "Cats?"}, {"role": "assistant", "tool_calls": [call]}]},
        {"type": "image", "question": "What is <image> in HTML?", "answer": "A tag."},
    ]
    path = write_lines(folder / "chats.jsonl", chats)
    assert read(path) == read(path, sees=False)


def test_a_column_of_files_that_are_not_there_says_so(folder, capsys):
    [record] = read(write_lines(folder / "chats.jsonl", [FORMS["columns"] | {"Image": "a.png"}]))
    assert not record.images
    assert "names no file here" in capsys.readouterr().err
