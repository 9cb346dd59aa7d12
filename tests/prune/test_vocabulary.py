"""`--vocabulary`, against transformers' and llama.cpp's tokenizers."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Regex, decoders
from tokenizers.pre_tokenizers import Split
from transformers import AutoTokenizer

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import engine_logits, error, export, rewrite
from tests.support.tiny import change_json, load_stock, read_json, save_model, sentence, write_lines
from tests.support.tokenizers import SPECIAL, byte_level, sentence_piece, texts
from trimtab.evaluate.trimmed import DROPPED
from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.vocabulary import Vocabulary
from trimtab.layerwise.model import LayerwiseModel
from trimtab.models.source import find_model
from trimtab.text.splitting import GPT2
from trimtab.text.tokenizer import Tokenizer

TEXTS = ["the quiet river carries seven stones", "  naïve café\n\tЖ 漢字 🙂 ", "<|turn|>user\nlamp<|end|>", "x" * 9]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Text that has only a few of the tokenizer's words."""
    rng = random.Random(0)
    records = [{"text": " ".join(rng.choices(["the", "old", "lamp"], k=40))} for _ in range(60)]
    return write_lines(tmp_path_factory.mktemp("narrow") / "texts.jsonl", records)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "deepseek_v4"])
def test_a_checkpoint_keeps_its_tokens_logits_and_spells_any_text(name, model, shrink, narrow):
    folder = model(name)
    result = shrink(folder, data=narrow, vocabulary=280, tokens=256)
    before, after = (AutoTokenizer.from_pretrained(one) for one in (folder, result.out))
    assert len(after) == result.plan.vocabulary.kept == result.vocabulary.kept == 280
    assert [after.decode(after.encode(text)) for text in TEXTS] == TEXTS
    assert after.tokenize(" the old lamp") == before.tokenize(" the old lamp")
    assert len(after.tokenize(TEXTS[0])) > len(before.tokenize(TEXTS[0]))
    assert result.vocabulary.growth == 0 < result.vocabulary.general_growth

    old_ids = before.convert_tokens_to_ids(after.convert_ids_to_tokens(range(280)))
    whole = load_stock(folder)
    small = load_stock(result.out)
    expected = whole(torch.tensor([before.encode("the old lamp")])).logits[..., old_ids]
    torch.testing.assert_close(small(torch.tensor([after.encode("the old lamp")])).logits, expected)
    assert whole.num_parameters() - small.num_parameters() == result.plan.parameters_original - result.plan.parameters


def test_the_gate_charges_for_what_was_dropped_and_respells_what_it_reads(model, shrink, narrow, tmp_path):
    folder = model("llama")
    small = shrink(folder, data=narrow, vocabulary=280, tokens=256).out
    passages = [sentence(random.Random(seed), 12) for seed in range(3)]
    other = write_lines(tmp_path / "other.jsonl", [{"text": text} for text in passages])
    result = trimtab.gate(trimtab.GateOptions(original=folder, candidate=small, data=other))

    before, after = (AutoTokenizer.from_pretrained(one) for one in (folder, small))
    old_ids = before.convert_tokens_to_ids(after.convert_ids_to_tokens(range(280)))
    losses = []
    grown = 0
    for ids in map(before.encode, passages):
        pieces = [after.encode(before.decode([token])) for token in ids]
        p = load_stock(folder)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        own = load_stock(small)(torch.tensor([[one for piece in pieces for one in piece]])).logits[0].log_softmax(-1)
        q = torch.full_like(p, DROPPED)
        q[:, old_ids] = own[np.cumsum(list(map(len, pieces)))[:-1] - 1]
        losses.append((p.exp() * (p - q)).sum(-1))
        grown += len(own) - len(ids)
    assert result.kl == pytest.approx(float(torch.cat(losses).mean()), rel=0.02)
    assert result.vocabulary.growth == pytest.approx(grown / sum(len(before.encode(text)) for text in passages))
    assert grown


