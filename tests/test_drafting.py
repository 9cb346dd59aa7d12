import itertools
import random

import pytest
from ggufs import IDS, load, rewrite
from hypothesis import given
from hypothesis import strategies as st
from test_cli import assert_refused
from test_cli import trimtab as cli
from test_run import chat, run
from test_shortcuts import EVERYTHING, shortcuts_of

from trimtab.engine.decoding import Decoder, Drafts
from trimtab.engine.drafting import LONGEST_DRAFT, STRONGEST, Drafter, Lookup, SmallerModel
from trimtab.engine.sampling import Sampler


class Scripted:
    """In a drafter's place: random lengths of the right answer, with some tokens spoilt."""

    def __init__(self, tokens, seed):
        self.tokens, self.random = tokens, random.Random(seed)

    def draft(self, tokens, sampler, room):
        assert tokens == self.tokens[: len(tokens)]
        ahead = self.tokens[len(tokens) :][: min(room, self.random.randrange(9))]
        return [token if self.random.random() < 0.8 else 7 for token in ahead]

    def learn(self, picked, seconds):
        pass


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
@given(seed=st.integers(0, 999), temperature=st.sampled_from([0, 0.7, 1.5]), lossy=st.booleans())
def test_drafted_output_equals_plain_output(name, exported, seed, temperature, lossy):
    file, prompt = exported(name, "q4_0"), random.Random(seed).choices(IDS[:6], k=12)
    shortcuts, sampler = shortcuts_of(file, **EVERYTHING) if lossy else None, Sampler(temperature, top_k=40, seed=seed)
    engine, counts = load(file, context=50, shortlists=True), Drafts()

    def decode(drafter):
        return list(Decoder(engine, shortcuts, drafter).decode(engine.cache.rewind_for(prompt), sampler, counts))

    plain, smaller = decode(None), SmallerModel(load(exported(name, "q8_0"), context=40), 320)
    assert len(plain) == 39
    assert decode(Scripted(prompt + plain, seed)) == plain
    assert 0 < counts.accepted <= counts.drafted
    assert decode(Drafter(Lookup())) == decode(Drafter(smaller)) == plain


@given(st.lists(st.lists(st.sampled_from([0, 1, 0xD800, (1 << 20) - 1]), min_size=1, max_size=30), max_size=3))
def test_lookup_continues_the_latest_occurrence_of_the_longest_suffix(texts):
    lookup = Lookup()
    for tokens in (text[:stop] for text in texts for stop in range(1, len(text) + 1)):
        ends = range(1, len(tokens))
        matches = [(n, end) for end in ends for n in range(1, end + 1) if tokens[end - n : end] == tokens[-n:]]
        length, end = max(matches, default=(0, len(tokens)))
        evidence, guesses = lookup.propose(tokens, Sampler())
        assert (evidence, list(itertools.islice(guesses, 9))) == (length, (tokens[end:] * 9)[:9])


class Zeros:
    def __init__(self, is_free):
        self.is_free = is_free

    def propose(self, tokens, sampler):
        return STRONGEST, itertools.repeat(0)


def lengths(drafter, acceptance, cost, steps=300):
    """On a made-up clock, where a plain step takes 1 and each token of a batch adds `cost`."""
    draws, found = random.Random(0), []
    for _ in range(steps):
        found.append(len(drafter.draft([0], Sampler(), 99)))
        picked = []
        while len(picked) <= found[-1] and 1 not in picked:
            picked.append(int(draws.random() >= acceptance))
        drafter.learn(picked, 1 + cost * (found[-1] + bool(found[-1])))
    return found


@pytest.mark.parametrize("is_free", [True, False])
def test_draft_length_follows_acceptance_and_cost_down_to_zero_and_back(is_free):
    def usual(acceptance, cost):
        return sorted(lengths(Drafter(Zeros(is_free)), acceptance, cost))[150]

    assert usual(1, 0.3) == LONGEST_DRAFT
    assert usual(0.85, 0.05) > usual(0.85, 0.3) > usual(0.2, 0.3) == usual(1, 1.1) == 0
    drafter = Drafter(Zeros(is_free))
    assert sum(lengths(drafter, 0, 0.5, 1000)) < 60
    assert max(lengths(drafter, 1, 0.3, 2000)[-2:]) == LONGEST_DRAFT


def test_run_and_chat_say_the_same_with_any_draft(exported):
    file, smaller = exported("llama", "q8_0"), exported("llama", "q4_0")
    plain, drafted = run(file, draft="off"), run(file, draft=smaller)
    assert plain.token_ids == drafted.token_ids == run(file).token_ids
    assert drafted.drafted_tokens > plain.drafted_tokens == 0
    assert all(run(file, draft=file, max_tokens=most).accepted_tokens < most for most in range(2, 7))
    first, second = (chat(file, ["a river", "a lamp"], draft=draft, sparsity="30%") for draft in ("off", smaller))
    assert [answer.token_ids for answer in first] == [answer.token_ids for answer in second]


def test_a_bad_draft_gets_one_line(exported, tmp_path):
    file = exported("llama")
    other = rewrite(file, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": list(map(str, range(320)))})
    assert_refused(cli("run", file, "--prompt", "a", "--draft", other), "another vocabulary")
    assert_refused(cli("run", file, "--prompt", "a", "--draft", "absent.gguf"), "--draft takes lookup, off or a model")
