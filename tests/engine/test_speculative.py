import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import assert_refused, run_cli
from tests.support.generation import chat, run
from tests.support.ggufs import IDS, load, rewrite
from tests.support.tunings import EVERYTHING, thresholds_of
from trimtab.engine.decoding import Decoder
from trimtab.engine.request import GenerationRequest
from trimtab.engine.sampling import SamplingParams
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.speculative import LONGEST_DRAFT, STRONGEST, Drafter, DraftModel, PromptLookup
from trimtab.formats.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer


class Scripted:
    """In a drafter's place: random lengths of the right answer, with some tokens spoilt."""

    def __init__(self, tokens, seed):
        self.tokens = tokens
        self.random = random.Random(seed)

    def draft(self, tokens, sampler, room):
        assert tokens == self.tokens[: len(tokens)]
        ahead = self.tokens[len(tokens) :][: min(room, self.random.randrange(9))]
        return [token if self.random.random() < 0.8 else 7 for token in ahead]

    def learn(self, sampled, seconds):
        pass


@pytest.mark.parametrize("name", ["llama", "granitemoe", "lfm2", "qwen3_5_moe_text"])
@pytest.mark.parametrize("is_lossy", [False, True])
def test_drafting_and_batching_change_no_token(name, is_lossy, exported):
    file = exported(name, "q4_0")
    engine = load(file, context=50, shortlists=True)
    tokenizer = GgufTokenizer(read_gguf(file))
    lossy = thresholds_of(file, **EVERYTHING) if is_lossy else None
    smaller = DraftModel(load(exported(name, "q8_0"), context=40), 320)
    requests = [
        GenerationRequest(
            prompt_ids=random.Random(seed).choices(IDS[:6], k=10 + seed),
            sampler=SamplingParams(temperature, top_k=40, seed=seed),
            ignore_eos=True,
        )
        for seed, temperature in enumerate([0, 0.7, 1.5] * 2)
    ]

    def generate(requests, drafter=None, **options):
        return list(Scheduler(Decoder(engine, lossy, drafter), tokenizer, **options).generate(requests))

    def ids(sequences):
        return [sequence.output.token_ids for sequence in sequences]

    plain = ids(generate(requests))
    assert list(map(len, plain)) == [41, 40, 39, 38, 37, 36]
    for seed, (request, expected) in enumerate(zip(requests, plain, strict=True)):
        [drafted] = generate([request], Scripted(request.prompt_ids + expected, seed))
        assert drafted.output.token_ids == expected
        assert 0 < drafted.accepted_tokens <= drafted.drafted_tokens
    assert ids(generate(requests, Drafter(smaller))) == plain
    assert ids(generate(requests, Drafter(PromptLookup()))) == plain
    assert ids(generate(requests, Drafter(PromptLookup()), slots=4, prefill_chunk=5)) == plain


def test_requests_share_batches_with_no_thread_and_a_reader_may_leave(exported):
    file = exported("llama")
    scheduler = Scheduler(Decoder(load(file)), GgufTokenizer(read_gguf(file)), slots=3)
    requests = [GenerationRequest(prompt_ids=IDS[:size], max_tokens=9, ignore_eos=True) for size in range(20, 27)]
    answers = scheduler.generate(requests)
    first = next(answers)
    assert [one.cached_tokens for one in scheduler.running] == [20, 21]
    answers.close()
    assert len(scheduler.step()) == 6
    assert (scheduler.running, scheduler.waiting) == ({}, [])
    assert next(scheduler.generate(requests)).output.token_ids == first.output.token_ids


@given(st.lists(st.lists(st.sampled_from([0, 1, 0xD800, (1 << 20) - 1]), min_size=1, max_size=30), max_size=3))
def test_lookup_continues_the_latest_occurrence_of_the_longest_suffix(texts):
    lookup = PromptLookup()
    for tokens in (text[:stop] for text in texts for stop in range(1, len(text) + 1)):
        ends = range(1, len(tokens))
        matches = [(n, end) for end in ends for n in range(1, end + 1) if tokens[end - n : end] == tokens[-n:]]
        length, end = max(matches, default=(0, len(tokens)))
        evidence, guesses = lookup.propose(tokens, SamplingParams())
        assert (evidence, list(itertools.islice(guesses, 9))) == (length, (tokens[end:] * 9)[:9])


class Zeros:
    def __init__(self, is_free):
        self.is_free = is_free

    def propose(self, tokens, sampler):
        return STRONGEST, itertools.repeat(0)


def lengths(drafter, acceptance, cost, steps=300):
    """On a made-up clock, where a plain step takes 1 and each token of a batch adds `cost`."""
    draws = random.Random(0)
    found = []
    for _ in range(steps):
        found.append(len(drafter.draft([0], SamplingParams(), 99)))
        sampled = []
        while len(sampled) <= found[-1] and 1 not in sampled:
            sampled.append(int(draws.random() >= acceptance))
        drafter.learn(sampled, 1 + cost * (found[-1] + 1) if found[-1] else 1)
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
    file = exported("llama", "q8_0")
    smaller = exported("llama", "q4_0")
    plain = run(file, draft="off")
    drafted = run(file, draft=smaller)
    assert plain.token_ids == drafted.token_ids == run(file).token_ids
    assert drafted.drafted_tokens > plain.drafted_tokens == 0
    assert all(run(file, draft=file, max_tokens=most).accepted_tokens < most for most in range(2, 7))
    first, second = (chat(file, ["a river", "a lamp"], draft=draft, sparsity="30%") for draft in ("off", smaller))
    assert [answer.token_ids for answer in first] == [answer.token_ids for answer in second]


def test_a_bad_draft_gets_one_line(exported, tmp_path):
    file = exported("llama")
    other = rewrite(file, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": list(map(str, range(320)))})
    assert_refused(run_cli("run", file, "--prompt", "a", "--draft", other), "another vocabulary")
    assert_refused(
        run_cli("run", file, "--prompt", "a", "--draft", "absent.gguf"), "--draft takes lookup, off or a model"
    )
