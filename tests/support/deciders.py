"""Tiny deciders, requests for them, and the arithmetic of Kev's head written out."""

import random
import shutil

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.tiny import WORDS, load_stock, read_json, sentence
from trimtab.decider.head import Head, choose_delimiters
from trimtab.models.source import find_model
from trimtab.text.tokenizer import Tokenizer

THINGS = ("river", "stone", "lamp")


def requests(count, seed=0, words=(1, 4)):
    """Each state ends with one of three things, which the questions ask about."""
    rng = random.Random(seed)
    made = []
    for _ in range(count):
        thing = rng.choice(THINGS)
        state = " ".join([*rng.choices(sorted({*WORDS} - {*THINGS}), k=rng.randint(*words)), thing])
        questions = {
            "which": {"type": "choice", "instructions": "finds", "criteria": dict.fromkeys(THINGS), "label": thing},
            "wet": {"type": "noul", "instructions": "river", "label": thing == "river"},
        }
        made.append({"state": state, "questions": questions})
    return made


def every_kind():
    return {
        "state": {"note": sentence(random.Random(1), 9), "items": [1, {"old": True}]},
        "questions": {
            "a": {"type": "noul", "instructions": "quiet", "criteria": {"true": "a lamp"}},
            "b": {"type": "choice", "criteria": {"river": "old", "stone": None}},
            "c": {"type": "score", "instructions": "counts", "criteria": ["under", "near", "seven"]},
        },
    }


def random_head(hidden=32):
    draw = torch.Generator().manual_seed(0)
    shapes = {"q.weight": (16, hidden), "q.bias": (16,), "k.weight": (16, hidden), "k.bias": (16,)}
    return {name: 0.2 * torch.randn(shape, generator=draw) for name, shape in shapes.items()}


def with_head(model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<spare{number}>" for number in range(5)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    settings = choose_delimiters(Tokenizer(find_model(str(folder))), 320).model_copy(update={"temperature": 1.5})
    Head.of("", {name: one.numpy() for name, one in random_head().items()}, settings).write(folder)
    return folder


def stock_probabilities(decoder, head, temperature, row):
    states = decoder(input_ids=torch.tensor([row["ids"]])).last_hidden_state[0]
    query = head["q.weight"] @ states[row["decide"]] + head["q.bias"]
    keys = states[row["opts"]] @ head["k.weight"].T + head["k.bias"]
    return (keys @ query / len(query) ** 0.5 / temperature).softmax(0).tolist()


def stock_row(folder, delimiters, state, instructions, options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    start, question, opening, closing, decide = delimiters
    state, instructions, *options = tokenizer([state, instructions, *options], add_special_tokens=False).input_ids
    ids = [start, *state, question, *instructions]
    opts = []
    for option in options:
        ids += [opening, *option, closing]
        opts.append(len(ids) - 1)
    return {"ids": [*ids, decide], "decide": len(ids), "opts": opts}


def stock_answer(folder, *texts):
    settings = read_json(folder, "head.json")
    row = stock_row(folder, settings["delimiter_token_ids"].values(), *texts)
    head = load_file(folder / "head.safetensors")
    return stock_probabilities(load_stock(folder).get_decoder(), head, settings["temperature"], row)
