import functools
import itertools
import math
import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import trimtab
from tests.support.tiny import chats, load_stock, save_model, write_lines
from trimtab.pipeline.limit import Judgement, smallest_size
from trimtab.pipeline.search import Search, largest_within
from trimtab.pipeline.sizes import SizedTensor, SizeModel
from trimtab.prune.losses import PruningLosses
from trimtab.prune.plan import Shape, largest, smallest
from trimtab.quantize.allocation import TypeOption
from trimtab.values import bytes_of, count_of

CHOICES = {"layers": range(20, 31), "experts": range(2, 17), "neurons": range(32, 1537, 32)}
DENSE = CHOICES | {"experts": [1]}


def count(shape):
    return shape.layers * (500 + shape.experts * shape.neurons)


def loss_with(layers, experts, neurons):
    return lambda shape: (
        layers * (1 - shape.layers / 30) ** 2
        + experts * max(0, 1 - shape.experts / 16) ** 2 * (shape.experts > 1)
        + neurons * (1 - shape.neurons / 1536) ** 2
    )


@functools.cache
def sizes_of(full):
    """Sizes that are `count`'s."""
    tensors = [SizedTensor(f"{layer}.rest", (500,), layer) for layer in range(full.layers)]
    tensors += [SizedTensor(f"{layer}.mlp", full[1:], layer, 0, 1) for layer in range(full.layers)]
    space = SimpleNamespace(full=full, removable=range(full.layers))
    return SizeModel(tensors, space, lambda _, shape: (TypeOption("unchanged", math.prod(shape), 0),))


def search_of(measure, choices=CHOICES, priors=None):
    """By default the priors have another slope and another bend than the truth."""
    full = largest(choices)
    bent = {axis: {n: (1 - n / most) ** 1.6 for n in range(1, most + 1)} for axis, most in full._asdict().items()}
    return Search(choices, sizes_of(full), PruningLosses(full, priors or bent, measure, 4), {1: 0}, None)


@given(st.floats(0.3, 0.9), *[st.floats(0.3, 3)] * 3)
def test_the_search_stays_in_budget_and_within_its_trials(share, layers, experts, neurons):
    budget = int(share * count(largest(CHOICES)))
    loss = loss_with(layers, experts, neurons)
    tried = []
    found = search_of(lambda shape: tried.append(shape) or loss(shape)).best(budget).shape
    assert count(found) <= budget
    assert found.neurons % 32 == 0
    assert len(set(tried)) == len(tried) <= 4


def test_the_search_comes_near_the_best_mix_though_the_priors_are_up_to_ten_times_off():
    ratios = {}
    for share, *slopes in itertools.product((0.3, 0.6, 0.75, 0.9), *[(0.3, 1, 2)] * 3):
        budget = int(share * count(largest(CHOICES)))
        loss = loss_with(*slopes)
        found = search_of(loss).best(budget).shape
        ratios[share, *slopes] = loss(found) / min(map(loss, largest_within(CHOICES, count, budget)))
    assert statistics.mean(ratios.values()) < 1.07
    assert max(ratios.values()) < 1.6
    assert ratios[0.75, 2, 1, 1] < 1.1  # the experts look too dear to try, and are not


@pytest.mark.parametrize("trials", [1, 2, 4])
def test_where_the_whole_model_fits_no_count_is_chosen_on_a_trial_far_from_it(trials):
    """The prior is far too steep, so one trial of a deep cut makes every mild one look free."""
    choices = {"layers": [30], "experts": range(2, 17), "neurons": [1536]}
    full = largest(choices)
    tensors = [SizedTensor("mlp", full[1:], 0, 0, 1)]

    def types(_, shape):
        return tuple(TypeOption(str(bits), bits * math.prod(shape), 4.0**-bits) for bits in range(1, 9))

    def loss(shape):
        return 0.3 * (1 - shape.experts / 16) ** 0.8

    priors = {"experts": {n: 3 * (1 - n / 16) ** 3 for n in range(1, 17)}}
    pruning = PruningLosses(full, priors, loss, trials)
    pruning.run_trials(lambda: full._replace(experts=4), ["experts"], doubted=[])
    sizes = SizeModel(tensors, SimpleNamespace(full=full, removable=[]), types)
    found = Search(choices, sizes, pruning, {1: 0}, {"mlp": 1}).best(2 * 16 * 1536)
    assert found.shape == full


@pytest.mark.parametrize("axis", ["layers", "experts"])
@pytest.mark.parametrize("step", [1, 2, 4])
def test_no_shape_on_the_frontier_could_grow_where_counts_come_in_groups(axis, step):
    choices = {"layers": [8], "experts": [8], "neurons": [32, 64]} | {axis: range(4, 17, step)}
    budget = 8 * 8 * 64
    shapes = largest_within(choices, math.prod, budget)
    assert [(getattr(shape, axis), shape.neurons) for shape in shapes] == [(8, 64), (16, 32)]


@pytest.mark.parametrize(("slope", "width"), [(1e-6, 1024), (1e-2, 1056)])
def test_a_width_rounds_to_256_only_where_that_costs_little_and_one_shape_needs_no_trial(slope, width):
    priors = {"neurons": {n: 1 + slope * (1536 - n) ** 3 / 1e3 for n in range(1, 1537)}}
    search = search_of(pytest.fail, DENSE | {"layers": [30]}, priors)
    assert search.best(count(Shape(30, 1, 1056))).shape.neurons == width