def test_a_gguf_has_llama_cpps_ids_and_answers_problems(shrink, tmp_path, llama_cpp):
    folder = save_model("mistral", tmp_path / "model", changes={"num_hidden_layers": 2, "sliding_window": None})
    options = {"vocabulary": "90%", "tokens": 256}
    marking = {"task": "exact", "problems": 2, "max_tokens": 3}
    result = shrink(folder, size="1MB", out=tmp_path / "m.gguf", **options, **marking)
    file = Path(result.out)
    small = shrink(folder, **options).out
    tokenizer = AutoTokenizer.from_pretrained(small)
    assert llama_cpp.ids(file, TEXTS) == [tokenizer.encode(text) for text in TEXTS]
    ids = tokenizer.encode(TEXTS[0])
    assert error(llama_cpp.logits(file, ids), engine_logits(file, ids)) < 0.01
    assert error(engine_logits(file, ids), load_stock(small)(torch.tensor([ids])).logits[0].numpy()) < 0.2
    assert result.task.problems == 2


@pytest.mark.parametrize("target", [{}, {"size": "33KB", "to": "gguf"}])
def test_auto_drops_only_what_the_model_never_predicts(target, shrink, narrow, tmp_path, monkeypatch):
    folder = save_model("llama", tmp_path / "model", changes={"num_hidden_layers": 2})
    assert shrink(folder, data=narrow, vocabulary="auto", tokens=256, dry_run=True, **target).plan.vocabulary is None
    silent = torch.arange(320) >= 290
    load_head = LayerwiseModel.load_head
    monkeypatch.setattr(LayerwiseModel, "load_head", lambda *given: lambda x: load_head(*given)(x) - 50 * silent)
    kept = shrink(folder, data=narrow, vocabulary="auto", tokens=256, dry_run=True, **target).plan.vocabulary
    assert kept is None if target else 290 <= kept.kept < 300


def test_ids_in_the_configs_follow_and_second_copies_go(model, shrink, narrow, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.save_pretrained(folder)
    pad = tokenizer.pad_token_id
    gone = tokenizer.convert_tokens_to_ids("Ġriver")
    changes = {"pad_token_id": pad, "suppress_tokens": [gone, pad], "bad_words_ids": [[5, gone], [5, pad]]}
    change_json(folder, changes, "generation_config.json")
    (folder / "vocab.json").write_text("{}")
    out = shrink(folder, data=narrow, vocabulary=280, tokens=256).out
    assert AutoTokenizer.from_pretrained(out).pad_token_id == 279
    assert [read_json(out, "generation_config.json")[key] for key in changes] == [279, [279], [[5, 279]]]
    assert not Path(out, "vocab.json").exists()


@pytest.mark.parametrize("make", [lambda: byte_level([Split(Regex(GPT2), "isolated")]), lambda: sentence_piece(False)])
def test_any_start_of_any_ranking_spells_any_text_as_llama_cpp_does(make, tmp_path, llama_cpp):
    folder = save_model("llama", tmp_path / "model", changes={"vocab_size": 1000, "num_hidden_layers": 1})
    backend = make()
    backend.add_special_tokens(SPECIAL[:2])
    backend.decoder = decoders.ByteFallback() if backend.model.byte_fallback else decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))
    source = find_model(str(folder))
    given = texts(100)
    vocabulary = Vocabulary(Checkpoint(source))
    whole = export(folder, tmp_path / "whole.gguf")
    for seed, count in enumerate((vocabulary.fewest, vocabulary.fewest + 50, vocabulary.most - 50)):
        kept = sorted(vocabulary.ranked(np.random.default_rng(seed).random(1000))[:count])
        trimmed = replace(source, changed=vocabulary.files(kept, source.config))
        tokenizer = Tokenizer(trimmed)
        keys = vocabulary_keys(trimmed, 1000)
        ids = list(map(tokenizer.encode, given))
        assert len(tokenizer.vocabulary) == count
        assert [
            b"".join(tokenizer.spell(one) or tokenizer.tokens[one].encode() for one in row).decode() for row in ids
        ] == given
        assert llama_cpp.ids(rewrite(whole, tmp_path / f"{count}.gguf", keys), given) == ids


@pytest.mark.parametrize(
    ("amount", "message"), [("10", "bytes and control tokens"), ("999", "only"), ("few", "ambiguous")]
)
def test_a_count_that_cannot_be_is_refused(model, data, tmp_path, amount, message):
    assert_refused(
        run_cli("shrink", model("llama"), "--data", data, "--vocabulary", amount, "--out", tmp_path / "o"), message
    )
