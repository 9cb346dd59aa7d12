"""The encoders of ggml's block types, GPTQ over them, and the allocator."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.formats.gguf.dequantize import dequantize
from trimtab.formats.gguf.header import padded_bytes
from trimtab.formats.gguf.write.packing import pack
from trimtab.layerwise.hessian import Hessian
from trimtab.quantize import allocation
from trimtab.quantize.allocation import SPEEDS, TIME_WORTH, allocate, estimated_kl, gguf_types, smallest_bytes
from trimtab.quantize.block_types import BLOCK_TYPES
from trimtab.quantize.gptq import quantize
from trimtab.quantize.grids import Lattice, codebook

LATTICES = [type for type, format in BLOCK_TYPES.items() if isinstance(format.grid, Lattice)]


def correlated(matrices, width):
    """Return damped Hessians of inputs that differ in size and mostly share a few directions."""
    moments = [Hessian(width, torch.device("cpu")) for _ in range(matrices)]
    for one in moments:
        rows = torch.randn(4 * width, 32) @ torch.randn(32, width) + 2 * torch.randn(4 * width, width)
        one.add(rows * torch.rand(width), torch.ones(4 * width, 1))
    return torch.stack([one.damped() for one in moments])


def decoded(quantized, type):
    return torch.from_numpy(dequantize(pack(quantized, type).numpy(), type))


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_the_gguf_package_decodes_what_was_meant_and_error_feedback_lowers_the_loss(type):
    torch.manual_seed(0)
    weights = 0.02 * torch.randn(2, 24, 512)
    hessian = correlated(2, 512)
    plain, calibrated = (quantize(weights, BLOCK_TYPES[type], given) for given in (None, hessian))
    for one in plain, calibrated:
        torch.testing.assert_close(decoded(one, type), one.decode(), atol=1e-7, rtol=0)
    before, after = (one.decode() - weights for one in (plain, calibrated))
    assert before.square().sum() / weights.square().sum() == pytest.approx(BLOCK_TYPES[type].error, rel=0.06)
    assert (after @ hessian * after).sum() < 0.75 * (before @ hessian * before).sum()


def test_q2_0_decodes_as_llama_cpp_does():
    """The values are from its `dequantize_row_q2_0`. The `gguf` package, which decodes the other types, lacks it."""
    block = np.array([0x00, 0xB8, 0b11100100, 0b00011011, *[0b01010101] * 13, 0b11000001], np.uint8)
    assert dequantize(block, "Q2_0").tolist() == [0.5, 0, -0.5, -1, -1, -0.5, 0, 0.5, *[0] * 52, 0, 0.5, 0.5, -1]


@pytest.mark.parametrize(
    ("width", "asked", "offered"), [(576, True, True), (576, False, False), (512, True, False), (96, True, False)]
)
def test_q2_0_is_offered_only_when_asked_and_where_nothing_else_is_as_small(width, asked, offered):
    options = gguf_types("blk.0.attn_q.weight", (8, width), q2_0=asked)
    assert any(option.type == "Q2_0" for option in options) == offered


@pytest.mark.parametrize("type", BLOCK_TYPES)
@settings(max_examples=4)
@given(seed=st.integers(0, 1000), size=st.sampled_from([1e-30, 1e-6, 1, 6e4]), calibrated=st.booleans())
def test_any_weights_within_half_precision_give_finite_blocks(type, seed, size, calibrated):
    torch.manual_seed(seed)
    weights = size * (2 * torch.rand(1, 5, 256) - 1)
    weights[0, 0] = 0
    weights[0, 1] = size
    weights[0, 2, 1:] = 0
    weights[0, 3, :32] = 0
    quantized = quantize(weights, BLOCK_TYPES[type], correlated(1, 256) if calibrated else None)
    found = decoded(quantized, type)
    torch.testing.assert_close(found, quantized.decode(), atol=1e-5 * size, rtol=0)
    assert not found[0, 0].any()
    assert (found[0, 4] - weights[0, 4]).norm() < max(0.7 * weights[0, 4].norm(), 1e-3)


@pytest.mark.parametrize("type", ["Q4_K", "IQ4_NL", "IQ3_XXS"])
def test_a_matrix_rounds_alike_in_any_batch(type):
    torch.manual_seed(0)
    weights = torch.randn(3, 8, 256)
    hessian = correlated(3, 256)
    together, alone = (quantize(weights[at:], BLOCK_TYPES[type], hessian[at:]).decode()[-1] for at in (0, 2))
    assert (together == alone).all(1).float().mean() > 0.7  # sums in another order can turn a tie, and so a row


@pytest.mark.parametrize("type", LATTICES)
def test_a_lattices_search_finds_the_best_codeword_for_its_signs(type):
    torch.manual_seed(0)
    grid = BLOCK_TYPES[type].grid
    words = codebook(type, torch.device("cpu"))
    x = grid.rms * torch.randn(2, grid.width, 50)
    importance = 0.5 + torch.rand(2, grid.width, 1)
    found = grid.nearest(x, importance)
    assert not grid.parity or (found.sign().prod(1) == 1).all()
    parts, costs = (one.reshape(-1, 1, words.shape[1], one.shape[2]) for one in (x * found.sign(), importance))
    best = ((parts - words[..., None]).square() * costs).sum(2).amin(1)
    torch.testing.assert_close(((x - found).square() * importance).sum(), best.sum())


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_rounding_stays_on_its_device_and_never_waits_for_it(type, monkeypatch):
    """The meta device has no values, so it refuses both a tensor from the CPU and any look at a result."""
    monkeypatch.setattr(
        "trimtab.quantize.gptq.cholesky", lambda hessian: torch.linalg.cholesky_ex(hessian).L
    )  # one look
    weights = torch.empty(2, 4, BLOCK_TYPES[type].block, device="meta")
    hessian = None
    if type in ("Q4_1", "IQ4_NL", "IQ3_XXS"):  # the others take the same steps, and meta kernels are slow
        hessian = torch.empty(2, *[BLOCK_TYPES[type].block] * 2, device="meta")
    assert pack(quantize(weights, BLOCK_TYPES[type], hessian), type).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_cuda_rounds_as_well_as_the_cpu(type):
    torch.manual_seed(0)
    weights = torch.randn(2, 64, 512)
    hessian = correlated(2, 512)
    losses = []
    for device in "cpu", "cuda":
        quantized = quantize(weights.to(device), BLOCK_TYPES[type], hessian.to(device))
        stored = pack(quantized, type).cpu().numpy()
        errors = torch.from_numpy(dequantize(stored, type)) - weights
        losses.append((errors @ hessian * errors).sum())
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.floats(0, 1.1))
def test_the_allocation_is_the_best_that_fits_but_for_what_speed_is_worth(seed, share):
    random = np.random.default_rng(seed)
    shapes = {f"blk.0.{n}.weight": (int(random.integers(1, 40)), int(random.choice([40, 96, 256]))) for n in range(3)}
    costs = {name: float(np.exp(3 * random.normal())) for name in shapes}
    shapes["norm"] = (32,)

    def size(types):
        return sum(padded_bytes(types[name], shape) for name, shape in shapes.items())

    options = {name: gguf_types(name, shape) for name, shape in shapes.items()}
    mixes = itertools.product(*options.values())
    every = [{name: option.type for name, option in zip(options, mix, strict=True)} for mix in mixes]
    budget = smallest_bytes(options) + int(share**3 * max(map(size, every)))
    read = {name: math.prod(shape) for name, shape in shapes.items()}
    types = allocate(options, costs, budget, read)
    assert size(types) <= budget

    def time(types):
        return sum(read[name] / SPEEDS[type] for name, type in types.items())

    best = min((one for one in every if size(one) <= budget), key=lambda one: estimated_kl(one, costs))
    allowed = 1 + TIME_WORTH * max(0, 1 - time(types) / time(best))
    assert estimated_kl(types, costs) <= estimated_kl(best, costs) * allowed * (1 + 1e-9)


@pytest.mark.parametrize(("up_weight", "unlike_pairs"), [(1.1, 0), (30, 12)])
@pytest.mark.parametrize("kind", ["", "_exps", "_shexp"])
def test_gate_and_up_take_one_type_where_that_loses_about_as_little(kind, up_weight, unlike_pairs, monkeypatch):
    names = [f"blk.{layer}.ffn_{role}{kind}.weight" for layer in range(12) for role in ("gate", "up", "down")]
    options = {name: gguf_types(name, (32, 256)) for name in names}
    costs = {name: (20 + place // 3) * (up_weight if "up" in name else 1) for place, name in enumerate(names)}
    problem = (options, costs, int(1.5 * smallest_bytes(options)), dict.fromkeys(names, 1))

    def unlike(types):
        return sum(types[name] != types[name.replace("gate", "up")] for name in names)

    paired = allocate(*problem)
    monkeypatch.setattr(allocation, "FUSING_WORTH", 0)
    free = allocate(*problem)
    assert unlike(free) >= 6
    assert unlike(paired) == unlike_pairs
    assert estimated_kl(paired, costs) < 1.02 * estimated_kl(free, costs)


@pytest.mark.parametrize(("sensitivity", "type"), [(0.1, "Q3_K"), (1, "IQ3_S")])
def test_a_faster_type_of_the_same_size_is_taken_only_where_it_loses_little(sensitivity, type):
    """IQ3_S has a seventh less error than Q3_K, and takes three times as long. The other matrix has a fixed loss."""
    shapes = {"blk.0.ffn_up.weight": (64, 256), "blk.0.ffn_down.weight": (4096, 32)}
    costs = dict(zip(shapes, (sensitivity, 1), strict=True))
    read = dict(zip(shapes, (1, 1), strict=True))
    budget = padded_bytes("IQ3_S", (64, 256)) + padded_bytes("Q4_0", (4096, 32))
    options = {name: gguf_types(name, shape) for name, shape in shapes.items()}
    assert allocate(options, costs, budget, read)["blk.0.ffn_up.weight"] == type
