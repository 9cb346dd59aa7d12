"""Held out means unseen: what would give a record away stays in its split."""

import random
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny import write_lines
from trimtab import InputError
from trimtab.data.files import Dataset, read_data
from trimtab.data.near_duplicates import shingles_of, similar_pairs
from trimtab.data.records import Record
from trimtab.data.splits import distinct, for_gate, groups_of, set_aside, split_records, without_seen


def words(count, seed):
    rng = random.Random(f"{count} {seed}")
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(count))


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def fresh(count, start=0):
    return [chat(words(12, number), words(5, number)) for number in range(start, start + count)]


@pytest.fixture
def read(tmp_path):
    return lambda lines, name="data.jsonl": read_data([str(write_lines(tmp_path / name, lines))])


def families(make, count, members):
    return [make(family, member) | {"domain": str(family)} for family in range(count) for member in range(members)]


def with_typos(text, seed):
    changed = text.split()
    for place in random.Random(seed).sample(range(len(changed)), 2):
        changed[place] = words(1, f"{seed} {place}")
    return " ".join(changed)


def conversation(family, turns):
    return [words(8, f"{family} {turn}") + " " + words(4 * (turn % 2), family) for turn in range(turns)]


SYSTEM = words(300, "system")
GIVEAWAYS = {
    "copies with an id": (lambda f, m: chat(f"{words(40, f)} [request {f}{m}]", words(60, f)), 8, 25),
    "the same, unanswered": (lambda f, m: chat(f"[request {f}{m}] {words(30, f)}"), 8, 25),
    "the same, short": (lambda f, m: chat(f"[{f}:{m}] {words(4, f)}", words(1, f)), 8, 25),
    "one record throughout": (lambda f, m: chat(f"{words(40, f)} [request {m}]", words(60, f)), 1, 50),
    "copies with typos": (lambda f, m: chat(with_typos(words(60, f), m), words(60, f)), 8, 25),
    "edited texts": (lambda f, m: {"text": with_typos(words(200, f), m)}, 30, 3),
    "three answers": (lambda f, m: chat(words(9, f), words(9, f"{f} {m}")), 100, 3),
    "spaces and case": (lambda f, m: chat([str.upper, str.lower][m % 2](words(2, f)) + " " * m, str(m)), 50, 3),
    "an id in the system prompt": (lambda f, m: chat(words(3, f), str(m), system=f"{SYSTEM} req-{f}x{m}"), 20, 15),
    "growing conversations": (lambda f, m: chat(*conversation(f, 2 * m + 2), system=SYSTEM), 10, 20),
    "after a greeting": (lambda f, m: chat("hi", "hello", *conversation(f, 2 * m + 2)), 40, 4),
    "a sliding window": (lambda f, m: chat(*conversation(f, 2 * m + 4)[-4:]), 20, 6),
    "a customer in the system prompt": (lambda f, m: chat(words(40, f), str(m), system=words(9, f"{f} {m}")), 30, 11),
    "after a starter": (lambda f, m: chat(words(5, f % 4), *conversation(f, 2 * m + 1)), 60, 3),
    "many a yes": (
        lambda f, m: chat(*("yes" if n % 4 == 2 else t for n, t in enumerate(conversation(f, 2 * m + 2)))),
        12,
        25,
    ),
    "a short window": (lambda f, m: chat(*[words(6, f"{f} {turn}") for turn in range(2 * m, 2 * m + 4)]), 20, 6),
    "context in the last turn": (
        lambda f, m: chat(*conversation(f, 2 * m), words(90, f"{f} {m}"), conversation(f, 2 * m + 2)[-1]),
        12,
        15,
    ),
    "history as one text": (lambda f, m: {"text": " ".join(conversation(f, 2 * m + 2))}, 12, 15),
    "without spaces": (lambda f, m: chat("".join(chr(0x4E00 + 50 * f + n) for n in range(50)) + "甲乙丙"[m]), 20, 3),
}
TEMPLATES = {
    "a system prompt": lambda n: chat(words(4, n), "yes", system=SYSTEM),
    "three system prompts": lambda n: chat(words(4, n), "yes", system=words(300, n % 3)),
    "an instruction": lambda n: chat(f"{SYSTEM} {words(1, n)}", "yes"),
    "three instructions": lambda n: chat(f"{words(300, n % 3)} {words(8, n)}", "yes"),
    "worked examples": lambda n: chat(*conversation("shots", 6), words(5, n), "yes"),
    "a document in the system prompt": lambda n: chat("Sum it up.", words(5, n), system=words(80, n)),
    "sums": lambda n: chat(f"What is {n} plus {n % 7}?", str(n + n % 7)),
    "a canned closing": lambda n: chat(words(10, n), words(9, n), "Thanks!", words(30, "canned")),
    "three forms of numbers": lambda n: chat(f"{words(100, n % 3)} {n}", str(n)) if n > 5 else chat(words(9, n)),
    "a fixed result": lambda n: chat(f"Where is order {n}?", f"Seeking {n}", "ok", "It is on its way."),
    "a canned answer": lambda n: chat(words(10, n), words(50, "canned")),
}


