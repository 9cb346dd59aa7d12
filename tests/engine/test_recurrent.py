"""A recurrent state cannot be cut back, and yet every way to a token must give the bits of plain decoding."""

import functools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ggufs import IDS, load, rewrite
from trimtab.decider.loading import EngineBackbone
from trimtab.engine.costs import bytes_per_token
from trimtab.engine.decoding import Decoder
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.kv_cache import CHECKPOINTS, UNDOABLE
from trimtab.engine.memory import memory_needed
from trimtab.engine.request import GenerationRequest
from trimtab.engine.sampling import SamplingParams
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.speculative import DraftModel
from trimtab.formats.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer

pytestmark = pytest.mark.xdist_group("architectures")

RECURRENT = pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
engine_of = functools.cache(load)


def plain_states(engine, ids):
    return engine.feed_each({engine.new_cache(): ids})


@RECURRENT
@given(st.integers())
def test_any_feeding_rewinding_and_copying_gives_the_bits_of_a_fresh_run(name, exported, seed):
    engine = engine_of(exported(name))
    draws = random.Random(seed)
    caches = [engine.new_cache(keeps_states=True) for _ in range(3)]
    for _ in range(8):
        runs = {}
        undoable = draws.randint(0, UNDOABLE)
        for cache in draws.sample(caches, draws.randint(1, 3)):
            start = draws.choice(caches).tokens
            wanted = start[: max(0, len(start) - draws.choice([0, 1, 9, 30]))] + draws.choices(
                IDS, k=draws.randint(1, 25)
            )
            runs[cache] = cache.rewind_for(wanted, *caches)
            assert cache.tokens + runs[cache] == wanted
        engine.feed_each(runs, undoable=undoable)
        for cache, run in runs.items():
            assert np.array_equal(cache.states, plain_states(engine, cache.tokens))
            if draws.random() < 0.5:
                cache.checkpoint()
            cache.rewind(len(cache) - draws.randint(0, min(undoable, len(run))))


@RECURRENT
@pytest.mark.parametrize("length", [250, 260, 600])
def test_undoable_tokens_may_straddle_batches(name, length, exported, tmp_path):
    architecture = read_gguf(exported(name)).metadata["general.architecture"]
    engine = load(rewrite(exported(name), tmp_path / "m.gguf", {f"{architecture}.context_length": 700}), threads=2)
    ids = (IDS * 9)[:length]
    other = engine.new_cache()
    engine.feed_each({other: IDS[:9], engine.cache: ids}, undoable=UNDOABLE)
    engine.cache.rewind(length - UNDOABLE)
    assert np.array_equal(engine.feed(IDS[:5]), plain_states(engine, ids[:-UNDOABLE] + IDS[:5])[-5:])


@RECURRENT
def test_a_length_that_the_state_has_passed_needs_a_checkpoint(name, exported):
    engine = load(exported(name))
    engine.feed(IDS[:20], undoable=3)
    engine.cache.checkpoint()
    engine.feed(IDS[20:])
    assert [engine.cache.reusable(IDS[: shared + 1]) for shared in (16, 17, 20, 69)] == [0, 17, 20, 20]
    with pytest.raises(ValueError, match="cannot go back to 21"):
        engine.cache.rewind(21)
    engine.cache.rewind(18)
    assert np.array_equal(engine.feed(IDS[18:]), plain_states(engine, IDS)[18:])


@RECURRENT
@pytest.mark.parametrize("slots", [1, 3])
def test_prompts_reuse_a_shared_start_and_the_turn_before(name, slots, exported):
    file = exported(name)
    system = IDS[:40]
    engine = load(file)
    tokenizer = GgufTokenizer(read_gguf(file))
    scheduler = Scheduler(Decoder(engine), tokenizer, slots, prefill_chunk=25, keeps_states=True)

    def cached(prompt):
        [answer] = scheduler.generate([GenerationRequest(prompt_ids=prompt, max_tokens=20, ignore_eos=True)])
        assert np.array_equal(answer.states, plain_states(engine, prompt + answer.output.token_ids[:-1]))
        return answer.cached_tokens

    questions = [system + [token] * 30 for token in range(300, 304)]
    assert list(map(cached, questions)) == [0, 0, 40, 40]  # the second shows where they part
    assert cached(questions[-1]) == 69
    assert cached(questions[-1][:-5] + IDS) == 65  # as when a template drops how it opened the last answer


def test_a_draft_model_goes_back_over_its_guesses_and_reads_nothing_again(exported):
    engine = load(exported("qwen3_5_text"))
    guesses = DraftModel(engine, 320).propose(IDS, SamplingParams())[1]
    drafted = [next(guesses) for _ in range(9)]
    assert [engine.cache.reusable([*IDS, *drafted[:kept], 319]) for kept in range(9)] == list(range(70, 79))
    assert engine.cache.reusable(IDS[:60]) == 59


def test_a_deciders_questions_share_their_state(exported):
    engine = load(exported("qwen3_5_text"))
    rows = [IDS[:30] + [token] * 20 for token in (5, 6, 7)]
    for row, states in zip(rows, EngineBackbone(engine).states(rows, shared=30), strict=True):
        assert np.array_equal(states, plain_states(engine, row)[30:])


def test_fit_counts_the_state_and_only_the_layers_that_have_keys(exported):
    header = read_gguf(exported("qwen3_5_text"))
    model = GgufModel(header)
    states = 3 * 4 * 8 * 8 * 4  # layers x heads x keys x values x bytes
    position = 3 * 2 * (16 + 32) * 2  # layers x KV heads x (a key and a padded value) x bytes
    assert bytes_per_token(model, 100, "f16") - bytes_per_token(model, 0, "f16") == 100 * position
    before = memory_needed(model, 256, False, "f16"), bytes_per_token(model, 0, "f16")
    model.layers[0] = model.layers[0]._replace(recurrence=model.layers[0].recurrence._replace(heads=8))
    assert bytes_per_token(model, 0, "f16") - before[1] == 2 * states // 3
    assert memory_needed(model, 256, False, "f16") - before[0] >= (1 + CHECKPOINTS) * states // 3