@pytest.mark.parametrize(("slope", "is_gguf", "experts"), [(0.01, True, 8), (0.1, True, 9), (0.01, False, 9)])
def test_a_gguf_keeps_as_many_experts_as_llama_cpp_routes_fastest_where_that_costs_little(slope, is_gguf, experts):
    choices = {"layers": [1], "experts": range(2, 17), "neurons": [1536]}
    full = largest(choices)
    priors = {"experts": {n: 1 + slope * (16 - n) for n in range(1, 16)} | {16: 0}}
    pruning = PruningLosses(full, priors, pytest.fail, 0)
    search = Search(choices, sizes_of(full), pruning, {1: 0}, {} if is_gguf else None)
    assert search.estimate(count(Shape(1, 9, 1536))).shape.experts == experts


@pytest.mark.parametrize(("full", "share", "width"), [(1536, "80%", 1216), (12288, "80%", 9728), (96, "20%", 19)])
def test_a_share_of_neurons_is_a_multiple_of_the_block_size(shrink, tmp_path, full, share, width):
    folder = save_model("llama", tmp_path / "source", changes={"intermediate_size": full, "num_hidden_layers": 1})
    assert shrink(folder, neurons=share, dry_run=True).plan.neurons.kept == width


def test_a_count_of_neurons_is_obeyed_with_a_warning(model, shrink, capsys):
    assert shrink(model("llama"), neurons=50, dry_run=True).plan.neurons.kept == 50
    assert "no multiple of 32" in capsys.readouterr().err


@given(st.floats(0, 2))
def test_the_smallest_shape_within_a_limit_is_within_it(limit):
    loss = loss_with(3, 0, 1)
    search = search_of(loss, DENSE)
    shapes = {}

    def judge(size):
        shapes[size] = search.best(size).shape
        return Judgement.of((0, loss(shapes[size])), limit, True) if loss(shapes[size]) else Judgement(True, None)

    found = shapes[smallest_size(search.size_for, judge, limit, attempts=4)]
    assert loss(found) <= limit
    assert found == smallest(DENSE) or loss(found) > 0.6 * limit - 0.002


def shallow(name, folder):
    """A search cuts and repairs many times, and its cost grows with the depth."""
    return save_model(name, folder / "source", changes={"num_hidden_layers": 3})


@pytest.mark.parametrize("name", ["llama", "qwen3_moe-mixed"])
def test_keep_is_a_ceiling_that_is_nearly_reached(shrink, tmp_path, name):
    source = shallow(name, tmp_path)
    result = shrink(source, keep="85%", tokens=256)
    assert 0.72 < load_stock(result.out).num_parameters() / load_stock(source).num_parameters() <= 0.85
    assert result.plan.neurons.kept % 32 == 0
    assert 0 < len(result.plan.trials) <= 4


def test_size_bounds_the_files_and_a_named_axis_stays_as_named(model, shrink):
    result = shrink(model("granitemoe"), size="1MB", layers=6, no_repair=True, tokens=256)
    assert 700_000 < Path(result.out, "model.safetensors").stat().st_size <= 1_000_000
    assert result.plan.layers.kept == 6


def test_max_kl_alone_cuts_more_when_it_is_looser(shrink, tmp_path):
    source = shallow("llama", tmp_path)
    tight, loose = (shrink(source, max_kl=limit, no_repair=True) for limit in (0.08, 10))
    assert tight.passed
    assert loose.passed
    assert loose.parameters_kept < tight.parameters_kept


def test_the_gates_rows_have_no_say_in_the_model(shrink, tmp_path):
    source = shallow("llama", tmp_path)
    holdouts = [write_lines(tmp_path / f"{seed}.jsonl", chats(30, seed)) for seed in (1, 2)]
    first, second = (shrink(source, keep="80%", tokens=256, holdout=holdout) for holdout in holdouts)
    assert first.kl != second.kl
    assert Path(first.out, "model.safetensors").read_bytes() == Path(second.out, "model.safetensors").read_bytes()


@pytest.mark.parametrize("score", ["measured", "block-influence"])
def test_idle_layers_go_first_unless_they_are_protected(model, shrink, tmp_path, score):
    source = shutil.copytree(model("llama"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    for index, factor in ((3, 1e-2), (5, 0)):
        tensors[f"model.layers.{index}.mlp.down_proj.weight"] *= factor
        tensors[f"model.layers.{index}.self_attn.o_proj.weight"] *= factor
    save_file(tensors, source / "model.safetensors")
    assert shrink(source, layers=5, score=score, tokens=512, dry_run=True).plan.removed_layers == [3]
    assert shrink(source, layers=5, score=score, tokens=512, dry_run=True, protect=0).plan.removed_layers == [5]
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_amounts_and_sizes_are_read_exactly():
    assert [count_of(amount, 1000) for amount in ("84.2%", "100%", "57%", "16")] == [842, 1000, 570, 16]
    assert [bytes_of(size) for size in ("1.5GB", "800 MiB", "2kb")] == [1_500_000_000, 800 * 2**20, 2000]


@given(st.text(st.sampled_from("0123456789.%-e GB٣"), max_size=6))
def test_any_amount_is_read_or_refused_by_name(text):
    try:
        options = trimtab.ShrinkOptions(model="m", data="d", out="o", keep=text)
    except trimtab.InputError as error:
        assert str(error).startswith("--keep")
    else:
        assert count_of(options.keep, 100) >= 0