@pytest.mark.parametrize("kind", GIVEAWAYS)
def test_records_that_give_each_other_away_are_one_group(read, kind):
    make, count, members = GIVEAWAYS[kind]
    splits = split_records(read(families(make, count, members)))
    placed = {(record.domain, record.group, name) for name, part in splits._asdict().items() for record in part}
    assert len(placed) == len({group for _, group, _ in placed}) == count
    assert sum(map(len, splits)) == count * members


@pytest.mark.parametrize("count", [6, 120])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_template_makes_no_group(read, kind, count):
    assert len(groups_of(distinct(read([TEMPLATES[kind](number) for number in range(count)])))) == count


def test_the_shares_are_seven_one_and_two_and_an_added_record_moves_no_other(read):
    before = split_records(read(fresh(1000)))
    assert [len(part) for part in before] == pytest.approx([700, 100, 200], abs=35)
    for added in fresh(1, 5000)[0], chat(words(12, 3), "again"), chat(words(12, 3), words(5, 3), "more", "yes"):
        after = split_records(read([added, *fresh(1000)]))
        assert all(
            {record.key for record in then} <= {record.key for record in now}
            for then, now in zip(before, after, strict=True)
        )


@pytest.mark.parametrize(("count", "held_out"), [(5, 2), (12, 4), (24, 8), (30, 8)])
def test_few_records_still_fill_each_split(read, count, held_out):
    for start in range(0, 500, 50):
        splits = split_records(read(fresh(count, start)))
        assert len(splits.test) >= held_out
        assert splits.train and splits.validation


@given(st.lists(st.text("ab ", max_size=9)), st.lists(st.text("ab", max_size=5), max_size=5), st.randoms())
def test_splits_share_no_group_and_ignore_order(texts, held, rng):
    def split(texts):
        data, holdout = (
            [Dataset("d", [Record(text, "d", "") for text in part], len(part))] if part else []
            for part in (texts, held)
        )
        return split_records(data, holdout)

    splits = split(texts)
    assert sum(len(groups_of(part)) for part in splits) == len(groups_of(record for part in splits for record in part))
    assert set(held) <= {record.content for record in splits.test}
    assert held or sum(map(len, splits)) == len(set(texts))
    assert split(rng.sample(texts, len(texts))) == splits
    smaller, judged = set_aside(splits)
    assert not groups_of(smaller.train) & groups_of(smaller.validation + judged)


def test_a_group_that_is_most_of_the_data_is_never_held_out(read):
    for seed in range(15):
        assert (
            len(split_records(read([chat(words(9, f"big {seed}"), str(n)) for n in range(60)] + fresh(24))).train) > 60
        )


def test_a_split_field_is_obeyed(read):
    names = ["Test"] * 100 + ["train_sft"] * 80 + ["dev"] * 20
    datasets = read([line | {"split": name} for line, name in zip(fresh(200), names, strict=True)])
    splits = split_records(datasets)
    assert [[record.split for record in part] for part in splits] == [["train_sft"] * 80, ["dev"] * 20, ["Test"] * 100]
    assert for_gate(datasets) == splits.test
    assert len(split_records(read([line | {"split": "train"} for line in fresh(24)])).test) >= 8
    with pytest.raises(InputError, match="line 1: the split 'maybe' is unknown"):
        split_records(read([fresh(1)[0] | {"split": "maybe"}]))


def test_nothing_held_out_by_name_or_by_file_has_its_like_in_training(read, capsys):
    twin = chat(words(12, 0) + " ", "another answer")
    splits = split_records(read(fresh(30)), read([twin, *fresh(5, 100)], "held.jsonl"))
    assert (len(splits.train) + len(splits.validation), len(splits.test)) == (29, 6)
    named = [line | {"split": "train"} for line in fresh(30)] + [
        line | {"split": "test"} for line in (twin, *fresh(5, 100))
    ]
    splits = split_records(read(named))
    assert (len(splits.train) + len(splits.validation), len(splits.test)) == (30, 5)
    assert capsys.readouterr().err.count("Leaving out 1 records that repeat") == 2


def test_long_runs_of_a_document_stay_together(tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(words(250, number) for number in range(400)))
    splits = split_records(read_data([str(tmp_path / "book.txt")]))
    placed = sorted((record.passage, name) for name, part in splits._asdict().items() for record in part)
    assert all(len({name for _, name in placed[first : first + 16]}) == 1 for first in range(0, 400, 16))
    assert len(groups_of(splits.test)) >= 8


def test_a_group_is_seen_if_any_of_it_was(read):
    records = distinct(read([*fresh(10), chat(words(12, 0), "again")]))
    again = next(record for record in records if record.reference == "again")
    assert len(without_seen(records, {again.key})) == 9
    assert len(without_seen(distinct(read(fresh(10))), {again.group})) == 9


@given(st.integers(0, 10**6), st.integers(0, 12))
def test_pairs_are_those_of_the_exact_jaccard_similarity(seed, changed):
    first = words(60, seed).split()
    second = first[: 60 - 2 * changed] + words(2 * changed, seed).split()
    runs = [set(zip(text, text[1:], text[2:], strict=False)) for text in (first, second)]
    is_similar = len(runs[0] & runs[1]) / len(runs[0] | runs[1]) >= 0.7
    sets = [shingles_of(first), np.empty(0, np.uint64), shingles_of(second)]
    assert list(similar_pairs(sets, 0.7)) == [(2, 0)] * is_similar
